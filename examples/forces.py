"""python forces.py JOINT.onnx: relaxes four atoms by following their forces, minus the gradient of the energy.

They settle in a tetrahedron with edges of 2^(1/6) = 1.1225 and an energy of -6.
"""

import sys

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
positions = np.array([[0, 0, 0], [1.3, 0, 0], [0, 1.2, 0], [0.3, 0.3, 1.1]])
first, second = np.triu_indices(len(positions), 1)

for number in range(301):
    energy, gradient = session.run(None, {"positions": positions, "first": first, "second": second})
    forces = -gradient
    positions += 0.004 * forces
    if number % 100 == 0:
        print(f"step {number:3}  energy {energy:.4f}  largest force {np.abs(forces).max():.4f}")

print("edges", np.linalg.norm(positions[first] - positions[second], axis=1).round(4))

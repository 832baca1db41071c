"""A model's inputs with PyTorch's answers, and the comparison with them. The benchmarks share it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]

RELATIVE_TOLERANCE = 1e-3
# A key's bias, say, has gradient zero in theory and rounding noise in practice.
SHARE_OF_LARGEST = 1e-5


@dataclass(frozen=True)
class Sample:
    inputs: Arrays
    seeds: Arrays
    """The provided gradient of each output."""
    gradients: Arrays
    """PyTorch's gradient of each float input and weight, by its ONNX name."""

    @classmethod
    def load(cls, path: Path) -> "Sample":
        with np.load(path) as arrays:
            return cls(
                *(
                    {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
                    for prefix in ("input:", "seed:", "grad:")
                )
            )

    def arrays(self) -> Arrays:
        parts = {"input:": self.inputs, "seed:": self.seeds, "grad:": self.gradients}
        return {prefix + name: array for prefix, part in parts.items() for name, array in part.items()}

    @property
    def weights(self) -> list[str]:
        return [name for name in self.gradients if name not in self.inputs]

    def errors(self, gradients: Arrays) -> dict[str, float]:
        """Each tensor's largest error as a share of its tolerance: at most 1 passes."""
        floor = SHARE_OF_LARGEST * max(np.abs(expected).max() for expected in self.gradients.values())
        return {
            name: _largest_error(gradients[name], expected) / float(RELATIVE_TOLERANCE * np.abs(expected).max() + floor)
            for name, expected in self.gradients.items()
        }


def _largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    return float(np.abs(actual - expected).max())

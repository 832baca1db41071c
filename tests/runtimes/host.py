"""`python host.py RUNTIME` runs models on one runtime, in a process of its own: some of them crash.

Each line of its input asks for one run, and gets one line back. host.mjs does the same for onnxruntime-web.
"""

import base64
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from signal import ITIMER_PROF, setitimer

import numpy as np

CPU_SECONDS = 40
"""A run that takes longer counts as hung, and its process ends."""


def pack(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": base64.b64encode(array.tobytes()).decode()}


def as_array(output):
    """A ZipMap gives a list of dictionaries."""
    return np.asarray([list(row.values()) for row in output] if isinstance(output, list) else output)


def unpack(tensor):
    return np.frombuffer(base64.b64decode(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"]).copy()


def onnxruntime(path, inputs, outputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(outputs, inputs)


def openvino(path, inputs, outputs):
    model = openvino_model(path)
    # It leaves out an input that nothing reads.
    results = model({port: inputs[name] for port in model.inputs for name in port.names & inputs.keys()})
    return results.to_tuple()


def openvino_model(path, **settings):
    import openvino

    settings |= {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return openvino.Core().compile_model(path, "CPU", settings)


def tract(path, inputs, outputs):
    import tract

    model = tract.onnx().load(path).into_model().into_runnable()
    return [tensor.to_numpy() for tensor in model.run(list(inputs.values()))]


def mnn(path, inputs, outputs):
    """Each run has a process to itself: a model that MNN gets wrong can spoil its heap for a later one."""
    import _tools  # noqa: F401  Both are loaded once, before the fork.
    import MNN  # noqa: F401

    with ProcessPoolExecutor(1, get_context("fork")) as child:
        return child.submit(_on_mnn, path, inputs, outputs).result()


def _on_mnn(path, inputs, outputs):
    import _tools  # The converter itself. The mnnconvert command around it reports each use.
    import MNN

    setitimer(ITIMER_PROF, CPU_SECONDS)
    expr, converted = MNN.expr, f"{path}.mnn"
    _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", path, "--MNNModel", converted])
    model = MNN.nn.load_module_from_file(converted, list(inputs), outputs)
    os.remove(converted)  # noqa: PTH107

    def variable(x):
        dtype, own = (np.float32, expr.float) if x.dtype.kind == "f" else (np.int32, expr.int)
        return expr.const(x.astype(dtype), list(x.shape), expr.NCHW, own)

    def array(result):
        """Its Python binding cannot read a tensor that has no elements."""
        return np.empty(result.shape) if 0 in result.shape else expr.convert(result, expr.NCHW).read().copy()

    results = model.forward([variable(x) for x in inputs.values()])
    return [array(result) for result in results]


def serve(run):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Runtimes print.
    for line in sys.stdin:
        request = json.loads(line)
        setitimer(ITIMER_PROF, CPU_SECONDS)
        try:
            inputs = {name: unpack(tensor) for name, tensor in request["inputs"]}
            answer = {"outputs": [pack(as_array(x)) for x in run(request["model"], inputs, request["outputs"])]}
        except Exception as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(globals()[sys.argv[1]])

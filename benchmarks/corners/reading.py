"""Recurrences that read their input `x` one step at a time, in each of the ways that exporters write it."""

import os
from functools import partial

import numpy as np
import onnx

from benchmarks.large import peak_megabytes
from benchmarks.speed.timing import timer
from tests.support.gradients import autodiff, parse, session

BATCH, WIDTH = 4, 64
_AS_VECTOR, _SQUEEZED = "a# = Unsqueeze(at#, first)", "r# = Squeeze(s#, first)"
READS = {
    "Gather": ("", "r# = Gather(x, at#)"),
    "Slice": ("", f"{_AS_VECTOR}  b# = Add(a#, one)  s# = Slice(x, a#, b#, first)  {_SQUEEZED}"),
    "GatherND": ("", f"{_AS_VECTOR}  r# = GatherND(x, a#)"),
    "GatherElements": ("", f"a# = Expand(at#, row)  s# = GatherElements(x, a#)  {_SQUEEZED}"),
    "SequenceAt": ("q = SplitToSequence<keepdims=0>(x)", "r# = SequenceAt(q, at#)"),
    "uneven sequence": ("q = SplitToSequence(x, lengths)", f"s# = SequenceAt(q, at#)  {_SQUEEZED}"),
}
"""What comes before the first step, and how step `#` reads `r#` at the position `at#`."""
_STEP = "m# = Add(h#, r#)  next# = Tanh(m#)"


def _model(body: str) -> onnx.ModelProto:
    state = f"float[{BATCH}, {WIDTH}]"
    return parse(f"""g (float[T, {BATCH}, {WIDTH}] x, {state} h, int64[K] order, int64[K] lengths) => ({state} y)
      <int64[1] first = {{0}}, int64[1] one = {{1}}, int64[3] row = {{1, {BATCH}, {WIDTH}}}>
      {{ {body} }}""")


def looping(read: str) -> onnx.ModelProto:
    before, step = READS[read]
    body = f"d = Identity(c)  {step}  {_STEP}".replace("#", "_")
    signature = f"b (int64 at_, bool c, float[{BATCH}, {WIDTH}] h_) => (bool d, float[{BATCH}, {WIDTH}] next_)"
    return _model(f'{before}  n = Size(order)  y = Loop(n, "", h) <body = {signature} {{ {body} }}>')


def unrolled(read: str, steps: int) -> onnx.ModelProto:
    before, step = READS[read]
    step = f"at# = Constant<value_int=#>()  {step}  {_STEP}"
    lines = [step.replace("next#", f"h{at + 1}").replace("#", str(at)) for at in range(steps)]
    return _model("\n".join([before, "h0 = Identity(h)", *lines, f"y = Identity(h{steps})"]))


def costs(read: str, looped: bool, steps: int) -> tuple[float, float, float]:
    """Milliseconds to compile the joint graph and to run it, and the megabytes by which the process grew."""
    x = np.random.default_rng(0).random((steps, BATCH, WIDTH), np.float32)
    feeds = {"x": x, "h": x[0], "Gradient___y": x[0], "order": np.arange(steps), "lengths": np.ones(steps, np.int64)}
    compiled = partial(autodiff, gradsRequired=["x"], include=["jointGraph"])
    model = looping(read) if looped else unrolled(read, steps)
    session(compiled(unrolled(read, 1))["jointGraph"])
    before = peak_megabytes(os.getpid())
    compiling = timer(partial(compiled, model))()
    run = timer(partial(session(compiled(model)["jointGraph"]).run, None, feeds))
    return compiling * 1e3, min(run() for _ in range(3)) * 1e3, peak_megabytes(os.getpid()) - before

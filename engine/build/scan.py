"""Building a Scan. Unlike a Loop that gathers its slices, its gradient takes time in proportion to its length."""

from collections.abc import Callable, Sequence

from engine.build.builder import current
from engine.build.value import Value, named, retyped
from engine.ir.attributes import make_attributes
from engine.ir.graph import Node
from engine.ir.types import Type

Step = Callable[[list[Value], list[Value]], Sequence[Value]]
"""From the states and one slice of each input to the next states, then the values to stack."""


def scan(step: Step, initial: Sequence[Value], inputs: Sequence[Value], *, backwards: bool = False) -> list[Value]:
    """Run `step` along the first axis of `inputs`. Returns the last states, then the stacked values."""
    outer, kept = current(), [x.type.plain for x in initial]
    with outer.nested().active() as inner:
        states = [named(inner.input(known)) for known in kept]
        slices = [named(inner.input(Type(x.dtype, x.shape[1:]))) for x in inputs]
        results = list(step(states, slices))
        results[: len(kept)] = map(retyped, results, kept)
        body = inner.close(outer.model.new_id("body"), "body", [x.name for x in results])
    stacked = [Type(x.dtype, (inputs[0].shape[0], *x.shape)) for x in results[len(kept) :]]
    attributes = make_attributes(
        num_scan_inputs=len(inputs),
        scan_input_directions=[1] * len(inputs) if backwards else None,
        scan_output_directions=[1] * len(stacked) if backwards and stacked else None,
    )
    names = (*(x.name for x in (*initial, *inputs)), *body.captured_inputs)
    return [
        named(name)
        for name in outer.append(Node("Scan", names, (), attributes, {"body": body}), kept + stacked).outputs
    ]

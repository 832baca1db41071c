"""If, Loop and Scan: the types of their graphs and results. `engine/autodiff` puts their gradients together."""

from typing import Any

from engine.errors import Refused
from engine.ir.calls import Site, scan_layout
from engine.ir.definitions import CONTROL_FLOW, EVERY
from engine.ir.dims import Dim, Sym, symbol
from engine.ir.graph import Node
from engine.ir.types import ABSENT, BOOL, INT64, Type, common_type, normal_axis, tensor, with_new_sizes, with_symbols
from engine.ir.upgrade import no_later_form
from engine.ops.define import define


def _if(inputs: list[Type], *, then_branch: Site, else_branch: Site) -> list[Type]:
    if len(inputs) != 1 or inputs[0].dtype not in (BOOL, 0):
        raise ValueError("it takes one input, of type bool")
    taken = {(True,): then_branch, (False,): else_branch}.get(inputs[0].constant or ())
    yes, no = _read_branch(then_branch, taken), _read_branch(else_branch, taken)
    if len(yes) != len(no) or any(a.dtype and b.dtype and a.dtype != b.dtype for a, b in zip(yes, no)):
        raise ValueError("its branches differ in the number or the types of their outputs")
    return {(True,): yes, (False,): no}.get(inputs[0].constant or ()) or list(map(common_type, yes, no))


def _read_branch(site: Site, taken: Site | None) -> list[Type]:
    """`taken` is the branch that runs, if the condition is known."""
    site.captured_types = _with_readable_sizes(site.captured_types)
    try:
        results = site.read([])
    except Refused:
        if taken and taken is not site:  # It never runs, so the other branch can stand in for it.
            site.proto, site.captured, site.captured_types = taken.proto, taken.captured, taken.captured_types
            return _read_branch(site, None)
        # A branch may fit only the sizes for which it is taken.
        given = site.captured_types
        if all(x.value is None and all(isinstance(dim, Sym) for dim in x.shape or ()) for x in given):
            raise
        site.captured_types = [with_new_sizes(x) for x in given]
        results = site.read([])
    site.graph.kind = "branch"
    return results


def _with_readable_sizes(types: list[Type]) -> list[Type]:
    """A size that only a sequence has cannot be read off any tensor, so its elements count as free to differ in it."""
    readable = {dim for static_type in types if not static_type.container for dim in static_type.shape or ()}

    def size(dim: Dim) -> Any:
        return dim if isinstance(dim, int) or dim in readable else None

    return [
        static_type._replace(shape=tuple(map(size, static_type.shape)))
        if "sequence" in static_type.container and static_type.shape
        else static_type
        for static_type in types
    ]


def _loop(inputs: list[Type], *, body: Site) -> list[Type]:
    if len(inputs) < 2 or len(body.proto.input) < 2 or len(body.proto.output) < len(inputs) - 1:
        raise ValueError("its body needs an iteration number, a condition and an output for each carried input")
    # ONNX Runtime passes these two as scalars or as vectors, whichever the body declares.
    counters = [
        Type(dtype, (1,) * min(1, len(entry.type.tensor_type.shape.dim)))
        for dtype, entry in zip((INT64, BOOL), body.proto.input)
    ]
    carried, results = _read_body(body, counters, inputs[2:], [], skip=1)
    fixed = inputs[0].constant if inputs[1] is ABSENT and body.graph.outputs[0] == body.graph.inputs[1] else None
    trips = fixed[0] if fixed and fixed[0] > 0 else symbol()
    return carried + [_stacked(static_type, trips, 0) for static_type in results]


def _read_body(
    body: Site, before: list[Type], initial: list[Type], after: list[Type], skip: int
) -> tuple[list[Type], list[Type]]:
    """Read a body until the types of what it carries hold in every iteration. Returns them and its other results."""
    carried = [static_type if static_type.container else static_type.plain for static_type in initial]
    varying: set[Sym] = set()
    while True:
        results = body.read([*before, *carried, *after])[skip:]
        widened = [_widened(given, result, varying) for given, result in zip(carried, results)]
        if widened == carried:
            return carried, results[len(carried) :]
        carried = widened


def _widened(given: Type, result: Type, varying: set[Sym]) -> Type:
    if given.dtype and result.dtype and given.dtype != result.dtype:
        raise ValueError(f"its body turns a carried {given} into a {result}")
    if given.container and given.value == ():
        return result.plain
    common = common_type(given.plain, result)
    if common.shape is None or given.shape is None:
        return common
    # A size that was found to vary keeps its symbol, or the search would never end.
    shape = tuple(old if old in varying else new for old, new in zip(given.shape, common.shape))
    varying.update(new for old, new in zip(given.shape, shape) if isinstance(new, Sym) and new != old)
    if common.container:
        shape = tuple(None if dim in varying else dim for dim in shape)  # type: ignore[misc]
    return common._replace(shape=shape)


def _stacked(element: Type, count: Any, axis: int) -> Type:
    if element.shape is None:
        return element.plain
    axis = normal_axis(axis, len(element.shape) + 1)
    return with_symbols(tensor(element.dtype, (*element.shape[:axis], count, *element.shape[axis:])))


def _scan(inputs: list[Type], *, node: Node, body: Site) -> list[Type]:
    count = node.attributes.get("num_scan_inputs", 0)
    if not 0 < count <= len(inputs) or len(body.proto.output) < len(inputs) - count:
        raise ValueError("num_scan_inputs does not fit its inputs and its body")
    trips, slices = None, []
    for static_type, (axis, _) in zip(inputs[-count:], scan_layout(node.attributes, "input", count)):
        if static_type.shape is None:
            slices.append(static_type.plain)
        else:
            axis = normal_axis(axis, len(static_type.shape))
            trips = static_type.shape[axis] if trips is None else trips
            slices.append(Type(static_type.dtype, static_type.shape[:axis] + static_type.shape[axis + 1 :]))
    carried, results = _read_body(body, [], inputs[:-count], slices, skip=0)
    layout = scan_layout(node.attributes, "output", len(results))
    return carried + [_stacked(static_type, trips, axis) for static_type, (axis, _) in zip(results, layout)]


define("If", CONTROL_FLOW, wrt=EVERY, read_graphs=_if)
define("Loop", CONTROL_FLOW, wrt=EVERY, read_graphs=_loop)
define("Scan", CONTROL_FLOW, wrt=EVERY, read_graphs=_scan, upgrades={9: no_later_form})

"""Turns what a sweep built into a backward graph with the promised inputs, outputs and names."""

from collections.abc import Container, Mapping, Sequence
from itertools import chain

from engine.autodiff.recompute import recompute
from engine.build.builder import Builder
from engine.build.value import Value
from engine.ir.backward import GRADIENT_PREFIX, Backward, Connection
from engine.ir.definitions import COPYING, DEQUANTIZING, REARRANGING, RESHAPING
from engine.ir.graph import Graph, Node, inputs_of, substituted, unique, without_identities
from engine.ir.types import gradient_type


def assemble(
    builder: Builder, provided: Sequence[str], required: Sequence[str], gradients: Sequence[Value]
) -> Backward:
    """`builder.inputs` are the gradients of `provided`, and `gradients` those of `required`."""
    model, forward = builder.model, builder.forward
    graph_id = model.new_id(f"{forward.id}_bwd")
    graph = builder.close(graph_id, "function", [gradient.name for gradient in gradients])
    graph.operator = (forward.operator[0], graph_id, "")
    model.operators.add(graph.operator)
    saved = graph.captured_inputs
    connections = [Connection(name, True) for name in provided] + [Connection(name, False) for name in saved]
    graph.captures = 0
    _name_outputs(builder, graph, required)
    backward = Backward(forward, graph, connections, list(required))
    views = _views(builder, saved)
    recompute(model, backward, [*views, *_forms_of_weights(builder, saved)], chain(*views.values()), builder.producers)
    return backward


def _name_outputs(builder: Builder, graph: Graph, required: Sequence[str]) -> None:
    """Give each output its own name, and drop the Identity nodes that the sweep leaves behind."""
    nodes, names = without_identities(graph.nodes)
    inputs, renames, copies = set(graph.inputs), dict[str, str](), []
    for position, fwd_id in enumerate(required):
        made = names.get(graph.outputs[position], graph.outputs[position])
        name = graph.outputs[position] = unique(GRADIENT_PREFIX + fwd_id, builder.types)
        graph.types[name] = builder.types[name] = gradient_type(builder.types[fwd_id])
        if made in inputs or made in renames or made in builder.forward.types:
            copies.append(Node("Identity", (renames.get(made, made),), (name,)))
        else:
            renames[made] = name
    names = {alias: renames.get(name, name) for alias, name in names.items()} | renames
    for made in renames:
        node = builder.producers[made]
        node.outputs = substituted(node.outputs, renames)
    changed = set(names)
    for node in () if changed.isdisjoint(inputs_of(nodes)) else nodes:
        if not changed.isdisjoint(node.inputs):
            node.inputs = substituted(node.inputs, names)
    nodes += copies
    graph.nodes = nodes
    for name in names:
        graph.types.pop(name, None)


def _views(builder: Builder, saved: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Saved tensors that only reshape or split another, with what each is made from.

    As an output, a view costs a copy, and few runtimes can give a sequence.
    """
    outputs, views, pending = set(builder.forward.outputs), {}, list(saved)
    for name in pending:  # Grows, as a view may be of another view.
        node = builder.producers.get(name)
        if node and (node.op in RESHAPING or node.op == "SplitToSequence") and name not in outputs:
            views[name] = node.inputs
            pending.append(node.inputs[0])
    return views


def _forms_of_weights(builder: Builder, saved: Sequence[str]) -> list[str]:
    """Saved tensors that are only a weight dequantized, cast or rearranged: saving one would copy the weight."""
    given = set(builder.forward.inputs)
    return [name for name in saved if name in builder.producers and _is_form(builder.producers, name, given, 4)]


def _is_form(producers: Mapping[str, Node], name: str, data: Container[str], depth: int) -> bool:
    if (node := producers.get(name)) is None:
        return name not in data
    if not depth or not (node.op in DEQUANTIZING or node.op in REARRANGING or node.op in COPYING):
        return node.op == "Constant"
    # What is dequantized is a weight even where it comes as an input, as in a function.
    data = () if node.op in DEQUANTIZING else data
    return all(_is_form(producers, source, data, depth - 1) for source in node.inputs)

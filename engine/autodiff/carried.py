"""Fits a body's `calledGraphsGradInfo` entry to a Scan that `passes/captures.py` has changed.

The entry knows a fed weight as a captured tensor. In the reply's `fwdGraph` it is a state that never changes.
"""

import re

from engine.autodiff.paths import Names
from engine.ir.backward import Backward, Connection
from engine.ir.graph import Graph, Node, nodes_with
from engine.ir.model import Model
from engine.ir.types import gradient_type
from schemas.graphs import BwdGraphInfo

_PREFIX = re.compile(r"^gs\d+_\d+_")
"""What the writer puts before a state's name, so that it does not hide the tensor outside."""


def by_state_names(entry: BwdGraphInfo, body: Graph) -> BwdGraphInfo:
    states = {outer: name for name in body.inputs if (outer := _PREFIX.sub("", name)) not in body.types}
    entry = entry.model_copy(deep=True)
    for connection in (*entry.expected_inputs, *entry.expected_outputs):
        connection.fwd_id = states.get(connection.fwd_id, connection.fwd_id)
    return entry


def pass_on_unchanged(model: Model, backward: Backward, sinks: Names) -> None:
    """Have `backward` add, to the gradient of a state that the body only hands on, what the later trips gave it."""
    forward, graph = backward.forward, backward.graph
    copies = {node.outputs[0]: node.inputs[0] for node in nodes_with({"Identity"}, forward.nodes)}
    for name in [name for name in forward.outputs if name in sinks and name not in backward.provided]:
        if (state := copies.get(name, name)) in backward.outputs:
            position, seed, total = backward.outputs.index(state), model.new_name("carried"), model.new_name("sum")
            graph.types[seed] = graph.types[total] = gradient_type(forward.types[name])
            graph.inputs.append(seed)
            backward.inputs.append(Connection(name, is_gradient=True))
            graph.nodes.append(Node("Add", (graph.outputs[position], seed), (total,)))
            graph.outputs[position] = total

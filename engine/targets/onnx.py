"""`onnx`, the default: standard operators with sizes left open, in forms that the common runtimes get right."""

from functools import partial

from engine.ir.definitions import CHANNELS_FIRST, RESAMPLING
from engine.ir.graph import CALLEE, Graph
from engine.ir.model import Model
from engine.passes.captures import capture_no_outputs, carry_scan_captures
from engine.passes.dequantized_views import shield_dequantized
from engine.passes.fed_parameters import operators_with_parameters, rewrite_fed_parameters
from engine.passes.half_transposes import shield_half_transposes
from engine.passes.merged_branches import merge_branches
from engine.passes.merged_channels import transpose_merged_channels
from engine.passes.open_sizes import explain_input_sizes, reshape_for_flatten
from engine.passes.scan_states import copy_scan_states
from engine.passes.shared_weights import unshare_weights
from engine.targets.target import Target

NOT_IN_TRACT = frozenset({"Compress", "Loop", "Unique"})
"""Those of the operators that it lacks whose results have sizes that depend on data."""


def _mend(model: Model, graph: Graph) -> Graph:
    """Most graphs need few of these passes, and one look at their operators tells which."""
    ops = {CALLEE if node.graphs else node.op for node in graph.nodes}
    calls = CALLEE in ops
    for run in (merge_branches, copy_scan_states, carry_scan_captures, capture_no_outputs) if calls else ():
        graph = run(model, graph)
    if calls or ops & CHANNELS_FIRST or ops & RESAMPLING:
        graph = transpose_merged_channels(model, graph)
    if may_rewrite := calls or not ops.isdisjoint(operators_with_parameters()):
        graph = rewrite_fed_parameters(model, graph)
    return reshape_for_flatten(model, graph) if may_rewrite or "Flatten" in ops else graph


TARGET = Target(
    passes=[unshare_weights, _mend, shield_half_transposes],
    last=[shield_dequantized, partial(explain_input_sizes, lacking=NOT_IN_TRACT)],
)

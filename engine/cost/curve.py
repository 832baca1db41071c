"""The curve of memory against recomputation that the Budgeted stitcher chooses from."""

from typing import Any

from engine.compilation import Compilation
from engine.context import Context
from engine.cost.step import StepCost
from engine.pipeline import compile_gradient
from engine.stitch.budget.planner import Planner, thinned
from schemas.autodiff import AutodiffOptions, PairOptions

MOST_POINTS = 32
_SAVING = ("SafeAddFwdOutputs", "AddFwdOutputs", "Unstitched")


def curve(compilation: Compilation, options: PairOptions) -> list[dict[str, Any]]:
    """Each point saves less, or has a lower peak, than all that are cheaper."""
    if isinstance(options, AutodiffOptions) and options.stitch_strategy not in _SAVING:
        # The choices start from a backward graph that recomputes nothing.
        plain = options.model_copy(update={"stitch_strategy": "Unstitched", "budget": None})
        compilation = compile_gradient(compilation.model.source, plain, Context(compilation.model.limits))
    model = compilation.model
    planner = Planner(model, StepCost(model, compilation.backward, options.dims), compilation.own_outputs)
    first, *others = planner.peak_plans
    plans, least_saved, lowest = [first], first.saved_bytes, first
    for plan in others:
        if is_lower := planner.peaks_within(plan, planner.peak_bytes(lowest) - 1):
            lowest = plan
        if is_lower or plan.saved_bytes < least_saved:
            plans.append(plan)
            least_saved = min(least_saved, plan.saved_bytes)
    shown = thinned(plans, MOST_POINTS - 1, lambda plan: plan.saved_bytes)
    return [
        {"extraFlops": planner.extra_flops(plan), "savedBytes": plan.saved_bytes, "peakBytes": planner.peak_bytes(plan)}
        for plan in plans
        if plan is lowest or plan in shown
    ]

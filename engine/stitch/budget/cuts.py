"""The plans that are best at some price of work in bytes. Each is a minimum cut.

The source's side of the cut holds the tensors that are needed and the nodes that run again. The edge
from a tensor to its producer costs the tensor's size, and that from a node to the sink its priced work.
"""

from heapq import heappop, heappush
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from engine.stitch.budget.problem import Plan, Problem

MOST_CUTS = 32
_RESOLUTION = 2**28
"""What all the bytes at stake are scaled to: scipy's capacities are 32-bit integers."""
_UNCUTTABLE = 2**30 - 1

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]


def best_at_some_price(problem: Problem) -> list[Plan]:
    """From saving everything to saving the least. Each plan's nodes include those of the one before."""
    network = _Network(problem)
    nothing, allowed = np.zeros(len(problem.costs), bool), ~np.array(problem.random, bool)
    no_price = np.zeros(len(problem.costs))
    least = network.cut(nothing, allowed, no_price)
    usual = least & ~np.array(problem.last_resort, bool)
    most = least if (usual == least).all() else network.cut(nothing, usual, no_price)
    free = network.cut(nothing, most & (network.work == 0), no_price)
    masks = [nothing, free, most, least]
    plans = [_plan(problem, mask) for mask in masks]

    gaps: list[tuple[int, int, int]] = []

    def note_gap(low: int, high: int) -> None:
        if area := (plans[low].saved_bytes - plans[high].saved_bytes) * (plans[high].cost.work - plans[low].cost.work):
            heappush(gaps, (-area, low, high))

    note_gap(1, 2)
    for _ in range(MOST_CUTS):
        if not gaps:
            break
        # At the price at which two plans tie, a better one lies between them if there is any.
        _, low, high = heappop(gaps)
        price = (plans[low].saved_bytes - plans[high].saved_bytes) / (plans[high].cost.work - plans[low].cost.work)
        mask = network.cut(masks[low], masks[high], price * network.work)
        if plans[low].length < mask.sum() < plans[high].length:
            masks.append(mask)
            plans.append(_plan(problem, mask))
            note_gap(low, len(plans) - 1)
            note_gap(len(plans) - 1, high)
    plans.sort(key=lambda plan: plan.length)
    return [plans[0], *(plan for before, plan in pairwise(plans) if plan.length > before.length)]


def _plan(problem: Problem, mask: Mask) -> Plan:
    return problem.plan(np.flatnonzero(mask).tolist())


class _Network:
    def __init__(self, problem: Problem) -> None:
        self.work = np.array([cost.work for cost in problem.costs], float)
        self.size = np.where(problem.savable, np.array(problem.size, float), np.inf)
        self.producer = np.array(problem.producer, int)
        self.asked = np.array(problem.asked, int)
        self.reader = np.repeat(np.arange(len(problem.inputs)), [len(inputs) for inputs in problem.inputs])
        self.read = np.array([tensor for inputs in problem.inputs for tensor in inputs], int)

    def cut(self, lower: Mask, upper: Mask, prices: Floats) -> Mask:
        """The nodes to run again: all of `lower`, and the best choice of the rest of `upper`."""
        undecided = upper & ~lower
        unmade = ~lower[self.producer]
        needed = np.zeros(len(self.size), bool)
        needed[self.asked] = needed[self.read[lower[self.reader]]] = True
        saved = np.flatnonzero(needed & undecided[self.producer])
        at_stake = self.size[saved].sum()
        if not at_stake:
            return lower
        # A tensor that is saved whatever happens costs nothing more to read.
        reads = undecided[self.reader] & unmade[self.read] & ~needed[self.read]
        nodes, tensors = np.flatnonzero(undecided), np.union1d(saved, self.read[reads])
        source, sink = 0, 1
        of_node, of_tensor = np.full(len(lower), sink), np.zeros(len(self.size), int)
        of_node[nodes] = 2 + np.arange(len(nodes))
        of_tensor[tensors] = 2 + len(nodes) + np.arange(len(tensors))
        edges = [
            np.broadcast_arrays(source, of_tensor[saved], np.inf),
            np.broadcast_arrays(of_tensor[tensors], of_node[self.producer[tensors]], self.size[tensors]),
            np.broadcast_arrays(of_node[self.reader[reads]], of_tensor[self.read[reads]], np.inf),
            np.broadcast_arrays(of_node[nodes], sink, prices[nodes]),
        ]
        tails, heads, weights = map(np.concatenate, zip(*edges))
        capacities = np.minimum(np.ceil(weights * (_RESOLUTION / at_stake)), _UNCUTTABLE).astype(np.int32)
        count = 2 + len(nodes) + len(tensors)
        graph = csr_array((capacities, (tails, heads)), shape=(count, count))
        residual = graph - maximum_flow(graph, source, sink).flow
        reached = breadth_first_order(residual > 0, source, return_predecessors=False)
        return lower | (undecided & np.isin(of_node, reached))

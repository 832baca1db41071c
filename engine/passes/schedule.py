"""Keeps a runtime to the order of a graph's nodes, so that its memory is what the cost model says.

ONNX Runtime works depth first from the last output, folds what depends on weights alone, and merges a recomputed
node with its original. ONNX has no barrier against that, so one is made of views. The graph is cut into stages.
Each ends in a *token*, an empty vector sliced from its results. The next stage's first nodes read their input
through a Reshape to its own shape followed by the token, which copies nothing but has to wait.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from engine.build.editor import Editor, editing, pruned
from engine.build.value import Value, named, op, typed, vector
from engine.cost.memory import LARGE_ACTIVATION, fused_transposes, is_work
from engine.cost.sizes import Dimensions, RoughBytes
from engine.ir.attributes import shared_attributes
from engine.ir.definitions import (
    BILINEAR,
    FREE,
    LAYER,
    MULTIPLICATIVE,
    PRODUCT,
    READS_SHAPE,
    ROUNDING,
    VIEW,
)
from engine.ir.graph import Graph, Node, inputs_of, live_nodes
from engine.ir.model import Model
from engine.ir.types import BOOL, BYTES, DOUBLE, FLOAT, FLOAT16, INT8, INT32, INT64, QUANTIZED_TYPES, UINT8, Type
from engine.passes.order import eager_order, with_probes

STAGES_IN_A_PEAK = 16
"""A stage allocates about this fraction of the peak, which bounds what the order within it can add."""
SMALL_GRAPH, SMALLEST_STAGE, SMALLEST_WEIGHT = 2**23, 2**16, 2**16
"""In bytes. Below these, the order is not worth the added nodes."""
ASSUMED_MARGIN = 8
"""Barriers double the time to compile, so on assumed sizes an activation must be this many times as large."""
LARGE_OUTPUTS = 2**26
"""In bytes. A forward graph that gives less is left as it is."""
NEGLIGIBLE = 1 / 32
"""A tensor below this share of a stage is left to the runtime."""
SLICEABLE = frozenset({FLOAT, DOUBLE, FLOAT16, BOOL, INT8, UINT8, INT32, INT64})


def schedule(model: Model, graph: Graph, dims: Mapping[str, int]) -> Graph:
    """`graph` in a frugal order, with barriers. They are placed for the sizes in `dims`, and are right at any."""
    if _only_reads_what_is_saved(graph):
        dimensions = Dimensions(model.main, dims, rough=True)
        taken = list(map(RoughBytes(dimensions.bound).__getitem__, graph.types_of(graph.inputs)))
        large = LARGE_ACTIVATION * (ASSUMED_MARGIN if dimensions.assumed else 1)
        if all(name in model.main.passed for name, size in zip(graph.inputs, taken) if size >= large):
            return with_probes(model, graph) if sum(taken) >= SMALL_GRAPH else graph
    size_of = RoughBytes(Dimensions(model.main, dims).bound).__getitem__
    sizes = dict(zip(graph.types, map(size_of, graph.types.values())))
    if sum(sizes.values()) < SMALL_GRAPH and max(sizes.values()) < 4 * SMALLEST_WEIGHT:
        return graph
    graph = pruned(graph)  # A node that nothing reads would run last, and keep its inputs until then.
    graph = replace(graph, nodes=eager_order(graph))
    with editing(model, graph) as editor:
        stages = _Stages(editor, sizes)
        for position, node in enumerate(graph.nodes):
            stages.add(node, position)
        return editor.finish() if stages.token else graph


def schedule_forward(model: Model, graph: Graph, dims: Mapping[str, int]) -> Graph:
    """A forward graph, with probes if it is known to hand over much.

    Left alone, ONNX Runtime puts off each output that is a copy in another layout or shape, and holds its source.
    """
    dimensions = Dimensions(graph, dims, rough=True)
    sizes = RoughBytes(dimensions.bound)
    if dimensions.assumed or sum([sizes[output] for output in graph.types_of(graph.outputs)]) < LARGE_OUTPUTS:
        return graph
    return with_probes(model, graph, outputs_only=True)


def _only_reads_what_is_saved(graph: Graph) -> bool:
    """Whether it is a backward graph that neither recomputes nor unpacks, which is the usual one."""
    if graph.kind == "main" or not QUANTIZED_TYPES.isdisjoint([graph.types[name].dtype for name in graph.inputs]):
        return False
    return not is_work([node for member in graph.family() for node in member.nodes if node.recomputed])


class _Stages:
    def __init__(self, editor: Editor, sizes: dict[str, int]) -> None:
        self.editor, self.sizes = editor, sizes
        graph = editor.graph
        self.last_use = {name: position for position, node in enumerate(graph.nodes) for name in node.inputs}
        self.last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
        self.stage_bytes = max(SMALLEST_STAGE, self._peak() // STAGES_IN_A_PEAK)
        self.allocated = 0
        self.recomputing = False
        self.token: Value | None = None
        self.waiting: set[str] = set()
        """The tensors that depend on the token."""
        self.awaited = dict.fromkeys([name for name in graph.inputs if self._is_plain(name)][:1])
        """The results that the next token has to wait for."""
        self.unread: list[str] = []
        """Results that nothing reads. ONNX Runtime frees a tensor after its last reader, so the next token is one."""
        self.large: set[str] = set()
        """The large tensors made so far, and their views."""
        self.fixed = {"", *graph.initializers, *editor.model.main.passed}
        """Weights, constants, and what is computed from them alone."""
        self.fused = fused_transposes(graph)
        """Nothing may come between these and their products."""
        self.scaled: set[str] = set()
        """Large tensors times a number. ONNX Runtime has a product read the unscaled one, which holds both."""
        self.shared = self._shared_weights()
        codes = [node.inputs[1] for node in graph.nodes if node.op in ROUNDING and node.op in PRODUCT]
        self.folded = set(live_nodes(graph.nodes, codes)[0] if codes else ())
        """These make the matrix of an integer product. That is small and slow to make, so a runtime should fold it."""

    def add(self, node: Node, position: int) -> None:
        if is_fixed := self.fixed.issuperset(node.inputs):
            self.fixed.update(node.outputs)
            if node in self.folded:
                self.editor.keep(node)
                return
        made = self._allocation(node)
        unpacks = is_fixed and self._starts_unpacking(node)
        is_large = unpacks or made > self.stage_bytes * NEGLIGIBLE
        # The first recomputed node must not share a token with its original.
        if is_large and node.recomputed and not self.recomputing:
            self.recomputing, self.allocated = True, 2 * self.stage_bytes
        weights = self._weights_to_hide(node, is_fixed)
        # A stage would rather end before a layer, where it parts no nodes that a runtime fuses.
        is_full = is_large and not is_fixed and self.allocated >= self.stage_bytes * (1 if node.op in LAYER else 2)
        if is_full or (unpacks and self.allocated) or ((unpacks or weights) and not self.token):
            self._end_stage(position)
        self.allocated += 0 if is_fixed else made
        if is_large and (node.graphs or self.waiting.isdisjoint(node.inputs)):
            node = self._delayed(node, self._worth_delaying(node))
        if not self.scaled.isdisjoint(node.inputs) and (node.op in PRODUCT or node.outputs[0] in self.fused):
            node = self._delayed(
                node, [name for name in node.inputs if name in self.scaled and name not in self.waiting]
            )
        if weights:
            node = self._hidden(node, weights)
        self.editor.keep(node)
        self._note(node, is_large)

    def _starts_unpacking(self, node: Node) -> bool:
        """Whether the node, which reads only weights and constants, is the first to make something large of them."""
        if not node.inputs or node.outputs[0] in self.fused or not self.large.isdisjoint(node.inputs):
            return False
        growth = 4 if self.editor.graph.types[node.outputs[0]].dtype in BYTES else 1  # Codes end up as floats.
        return self.sizes[node.outputs[0]] * growth >= SMALLEST_WEIGHT

    def _weights_to_hide(self, node: Node, is_fixed: bool) -> list[str]:
        """A runtime makes its own copy of a constant for each product with it, but none of a view that must wait."""
        if self.shared.isdisjoint(node.inputs) or not (node.op in PRODUCT or (is_fixed and node.op not in READS_SHAPE)):
            return []
        # ONNX Runtime's MatMulNBits goes wrong if only some of its weight's parts are constant.
        parts = self.editor.graph.initializers if "::" in node.op else self.shared
        return [name for name in dict.fromkeys(node.inputs) if name in parts and self._is_plain(name)]

    def _allocation(self, node: Node) -> int:
        if node.op in FREE or node.outputs[0] in self.fused:
            return 0
        # What a call makes inside is taken to be as much as it reads.
        return sum([self.sizes[name] for name in (node.inputs + node.outputs if node.graphs else node.outputs)])

    def _peak(self) -> int:
        graph = self.editor.graph
        freed = [0] * (len(graph.nodes) + 1)
        live = peak = sum([self.sizes[name] for name in graph.inputs if name not in self.editor.model.main.passed])
        for position, node in enumerate(graph.nodes):
            for name in node.outputs:
                if (end := self.last_use.get(name, position)) < len(graph.nodes):
                    live += self.sizes[name]
                    freed[end] += self.sizes[name]
            peak = max(peak, live)
            live -= freed[position]
        return peak

    def _shared_weights(self) -> set[str]:
        graph = self.editor.graph
        large = [name for name in graph.initializers if self.sizes[name] >= SMALLEST_WEIGHT and self._is_plain(name)]
        reads = Counter(inputs_of(node for node in graph.nodes if node.op not in READS_SHAPE) if large else ())
        return {name for name in large if reads[name] > 1}

    def _note(self, node: Node, is_large: bool) -> None:
        inputs = node.inputs
        if not self.waiting.isdisjoint(inputs) and node.op not in READS_SHAPE:  # With fixed sizes that is folded.
            self.waiting.update(filter(None, node.outputs))
        if len(node.outputs) > 1:
            unread = [name for name in node.outputs if name and name not in self.last_use]
            self.unread += [name for name in unread if self.sizes[name] >= SMALLEST_STAGE and self._is_plain(name)]
        # Its place matters if it makes a large tensor, or keeps one alive by reading it.
        if not is_large and self.large.isdisjoint(inputs) and self.awaited.keys().isdisjoint(inputs):
            return
        results = [name for name in node.outputs if name and name in self.last_use]
        if is_large or ((node.op in VIEW or node.outputs[0] in self.fused) and inputs[0] in self.large):
            self.large.update(results)
        plain = list(filter(self._is_plain, results))
        if is_large and node.op in MULTIPLICATIVE and any(self._is_number(name) for name in inputs):
            self.scaled.update(plain)
        if plain and node.outputs[0] not in self.fused:
            for name in () if node.op in READS_SHAPE else inputs:
                self.awaited.pop(name, None)
            self.awaited.update(dict.fromkeys(plain if node.graphs else plain[:1]))

    def _end_stage(self, position: int) -> None:
        """Only what is live anyway is awaited, or the wait would raise the peak."""
        if awaited := [named(name) for name in self.awaited if self.last_use.get(name, -1) >= position]:
            earlier = self.token if self.waiting.isdisjoint(x.name for x in awaited) else None
            self.token = token_after([*awaited, *map(named, self.unread)], earlier)
            self.allocated, self.waiting, self.awaited, self.unread = 0, set(), {}, []

    def _worth_delaying(self, node: Node) -> list[str]:
        """The largest input. A call's nodes can each start from another one, so there all large ones are."""
        candidates = [name for name in dict.fromkeys(node.inputs) if self.sizes[name] and self._is_plain(name)]
        # Most runtimes must know the shape of a convolution's kernel, so there the first input waits.
        if node.op in PRODUCT or node.op not in BILINEAR:
            candidates.sort(key=lambda name: (name not in self.fused, self.sizes[name]), reverse=True)
        others = candidates[1:] if node.graphs else []
        return candidates[:1] + [name for name in others if self.sizes[name] > self.stage_bytes * NEGLIGIBLE]

    def _delayed(self, node: Node, inputs: Iterable[str]) -> Node:
        if not self.token:
            return node
        if node.op == "Reshape":  # A view before it would be merged with it, so its own shape waits instead.
            self.waiting.add(shape := op.Concat(named(node.inputs[1]), self.token, axis=0).name)
            return node.changed(inputs=(node.inputs[0], shape))
        return node.rewired({name: self._view(name, self.token) for name in inputs})

    def _hidden(self, node: Node, weights: list[str]) -> Node:
        """One view of a weight serves all of its products."""
        if node.op == "Reshape" or not self.token:
            return node if node.inputs[-1] in self.waiting else self._delayed(node, weights)
        token = self.token
        return node.rewired(
            {x: self.editor.shared(x, partial(self._view, x, token)) for x in weights if x in node.inputs}
        )

    def _view(self, name: str, token: Value) -> str:
        self.waiting.add(view := waiting_for(self.editor, named(name), token))
        if name in self.large:
            self.large.add(view)
        if name in self.awaited:
            self.awaited[view], self.last_use[view] = self.awaited.pop(name), self.last_use[name]
        return view

    def _is_number(self, name: str) -> bool:
        return name in self.fixed and self.editor.types[name].shape in ((), (1,))

    def _is_plain(self, name: str) -> bool:
        return can_wait(self.editor.types[name])


def can_wait(static_type: Type) -> bool:
    """Whether such a tensor can go through a barrier, and into a token."""
    return static_type.dtype in SLICEABLE and not static_type.container and static_type.shape is not None


def waiting_for(editor: Editor, x: Value, token: Value) -> str:
    """A view of `x` that is not there before the token."""
    if x.dtype == INT64 and x.rank == 1:  # It may be a shape, whose length OpenVINO must be able to infer.
        barrier = Node("Concat", (x.name, token.name), (), shared_attributes(axis=0))
    else:  # To Reshape, a zero means the size that the axis has.
        barrier = Node("Reshape", (x.name, (op.Concat([0] * x.rank, token, axis=0) if x.rank else token).name), ())
    return editor.add_output(editor.append(barrier, []), x.type.plain, "barrier")


def token_after(awaited: Iterable[Value], earlier: Value | None) -> Value:
    """An empty int64 vector that cannot be computed before `awaited` and the `earlier` token.

    Of a node's inputs, ONNX Runtime turns first to the one that stands last. So the first one's slice is made last.
    """
    groups: dict[int, dict[int, list[Value]]] = defaultdict(lambda: defaultdict(list))
    for x in awaited:
        groups[x.dtype][x.rank or 1].append(x)

    def flat(alike: list[Value]) -> Value:
        # With allowzero, OpenVINO sees that it is empty. Otherwise it loses shapes, and has given wrong results.
        return op.Reshape(_joined([emptied(x) for x in reversed(alike)]), [0], allowzero=1)

    parts = [_joined([*map(flat, reversed(by_rank.values()))]).cast(INT64) for by_rank in reversed(groups.values())]
    return _joined([*parts, *filter(None, [earlier])])


def emptied(x: Value) -> Value:
    """A slice of `x` with no elements."""
    x = x if x.rank else op.Reshape(x, [1])
    if (empty := Type(x.dtype, (0,) * x.rank)) == x.type:
        return x
    zeros = vector([0] * x.rank)
    return typed(empty, "Slice", x, zeros, zeros)


def _joined(parts: list[Value]) -> Value:
    return op.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

"""Holds a runtime to the planned order of a backward graph, by data dependences.

ONNX Runtime runs a graph depth first from its last output. Left alone it recomputes everything first and
leaves the weights' gradients for last, so every activation is live at once. ONNX has no barrier, so one
is made of views: the graph is cut into stages, each ends in an empty vector that is sliced from its results,
and the next stage's first nodes read their input through a Reshape to its own shape plus that vector.
"""

from collections.abc import Mapping

from engine.build.builder import constant_attributes
from engine.cost.operators import SHAPE_READERS, VIEWS
from engine.ir.attributes import NO_ATTRIBUTES, Attributes, shared_attributes
from engine.ir.dims import product
from engine.ir.graph import Graph, Node
from engine.ir.model import Model
from engine.ir.types import BOOL, DOUBLE, FLOAT, FLOAT16, INT32, INT64, Type

STAGES_IN_A_PEAK = 4
"""A stage allocates about this fraction of the peak, which bounds what its own order can add."""
_NEGLIGIBLE = 1 / 64
"""A tensor below this share of a stage is left to the runtime."""
_SLICEABLE = frozenset({FLOAT, DOUBLE, FLOAT16, BOOL, INT32, INT64})
_NOTHING = Type(INT64, (0,))


def add_barriers(model: Model, graph: Graph, footprints: Mapping[str, int], peak_bytes: int) -> None:
    _Stages(model, graph, footprints, max(1, peak_bytes // STAGES_IN_A_PEAK)).run()


class _Stages:
    def __init__(self, model: Model, graph: Graph, footprints: Mapping[str, int], stage_bytes: int) -> None:
        self.model, self.graph, self.footprints, self.stage_bytes = model, graph, footprints, stage_bytes
        self.nodes: list[Node] = []
        self.constants: dict[int, str] = {}
        self.token = ""
        """What the last stage ended in."""
        self.held: dict[str, str] = {}
        """Tensors that cannot be had before the token, each by the name under which that is so."""
        self.loose: dict[str, Node] = {}
        """The results of this stage that none of its nodes has read."""

    def run(self) -> None:
        graph, footprints = self.graph, self.footprints
        used = {*graph.outputs, *[name for node in graph.nodes for name in node.inputs]}
        least = self.stage_bytes * _NEGLIGIBLE
        allocated, large = 0, set[str]()
        for node in graph.nodes:
            made = 0 if node.op in VIEWS or node.op == "Constant" else sum([footprints[name] for name in node.outputs])
            # A runtime folds a Transpose into the product after it, unless something comes between them.
            if made > least and allocated >= self.stage_bytes and self.nodes[-1].op != "Transpose":
                self._end_stage()
                allocated = 0
            allocated += made
            is_held = any(self.held.get(name) == name for name in node.inputs)
            if self.token and not is_held and made > least:
                node, is_held = self._hold_back(node)
            self.nodes.append(node)
            results = [name for name in node.outputs if name and name in used]
            if node.op in SHAPE_READERS:
                continue  # With fixed sizes it is folded away, and orders nothing.
            if is_held:
                self.held.update(zip(results, results))
            # Its place matters if it makes a large tensor, or keeps one alive by reading it.
            if made > least or any(name in large or name in self.loose for name in node.inputs):
                if made > least or (node.op in VIEWS and node.inputs[0] in large):
                    large.update(results)
                if result := next((name for name in results if self._is_plain(name)), None):
                    for name in node.inputs:
                        self.loose.pop(name, None)
                    self.loose[result] = node
        graph.nodes = self.nodes

    def _end_stage(self) -> None:
        parts = [self.token] if self.token else []
        for name in self.loose:
            dtype = self.graph.types[name].dtype
            flat = self._emit(
                "Reshape", (name, self._vector(-1)), Type(dtype, (product(self.graph.types[name].shape or ()),))
            )
            empty = self._emit("Slice", (flat, self._vector(0), self._vector(0)), Type(dtype, (0,)))
            parts.append(self._emit("Cast", (empty,), _NOTHING, shared_attributes(to=INT64)))
        if self.loose:
            self.token = self._emit("Concat", tuple(parts), _NOTHING, shared_attributes(axis=0))
            self.held, self.loose = {}, {}

    def _hold_back(self, node: Node) -> tuple[Node, bool]:
        candidates = [name for name in node.inputs if name and self.footprints[name] and self._is_plain(name)]
        if not candidates:
            return node, False
        name = max(candidates, key=self.footprints.__getitem__)
        if name not in self.held:
            known = self.graph.types[name]
            vector = Type(INT64, (len(known.shape or ()),))
            shape = self._emit("Shape", (name,), vector)
            late = self._emit("Concat", (shape, self.token), vector, shared_attributes(axis=0))
            self.held[name] = self._emit("Reshape", (name, late), known, shared_attributes(allowzero=1))
        return node.renamed({name: self.held[name]}), True

    def _is_plain(self, name: str) -> bool:
        known = self.graph.types[name]
        return known.dtype in _SLICEABLE and not known.container and known.shape is not None

    def _vector(self, value: int) -> str:
        if value not in self.constants:
            known = Type(INT64, (1,), (value,))
            self.constants[value] = self._emit("Constant", (), known, constant_attributes(known))
        return self.constants[value]

    def _emit(self, op: str, inputs: tuple[str, ...], known: Type, attributes: Attributes = NO_ATTRIBUTES) -> str:
        name = self.model.new_name("barrier")
        self.nodes.append(Node(op, inputs, (name,), attributes))
        self.graph.types[name] = known
        return name

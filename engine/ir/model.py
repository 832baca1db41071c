"""A model: its main graph, and what all of its graphs share."""

import re
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import chain, count

from onnx import FunctionProto, ModelProto

from engine.errors import Refused, quoted
from engine.ir.graph import Graph, unique
from engine.ir.inference import Inference
from engine.ir.types import Type
from engine.limits import Limits

NAMES_A_BATCH = 256


@lru_cache(maxsize=64)
def _names(prefix_number: int, batch: int) -> list[tuple[str]]:
    """Every model uses the same ones, so they are made once."""
    return [(f"gs{prefix_number}_{serial}",) for serial in range(batch * NAMES_A_BATCH, (batch + 1) * NAMES_A_BATCH)]


@dataclass(eq=False)
class Model:
    source: ModelProto
    limits: Limits
    inference: Inference
    main: Graph = field(init=False)
    graphs: dict[str, Graph] = field(default_factory=dict)
    """The forward graphs, by id."""
    uncalled: list[FunctionProto] = field(default_factory=list)
    custom_ops: set[str] = field(default_factory=set)
    """The operators in use that ONNX does not define."""
    scans_loops: bool = False
    """A Loop's gradient is a Scan where it can be, whose own gradient takes time in proportion to its length."""
    portable: bool = True
    """Whether rules keep to forms that every runtime takes. If not, they may build what suits only ONNX Runtime."""
    fixes_sizes: bool = False
    """Whether rules keep to sizes that do not depend on data, where that is only a matter of more work."""
    warnings: list[str] = field(default_factory=list)
    ids: set[str] = field(default_factory=lambda: {"main"})
    operators: set[tuple[str, str, str]] = field(default_factory=set)
    """The domain, name and overload of each function."""
    encoded_types: dict[Type, str] = field(default_factory=dict)
    _prefix_number: int = 0
    _batches: Iterator[int] = field(default_factory=count)
    names: Iterator[str] = field(init=False)
    """Tensor names that no graph uses."""
    lone_outputs: Iterator[tuple[str]] = field(init=False)
    """The same, each as the outputs of a node that has one."""

    @property
    def opsets(self) -> dict[str, int]:
        return self.inference.opsets

    @property
    def opset(self) -> int:
        return self.inference.opsets[""]

    @cached_property
    def posted_inputs(self) -> set[str]:
        """What the model takes as it was posted. A reply may take more: weights, gradients and state."""
        graph = self.source.graph
        return {entry.name for entry in graph.input}.difference(tensor.name for tensor in graph.initializer)

    def with_main(self, graph: Graph) -> "Model":
        """The same model around another main graph. Its warnings and ids are its own from here on."""
        model = copy(self)
        model.main, model.graphs = graph, {member.id: member for member in graph.family()}
        model.warnings, model.ids, model.operators = list(self.warnings), set(self.ids), set(self.operators)
        return model

    def new_id(self, name: str) -> str:
        self.ids.add(graph_id := unique(name, self.ids))
        return graph_id

    def new_name(self, purpose: str) -> str:
        """A name for a tensor that users get to see."""
        return f"{next(self.names)}_{purpose}"

    def avoid_names_of(self, graphs: list[Graph]) -> None:
        """Choose a prefix for new tensors that nothing in `graphs` starts with: a reply may be posted again."""
        used = "\n" + "\n".join(["\n".join(graph.types) for graph in graphs])
        numbers = re.findall(r"\ngs(\d{1,9})_", used)
        self._prefix_number = max([self._prefix_number, *(int(number) + 1 for number in set(numbers))])
        self.lone_outputs = chain.from_iterable(map(partial(_names, self._prefix_number), self._batches))
        self.names = chain.from_iterable(self.lone_outputs)

    def graph(self, graph_id: str) -> Graph:
        if graph_id == "main":
            return self.main
        if graph_id not in self.graphs:
            hint = f"The model's graphs are {quoted(self.graphs)}."
            if any(function.name == graph_id for function in self.uncalled):
                hint = "Nothing calls that function, and a function takes its types from its call sites."
            raise Refused("unknown_graph", f"There is no graph {quoted([graph_id])}. {hint}", graphs=[graph_id[:120]])
        return self.graphs[graph_id]

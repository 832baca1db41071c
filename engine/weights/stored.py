"""Where a model stores its tensors.

An *embedded* tensor lies elsewhere: in a Constant node, or in a branch's or body's initializers, also within functions,
or in an attribute that a call gives to a function's Constant node.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from engine.formats.tensors import SMALL_BYTES
from engine.formats.weight_store import WeightStore
from engine.ir.graph import unique
from engine.ir.structure import FunctionKey, subgraphs

Body = GraphProto | FunctionProto


@dataclass(eq=False)
class Stored:
    name: str
    """What its own graph calls it."""
    holder: NodeProto | TensorProto
    """A Constant node, an initializer, or the value of an attribute."""
    scopes: tuple[Body, ...]
    """The main graph or a function, then the branches and bodies down to its own."""
    call: NodeProto | None = None
    attribute: str = ""
    """For the value of an attribute: the call that has it, and its name."""

    @property
    def tensor(self) -> TensorProto:
        if isinstance(self.holder, TensorProto):
            return self.holder
        value = self.holder.attribute[0]
        if value.type == AttributeProto.TENSOR:
            return value.t
        return numpy_helper.from_array(np.array(value.f if value.name == "value_float" else value.floats, np.float32))

    @property
    def _is_main_initializer(self) -> bool:
        return isinstance(self.holder, TensorProto) and len(self.scopes) == 1 and self.call is None

    def replace(self, array: NDArray[Any], store: WeightStore | None = None) -> None:
        """Replace its values, in the form that it has. A `store` holds a large initializer's without a copy."""
        if store and self._is_main_initializer and array.dtype.kind == "f" and array.nbytes > SMALL_BYTES:
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            self.tensor.CopyFrom(TensorProto(name=self.tensor.name, dims=array.shape, data_type=dtype))
            store.hold(self.tensor, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif isinstance(self.holder, TensorProto) or self.holder.attribute[0].type == AttributeProto.TENSOR:
            self.tensor.CopyFrom(numpy_helper.from_array(array, self.tensor.name))
        elif array.ndim:
            self.holder.attribute[0].floats[:] = array.tolist()
        else:
            self.holder.attribute[0].f = array.item()


def find_stored(model: ModelProto) -> dict[str, Stored]:
    """The main graph's initializers, then the embedded tensors."""
    return {t.name: Stored(t.name, t, (model.graph,)) for t in model.graph.initializer} | find_embedded(model)


def find_embedded(model: ModelProto) -> dict[str, Stored]:
    """Each under a name that is unique in the model: its own, or `name@graph`.

    The names depend on the model alone, so trained values find their way back.
    """
    functions = called_functions(model)
    roots: list[Body] = [model.graph, *functions.values()]
    paths = [path for root in roots for path in scopes((root,))]
    definitions = Counter(name for path in paths for name in defined_names(path[-1]))
    found: dict[str, Stored] = {}
    for path in paths:
        body = path[-1]
        initializers = body.initializer if len(path) > 1 and isinstance(body, GraphProto) else ()
        entries = [Stored(tensor.name, tensor, path) for tensor in initializers]
        entries += [Stored(node.output[0], node, path) for node in body.node if _holds_values(node)]
        for entry in entries:
            name = entry.name
            if definitions[name] > 1 and body is not paths[0][0]:
                definitions[name := unique(f"{name}@{body.name}", definitions)] = 1
            found[name] = entry
    for entry in _in_attributes(functions, paths) if functions else ():
        definitions[name := unique(entry.name, definitions)] = 1
        found[name] = entry
    return found


def _in_attributes(functions: Mapping[FunctionKey, FunctionProto], paths: list[tuple[Body, ...]]) -> Iterator[Stored]:
    """The tensors that every call of a function gives for an attribute that only Constant nodes refer to."""
    calls: dict[FunctionKey, list[tuple[NodeProto, tuple[Body, ...]]]] = defaultdict(list)
    for path in paths:
        for node in path[-1].node:
            calls[callee(node)].append((node, path))
    for key, function in functions.items():
        for name in function.attribute:
            given = [a.t for node, _ in calls[key] for a in node.attribute if a.name == name and a.HasField("t")]
            if len(given) == len(calls[key]) and {node.op_type for node in referring(function, name)} == {"Constant"}:
                for tensor, (node, path) in zip(given, calls[key]):
                    yield Stored(f"{next(iter(node.output), '')}.{name}", tensor, path, node, name)


def referring(function: FunctionProto, attribute: str) -> list[NodeProto]:
    return [node for node in all_nodes(function) if any(a.ref_attr_name == attribute for a in node.attribute)]


def callee(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def delete_marked(field: Any, marks: list[bool]) -> None:
    for index in reversed(range(len(marks))):
        if marks[index]:
            del field[index]


def _holds_values(node: NodeProto) -> bool:
    if node.op_type != "Constant" or len(node.attribute) != 1 or len(node.output) != 1:
        return False
    return node.attribute[0].name in ("value", "value_float", "value_floats") and not node.attribute[0].ref_attr_name


def defined_names(body: Body) -> Collection[str]:
    made = [name for node in body.node for name in node.output]
    if isinstance(body, FunctionProto):
        return {*made, *body.input}
    return {*made, *(entry.name for entry in body.input), *(tensor.name for tensor in body.initializer)}


def scopes(path: tuple[Body, ...]) -> Iterator[tuple[Body, ...]]:
    """The path to a graph, then the paths to its branches and bodies at any depth."""
    yield path
    for node in path[-1].node:
        for graph in subgraphs(node):
            yield from scopes((*path, graph))


def all_nodes(root: Body) -> Iterator[NodeProto]:
    return (node for path in scopes((root,)) for node in path[-1].node)


def called_functions(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    """The functions that the main graph needs, each after those that it calls."""
    pending = {(function.domain, function.name, function.overload): function for function in model.functions}
    called: dict[FunctionKey, FunctionProto] = {}

    def visit(root: Body) -> None:
        for node in all_nodes(root) if pending else ():
            if (function := pending.pop(key := callee(node), None)) is not None:
                visit(function)
                called[key] = function

    visit(model.graph)
    return called

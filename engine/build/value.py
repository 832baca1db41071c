"""Tensors under construction, and ONNX's operators as functions on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from engine.build.builder import current
from engine.build.sizes import size_vector
from engine.errors import CannotDifferentiate
from engine.ir.attributes import NO_ATTRIBUTES, Attributes, make_attributes, shared_attributes
from engine.ir.definitions import ELEMENTWISE, REARRANGING
from engine.ir.dims import Dim, Sym, is_natural
from engine.ir.graph import Node
from engine.ir.types import BOOL, FLOATS, INT32, INT64, Shape, Type, is_small, type_of_tensor

Operand: TypeAlias = "Value | float | Dim"
"""A number or a symbolic size takes the element type of the tensor that it is combined with."""
Argument: TypeAlias = "Operand | Sequence[Dim] | None"
"""A list of sizes is an int64 vector, and None is an omitted input."""


class Value:
    __slots__ = ("name", "type")

    def __init__(self, name: str, static_type: Type) -> None:
        self.name = name
        self.type = static_type

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"

    @property
    def dtype(self) -> int:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        """A rule that can work without the rank asks `type.shape`, which may be None."""
        if (shape := self.type.shape) is None:
            raise CannotDifferentiate("the rank of one of its tensors cannot be inferred; declare the inputs' shapes")
        return shape

    @property
    def rank(self) -> int:
        return len(self.type.shape or self.shape)

    @property
    def constant(self) -> tuple[Any, ...] | None:
        """The elements, flat, if this is a small constant."""
        return self.type.constant

    @property
    def view(self) -> Node | None:
        """The node that makes this tensor, if it only reshapes or transposes another."""
        node = current().producers.get(self.name)
        return node if node and node.op in REARRANGING else None

    def cast(self, dtype: int) -> Value:
        return self if dtype == self.type.dtype else op.Cast(self, to=dtype)

    def __add__(self, other: Operand) -> Value:
        return self if other == 0 else _binary("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self if other == 0 else _binary("Sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        if isinstance(other, Sym) and self.dtype == INT64 and self.type.value is None:
            other = as_number(other)
        return self if other == 1 else _binary("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        """As ONNX's Div: integers are divided toward zero."""
        return self if other == 1 else _binary("Div", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Value:
        return op.Sub(other, self)

    def __rtruediv__(self, other: Operand) -> Value:
        return op.Div(other, self)

    def __mod__(self, other: Operand) -> Value:
        """With the sign of the divisor, which tract's Mod alone does not give."""
        remainder = _binary("Mod", self, other)
        is_unsure = self.dtype == INT64 and current().model.portable
        return _binary("Mod", remainder + other, other) if is_unsure else remainder

    def __neg__(self) -> Value:
        return op.Neg(self)

    def __matmul__(self, other: Value) -> Value:
        return _binary("MatMul", self, other)

    def __lt__(self, other: Operand) -> Value:
        return _binary("Less", self, other)

    def __le__(self, other: Operand) -> Value:
        return _binary("LessOrEqual", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _binary("Greater", self, other)

    def __ge__(self, other: Operand) -> Value:
        return _binary("GreaterOrEqual", self, other)

    def __and__(self, other: Value) -> Value:
        return _binary("And", self, other)

    def __or__(self, other: Value) -> Value:
        return _binary("Or", self, other)

    def __invert__(self) -> Value:
        return op.Not(self)


Results: TypeAlias = Value | Sequence[Value | None]
"""A node's outputs, with None for one that is not given."""


def as_list(results: Results) -> list[Value | None]:
    return [results] if isinstance(results, Value) else list(results)


def named(name: str) -> Value:
    """The tensor of that name, in the graph being built or in its forward graph."""
    return Value(name, current().types[name])


def retyped(x: Value, static_type: Type) -> Value:
    """`x`, of which the caller knows more than inference does."""
    if x.type != static_type and x.type.value is None and x.name not in (builder := current()).forward.types:
        builder.types[x.name] = static_type
        return Value(x.name, static_type)
    return x


def scalar(number: float | Dim, dtype: int) -> Value:
    if isinstance(number, Sym):
        return typed(Type(INT64, (), (number,)), "Squeeze", vector([number]), [0]).cast(dtype)
    builder = current()
    made: Value | None = builder.scalars.get((number, dtype))
    if made is not None:
        return made
    exact = float(number) if dtype in FLOATS else bool(number) if dtype == BOOL else int(number)
    if not dtype:
        raise CannotDifferentiate("its element type is unknown; declare custom operators' outputs in value_info")
    static_type = Type(dtype, (), (exact,))
    made = builder.scalars[number, dtype] = Value(builder.constant(static_type), static_type)
    return made


def as_number(size: Dim) -> Value:
    """An int64 scalar that tract can multiply or clip by. It keeps a bare size symbolic, and then cannot."""
    if isinstance(size, int) or not current().model.portable:
        return scalar(size, INT64)
    number = op.Abs(scalar(size, INT64)) if is_natural(size) else scalar(size, INT32).cast(INT64)
    current().types[number.name] = number.type.plain  # Or a later pass would put the size back.
    return named(number.name)


def vector(dims: Sequence[Dim]) -> Value:
    """An int64 vector of sizes: a constant where they are known, else worked out at run time."""
    return named(size_vector(current(), tuple(dims)))


def constant(array: Any, dtype: int = INT64) -> Value:
    """A constant of any shape. It travels in the reply, so keep it small."""
    tensor = numpy_helper.from_array(np.asarray(array).astype(helper.tensor_dtype_to_np_dtype(dtype)))
    static_type, builder = type_of_tensor(tensor, with_value=True), current()
    if static_type.value is not None and is_small(static_type.shape):
        return Value(builder.constant(static_type), static_type)
    node = builder.shared(
        tensor.SerializeToString(),
        lambda: builder.append(Node("Constant", (), (), make_attributes(value=tensor)), [static_type]),
    )
    return Value(node.outputs[0], static_type)


def integers(elements: Sequence[int], shape: Sequence[int]) -> Value:
    """An int64 `constant`, several times as fast as by way of an array."""
    static_type, builder = Type(INT64, tuple(shape), tuple(elements)), current()
    name = builder.constant(static_type)
    if len(shape) > 1 or not is_small(shape):  # A table is never a list of sizes, so its elements are not followed.
        static_type = builder.types[name] = static_type.plain
    return Value(name, static_type)


def _binary(op_type: str, a: Value, b: Operand) -> Value:
    builder = current()
    other = b if isinstance(b, Value) else scalar(b, a.type.dtype)
    name = builder.emit(op_type, (a.name, other.name)).outputs[0]
    return Value(name, builder.types[name])


def _input_name(op_type: str, argument: Argument, arguments: Sequence[Argument]) -> str:
    if argument is None:
        return ""
    if isinstance(argument, (tuple, list, range)):
        return size_vector(current(), tuple(argument))
    assert isinstance(argument, (int, float, Sym))
    peers = [x.dtype for x in arguments if isinstance(x, Value) and x.dtype != BOOL]
    # To an operator that is not elementwise, an integer is an int64 index.
    like_peer = peers and (op_type in ELEMENTWISE or isinstance(argument, float))
    return scalar(argument, peers[0] if like_peer else BOOL if isinstance(argument, bool) else INT64).name


def input_names(op_type: str, arguments: Sequence[Argument]) -> tuple[str, ...]:
    names = []
    for x in arguments:
        names.append(x.name if isinstance(x, Value) else _input_name(op_type, x, arguments))
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _attributes(values: dict[str, Any]) -> Attributes:
    for name, value in values.items():
        if type(value) is list or type(value) is range:
            values[name] = tuple(value)
        elif type(value) is TensorProto:
            return make_attributes(**values)
    return shared_attributes(**values) if values else NO_ATTRIBUTES


class Operator(Protocol):
    def __call__(self, *inputs: Argument, **attributes: Any) -> Value: ...


class Operators:
    """`op.Conv(x, w, strides=[2, 2])` adds that node and gives its output."""

    def __getattr__(self, op_type: str) -> Operator:
        def operator(*inputs: Argument, **attributes: Any) -> Value:
            builder = current()
            settings = _attributes(attributes) if attributes else NO_ATTRIBUTES
            name = builder.emit(op_type, input_names(op_type, inputs), settings).outputs[0]
            return Value(name, builder.types[name])

        setattr(self, op_type, operator)
        return operator


op = Operators()


def typed(static_type: Type, op_type: str, *inputs: Argument) -> Value:
    """An operator's output, whose type the caller knows better than inference would."""
    builder = current()
    name = builder.emit(op_type, input_names(op_type, inputs), NO_ATTRIBUTES, 1, [static_type]).outputs[0]
    return retyped(Value(name, builder.types[name]), static_type)


def several(op_type: str, outputs: int, *inputs: Argument, **attributes: Any) -> list[Value]:
    """The outputs of an operator that has more than one."""
    node = current().emit(op_type, input_names(op_type, inputs), _attributes(attributes), outputs)
    return [named(name) for name in node.outputs]


def in_forward(op_type: str, outputs: int, *inputs: Value, **attributes: Any) -> list[Value]:
    """Like `several`, but as helper tensors of the forward graph: they are saved in place of `inputs`."""
    node = current().helper(op_type, input_names(op_type, inputs), _attributes(attributes), outputs)
    return [named(name) for name in node.outputs]


def output_of(node: Node, position: int, static_type: Type) -> Value:
    """An optional output of the node being differentiated, such as a mask: it is added if the model omits it."""
    return named(current().give_outputs(node, {position: static_type})[position])

"""What a rewrite is: a function from a node and its inputs to the same result in simpler or native operators.

Whatever it builds with `op` is lowered in turn. What it builds with `native` is final.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from engine.build.builder import current
from engine.build.value import Value, constant, named
from engine.ir.attributes import Attributes, shared_attributes
from engine.ir.graph import Node
from engine.ir.schema import input_dtypes, schema_of
from engine.ir.types import ABSENT, BFLOAT16, FLOAT, Type
from engine.passes.ipu.device import OPSET, CannotLower

Results = Value | Sequence[Value | None]


class Call(NamedTuple):
    """A node whose inputs all have fixed sizes."""

    op: str
    attributes: Attributes
    results: Sequence[Type]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first output."""
        return sizes(self.results[0])


class Native(Node):
    """A node of opset 11 that PopART has."""


REWRITES: dict[str, Callable[..., Results]] = {}
F = TypeVar("F", bound=Callable[..., Results])


def rewrite(ops: str) -> Callable[[F], F]:
    """Register `function(call, *inputs)`."""

    def register(function: F) -> F:
        REWRITES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def is_fixed(known: Type) -> bool:
    return known.shape is not None and not known.container and all(isinstance(dim, int) for dim in known.shape)


def sizes(of: Type | Value) -> tuple[int, ...]:
    known = of.type if isinstance(of, Value) else of
    if not is_fixed(known):
        raise CannotLower("the size of its result depends on data")
    shape: Any = known.shape
    return tuple(shape)


def array_of(x: Value) -> NDArray[Any] | None:
    """The elements, if `x` is a constant."""
    if x.constant is not None and is_fixed(x.type):
        return np.array(x.constant, helper.tensor_dtype_to_np_dtype(x.dtype)).reshape(sizes(x))
    source = current().producers.get(x.name)
    tensor = source.attributes.get("value") if source and source.op == "Constant" else None
    return None if tensor is None or tensor.data_location == TensorProto.EXTERNAL else numpy_helper.to_array(tensor)


def before(op: str, x: Value) -> Value:
    """What `x` is the result of `op` on, if it is; else `x`."""
    source = current().producers.get(x.name)
    return named(source.inputs[0]) if source and source.op == op else x


def numbers(x: Value, what: str) -> list[Any]:
    if (array := array_of(x)) is None:
        raise CannotLower(f"its {what} must be constant")
    return list(array.ravel().tolist())


def natives(op: str, results: Sequence[Type], *inputs: Value | Sequence[int] | None, **attributes: Any) -> list[Value]:
    """A final node with these output types. A list stands for a constant."""
    given = [x if x is None or isinstance(x, Value) else constant(list(x)) for x in inputs]
    while given and given[-1] is None:
        given.pop()
    schema: Any = schema_of(op, {"": OPSET})
    try:
        input_dtypes(schema, tuple((_as_written(x), "") for x in given))
    except ValueError as fault:
        raise CannotLower(f"at opset {OPSET}, {fault}") from None
    settings = {name: tuple(x) if isinstance(x, list | range) else x for name, x in attributes.items()}
    node = Native(op, tuple(x.name if x else "" for x in given), (), shared_attributes(**settings))
    return [named(name) for name in current().append(node, [Type(y.dtype, sizes(y)) for y in results]).outputs]


def _as_written(x: Value | None) -> int:
    return ABSENT.dtype if x is None else FLOAT if x.dtype == BFLOAT16 else x.dtype


def native(op: str, result: Type, *inputs: Value | Sequence[int] | None, **attributes: Any) -> Value:
    return natives(op, [result], *inputs, **attributes)[0]


@rewrite(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh DepthToSpace Div Elu Equal Erf Exp Floor Gemm "
    "GlobalAveragePool GlobalMaxPool Greater HardSigmoid InstanceNormalization IsInf IsNaN LRN LeakyRelu Less Log "
    "MatMul Mean Mod Mul Neg Not Or PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign "
    "SpaceToDepth Sqrt Sub Sum Tan Tanh ThresholdedRelu"
)
def unchanged(call: Call, *inputs: Value | None) -> list[Value]:
    """These have only gained types since opset 11."""
    schema: Any = schema_of(call.op, {"": OPSET})
    if newer := [name for name in call.attributes if name not in schema.attributes]:
        raise CannotLower(f"opset {OPSET} has no attribute {newer[0]}")
    return natives(call.op, call.results, *inputs, **call.attributes)

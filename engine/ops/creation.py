"""Operators that make a tensor from constants or sizes."""

from onnx import AttributeProto, TensorProto, checker, numpy_helper

from engine.build.tensors import reduce_sum, reshape_like
from engine.build.value import Value, op
from engine.ir.attributes import Attributes
from engine.ir.definitions import FREE, READS_SHAPE, REPEATING
from engine.ir.dims import Sym, product
from engine.ir.types import BOOL, FLOAT, FLOATS, INT32, INT64, MAX_TRACKED, Type, is_small, tensor, type_of_tensor
from engine.ops.define import Gradients, composite, no_gradient, rule
from engine.ops.elements import Elements, for_each
from engine.ops.indexing.adjoints import diagonals
from engine.ops.shapes import entries, steps_between

CONSTANT_KINDS = {"value": AttributeProto.TENSOR, "sparse_value": AttributeProto.SPARSE_TENSOR} | {
    f"value_{kind.lower()}": AttributeProto.AttributeType.Value(kind)
    for kind in ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS")
}


LITERAL_DTYPES = {"float": FLOAT, "int": INT64, "string": TensorProto.STRING}


def _constant_type(attributes: Attributes) -> Type:
    if len(attributes) != 1:
        raise ValueError("it must have exactly one value")
    ((kind, value),) = attributes.items()
    if CONSTANT_KINDS.get(kind) != attributes.protos[0].type:
        raise ValueError(f"its attribute {kind[:40]} is unknown or of the wrong type")
    if kind == "value":
        if value.data_location != TensorProto.EXTERNAL and not is_small(value.dims):
            checker.check_tensor(value)
        return type_of_tensor(value, with_value=True)
    if kind == "sparse_value":
        return Type(value.values.data_type, tuple(value.dims))
    dtype = LITERAL_DTYPES[kind.removeprefix("value_").removesuffix("s")]
    shape, elements = ((len(value),), value) if kind.endswith("s") else ((), (value,))
    return Type(dtype, shape, elements if len(elements) <= MAX_TRACKED and dtype != TensorProto.STRING else None)


def _shape_type(attributes: Attributes, x: Type) -> Type:
    if x.shape is None:
        return tensor(INT64, [None])
    sizes = x.shape[attributes.get("start", 0) : attributes.get("end")]
    return Type(INT64, (len(sizes),), sizes)


def _size_type(_: Attributes, x: Type) -> Type:
    return Type(INT64, (), None if x.shape is None else (product(x.shape),))


def _filled_type(attributes: Attributes, sizes: Type) -> Type:
    return tensor(attributes["value"].data_type if "value" in attributes else FLOAT, entries(sizes))


def _filled_elements(attributes: Attributes, result: Type, sizes: Type) -> Elements:
    if result.dtype not in FLOATS and result.dtype not in (INT32, INT64, BOOL):
        return None
    fill = numpy_helper.to_array(attributes["value"]).item() if "value" in attributes else 0.0
    return for_each(lambda: fill, result)


no_gradient("Constant", "it has no inputs", FREE, result=_constant_type)
_BY_SHAPE = "it depends only on a shape"
no_gradient("Shape", _BY_SHAPE, READS_SHAPE, result=_shape_type)
no_gradient("Size", _BY_SHAPE, READS_SHAPE, result=_size_type)
no_gradient("ConstantOfShape", _BY_SHAPE, REPEATING, flops=0, result=_filled_type, elements=_filled_elements)


@composite("EyeLike", wrt=(), reason=_BY_SHAPE, flops=1)
def eye(x: Value, *, k: int = 0, dtype: int = 0) -> Value:
    return op.Equal(diagonals(*x.shape), k).cast(dtype or x.dtype)


def _range_type(_: Attributes, start: Type, limit: Type, delta: Type) -> Type:
    match start.value, limit.value, delta.value:
        case (int() | Sym() as first,), (int() | Sym() as stop,), (int(step),) if step:
            return Type(start.dtype, (steps_between(first, stop, step),))
    return tensor(start.dtype, [None])


@rule("Range", wrt=(0, 2), settings=(1,), result=_range_type)
def progression(g: Value, y: Value, start: Value, limit: Value, delta: Value) -> Gradients:
    def total(terms: Value, like: Value) -> Value:
        if like.type.shape is not None:
            return reshape_like(reduce_sum(terms), like)
        # tract takes no saved shape, and learns the rank of a saved input only from a Range that reads it.
        no_sizes = op.Shape(op.Range(start, limit, delta), end=0)
        return op.Reshape(reduce_sum(terms), op.Concat(op.Shape(like), no_sizes, axis=0))

    return lambda: total(g, start), None, lambda: total(g * op.Round((y - start) / delta), delta)

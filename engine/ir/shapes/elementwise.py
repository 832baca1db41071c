"""Operators whose result has the shape of their input, or of their inputs broadcast together."""

from engine.ir.attributes import Attributes
from engine.ir.shapes.registry import broadcast_shapes, normal_axis, shape_rule, tensor
from engine.ir.types import BOOL, FLOAT, Type, dtype_name


@shape_rule(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh CumSum Elu Erf Exp Floor Gelu GroupNormalization "
    "HardSigmoid HardSwish InstanceNormalization LeakyRelu Log MeanVarianceNormalization Mish Neg Not PRelu "
    "Reciprocal Relu Round ScatterElements ScatterND Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh Trilu"
)
def like_input(_: Attributes, __: int, x: Type, *others: Type | None) -> Type:
    return x.plain


@shape_rule("Identity")
def identity(_: Attributes, __: int, x: Type) -> Type:
    return x


@shape_rule("Softmax LogSoftmax Hardmax")
def along_axis(attributes: Attributes, _: int, x: Type) -> Type:
    if x.shape is not None:
        normal_axis(attributes.get("axis", -1), len(x.shape))
    return x.plain


@shape_rule("Add Sub Mul Div Pow Mod Max Min Sum Mean")
def arithmetic(_: Attributes, __: int, *operands: Type) -> Type:
    return Type(operands[0].dtype, broadcast_shapes([x.shape for x in operands]))


@shape_rule("Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor IsNaN IsInf")
def predicate(_: Attributes, __: int, *operands: Type) -> Type:
    return Type(BOOL, broadcast_shapes([x.shape for x in operands]))


@shape_rule("Where")
def where(_: Attributes, __: int, condition: Type, x: Type, y: Type) -> Type:
    return Type(x.dtype, broadcast_shapes([condition.shape, x.shape, y.shape]))


@shape_rule("Cast")
def cast(attributes: Attributes, _: int, x: Type) -> Type:
    dtype_name(attributes["to"])  # Raises for a number that is no type.
    return Type(attributes["to"], x.shape)


@shape_rule("CastLike")
def cast_like(_: Attributes, __: int, x: Type, like: Type) -> Type:
    return Type(like.dtype, x.shape)


@shape_rule("Dropout")
def dropout(_: Attributes, __: int, x: Type, *settings: Type | None) -> list[Type]:
    return [x.plain, Type(BOOL, x.shape)]


@shape_rule("BatchNormalization")
def batch_normalization(_: Attributes, __: int, x: Type, scale: Type, bias: Type, mean: Type, var: Type) -> list[Type]:
    return [x.plain, mean.plain, var.plain]


@shape_rule("LayerNormalization")
def layer_normalization(attributes: Attributes, _: int, x: Type, *affine: Type | None) -> list[Type]:
    reduced = None
    if x.shape is not None:
        axis = normal_axis(attributes.get("axis", -1), len(x.shape))
        reduced = x.shape[:axis] + (1,) * (len(x.shape) - axis)
    statistic = tensor(attributes.get("stash_type", FLOAT), reduced)
    return [x.plain, statistic, statistic]

from onnx import TensorProto

from tests.support.cases import Case, fixed, floats, ints, positive

ANYWHERE = (
    "Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor HardSigmoid Identity LeakyRelu Mish Neg Relu Round Selu "
    "Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu Softmax LogSoftmax Hardmax"
)
BROADCASTS = [((2, 3), (2, 3)), ((2, 1, 3), (4, 1)), ((), (3,)), ((1, 3), (2, 3))]
MASK = fixed([[True, False, True], [False, False, True]], bool)

CASES = [
    *(Case(op, floats(2, 3)) for op in ANYWHERE.split()),
    *(Case(op, floats(2, 3, low=-0.9, high=0.9)) for op in ("Acos", "Asin", "Atanh", "Tan")),
    *(Case(op, positive(2, 3)) for op in ("Log", "Reciprocal", "Sqrt")),
    Case("Acosh", floats(4, low=1.2, high=3)),
    Case("HardSwish", floats(10, low=-4.2, high=4.2)),
    Case("HardSigmoid", floats(8), alpha=0.6, beta=0.4),
    Case("LeakyRelu", floats(6), alpha=-0.5),
    Case("Elu", floats(6), alpha=0.3),
    Case("Celu", floats(6), alpha=2.0),
    Case("Selu", floats(6), alpha=0.7, gamma=1.4),
    Case("Shrink", floats(6), lambd=0.7, bias=0.2),
    Case("Swish", floats(6), alpha=1.7, opset=24),
    Case("Gelu", floats(8, low=-4, high=4), opset=20),
    Case("Gelu", floats(8, low=-4, high=4), approximate="tanh", opset=20),
    Case("Softmax", floats(2, 3, 2), axis=1),
    Case("Softmax", floats(2, 3, 2), axis=1, opset=11),
    Case("LogSoftmax", floats(2, 3, 2), axis=0),
    Case("LogSoftmax", floats(2, 3), opset=7),
    Case("Cast", floats(3), to=TensorProto.DOUBLE),
    Case("CastLike", floats(3), fixed([1.0], "float32")),
    *(Case(op, floats(*a), floats(*b)) for op in ("Add", "Sub", "Mul") for a, b in BROADCASTS),
    *(Case(op, positive(*a), positive(*b)) for op in ("Div", "Pow") for a, b in BROADCASTS[:3]),
    *(Case("Pow", floats(4), fixed(n, float)) for n in (0, 1, 2, 3, 4)),
    Case("Pow", positive(4), fixed([[-0.5]], float)),
    Case("Pow", floats(3), ints([2, 0, 3])),
    Case("Mod", floats(2, 3, low=-5, high=5), floats(3, low=1.45, high=1.6), fmod=1),
    *(
        Case(op, floats(2, 3), floats(3, low=-1, high=1.3), floats(2, 1, low=-0.6))
        for op in ("Sum", "Mean", "Max", "Min")
    ),
    Case("Max", floats(3)),
    Case("Where", MASK, floats(3), floats(2, 1)),
    Case("PRelu", floats(2, 3), floats(3)),
    Case("Clip", floats(8), floats(low=-1, high=-0.8), floats(low=0.9, high=1.1)),
    Case("Clip", floats(8), floats(low=0.9, high=1.1), floats(low=-1, high=-0.8)),
    Case("Clip", floats(8), None, floats(low=0.4, high=0.6)),
    Case("Clip", floats(8), fixed(-1, float), fixed(1, float)),
    Case("Clip", floats(8), min=-1.0, opset=9),
    Case("Clip", floats(3)),
]

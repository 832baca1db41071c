from tests.support.cases import Case, floats

CASES = [
    Case("Conv", floats(2, 2, 5, 4), floats(3, 2, 3, 2), floats(3), pads=[1, 0, 2, 1]),
    Case("Conv", floats(2, 4, 6, 5), floats(2, 2, 2, 3), group=2, strides=[3, 2], dilations=[2, 1]),
    Case("Conv", floats(2, 2, 6), floats(2, 2, 3), strides=[2], auto_pad="SAME_LOWER"),
    Case(
        "ConvTranspose", floats(2, 2, 3, 2), floats(2, 2, 3, 2), floats(4), group=2, strides=[2, 3], pads=[1, 0, 0, 1]
    ),
    Case("MaxPool", floats(2, 2, 5, 4), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    Case("AveragePool", floats(2, 2, 5, 4), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    Case("GlobalAveragePool", floats(2, 2, 3, 2)),
]

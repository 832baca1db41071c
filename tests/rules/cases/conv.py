"""Convolutions. Between them, the static cases take every form in engine/ops/conv/forms.py."""

from tests.support.cases import Case, floats

CASES = [
    Case("Conv", floats(2, 2, 5, 4), floats(3, 2, 3, 2), floats(3), pads=[1, 0, 2, 1]),
    Case("Conv", floats(2, 4, 6, 5), floats(2, 2, 2, 3), group=2, strides=[3, 2], dilations=[2, 1]),
    Case("Conv", floats(2, 2, 6), floats(2, 2, 3), strides=[2], auto_pad="SAME_LOWER", kernel_shape=[3], opset=9),
    Case("Conv", floats(1, 1, 3, 4, 3), floats(2, 1, 2, 2, 2), strides=[1, 2, 1], auto_pad="SAME_UPPER"),
    # Pointwise, on large and on small images.
    Case("Conv", floats(2, 2, 50), floats(3, 2, 1)),
    Case("Conv", floats(2, 3, 1, 2), floats(4, 3, 1, 1), floats(4)),
    # Many channels.
    Case("Conv", floats(2, 8, 3, 1), floats(16, 8, 2, 1), strides=[2, 1], pads=[1, 0, 0, 1]),
    Case("Conv", floats(2, 8, 4), floats(2, 8, 2), dilations=[2]),
    Case("Conv", floats(2, 1, 2, 2), floats(32, 1, 2, 2), pads=[1, 0, 0, 0]),
    Case("Conv", floats(2, 8, 2, 1), floats(16, 8, 2, 1)),
    Case("Conv", floats(2, 16, 2, 1), floats(16, 8, 2, 1), group=2, pads=[1, 0, 0, 0]),
    # Depthwise, on wide and on narrow images.
    Case("Conv", floats(2, 2, 3, 11), floats(2, 1, 2, 1), group=2, dilations=[2, 1]),
    Case("Conv", floats(3, 2, 3, 11), floats(2, 1, 2, 1), group=2, dilations=[2, 1]),
    Case("Conv", floats(1, 2, 3, 30), floats(2, 1, 3, 2), group=2, strides=[2, 2], pads=[1, 0, 1, 1]),
    Case("Conv", floats(2, 2, 2, 23), floats(2, 1, 2, 3), group=2, strides=[2, 1], pads=[1, 1, 1, 0]),
    Case("Conv", floats(2, 2, 3, 4), floats(2, 1, 5, 5), floats(2), group=2, pads=[2, 1, 3, 4], dilations=[1, 2]),
    Case("Conv", floats(2, 2, 5, 4), floats(2, 1, 2, 2), group=2, dilations=[2, 3]),
    Case("Conv", floats(2, 2, 5, 4), floats(2, 1, 3, 2), group=2, strides=[2, 2], pads=[1, 0, 1, 1]),
    Case("Conv", floats(1, 2, 2, 17), floats(2, 1, 1, 5), group=2, pads=[0, 2, 0, 2]),
    Case("Conv", floats(2, 4, 5, 4), floats(6, 2, 3, 3), group=2, strides=[2, 2], pads=[1, 1, 1, 1]),
    Case("Conv", floats(2, 2, 7), floats(4, 1, 2), group=2, pads=[1, 0]),
    Case(
        "ConvTranspose", floats(2, 2, 3, 2), floats(2, 2, 3, 2), floats(4), group=2, strides=[2, 3], pads=[1, 0, 0, 1]
    ),
    Case("ConvTranspose", floats(2, 2, 3), floats(2, 8, 2), strides=[2], dilations=[3], output_padding=[1]),
    Case("ConvTranspose", floats(2, 2, 3, 2), floats(2, 1, 3, 3), group=2, strides=[2, 2], output_shape=[6, 6]),
    Case("ConvTranspose", floats(1, 2, 3), floats(2, 2, 3), strides=[2], auto_pad="SAME_UPPER"),
    Case("ConvTranspose", floats(1, 1, 2, 2, 2), floats(1, 2, 3, 1, 2), strides=[2, 2, 1], auto_pad="SAME_LOWER"),
]

NEED_RANKS = "Conv ConvTranspose"

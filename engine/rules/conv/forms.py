"""Chooses the form of each gradient, by kind and by known sizes. The thresholds were measured on ONNX Runtime."""

from engine.build.value import Value
from engine.ir.dims import Dim, divide, product
from engine.ir.types import HALVES
from engine.rules.conv import dense, depthwise, general
from engine.rules.conv.windows import Slides, is_pointwise


def _at_most(size: Dim, limit: Dim) -> bool:
    """Whether both are known, and the first is no larger."""
    return isinstance(size, int) and isinstance(limit, int) and size <= limit


def spread(g: Value, w: Value, slides: Slides, groups: int) -> Value:
    """The gradient of a convolution's input."""
    filters, each = w.shape[:2]
    area = product(s.size for s in slides)
    if groups == 1 and is_pointwise(slides):
        return dense.spread_whole_batch(g, w, slides) if _at_most(area, 49) else dense.spread_pointwise(g, w)
    if groups == 1 and _at_most(area, 64) and _at_most(4 * area, filters):
        return dense.spread_whole_batch(g, w, slides)
    is_small = len(slides) == 2 and all(_at_most(s.size, 16) and _at_most(s.size, 3 * s.taps) for s in slides)
    if filters == groups and each == 1 and is_small:
        return depthwise.spread_banded(g, w, slides)
    return general.spread(g, w, slides, groups)


def correlate(x: Value, g: Value, slides: Slides, groups: int) -> Value:
    """The gradient of a convolution's weights."""
    channels, filters = x.shape[1], g.shape[1]
    each = divide(channels, groups)
    windows, taps = product(s.count for s in slides), product(s.taps for s in slides)
    if groups == 1 and is_pointwise(slides):
        # In half precision, one image's sum could overflow where the total does not.
        if x.dtype not in HALVES and _at_most(3 * filters * channels, windows * (filters + channels)):
            return dense.correlate_each_image(x, g)
        return dense.correlate_patches(x, g, slides, groups)
    if each == 1 and groups > 1 and slides[0].dilation == 1 and _at_most(product(s.taps for s in slides[1:]), 16):
        return depthwise.correlate_rows(x, g, slides)
    fits = _at_most(taps, 9 * product(s.stride for s in slides)) or _at_most(windows * taps * channels, 2**22)
    if _at_most(8, each) and fits:
        return dense.correlate_patches(x, g, slides, groups)
    return general.correlate(x, g, slides, groups)

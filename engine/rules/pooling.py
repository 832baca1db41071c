"""Pooling."""

from engine.build.tensors import arange, expand, full, indicator, reduce_sum, reshape, scatter_add, widened
from engine.build.value import Value, in_forward, output_of
from engine.ir.dims import product
from engine.ir.graph import Node
from engine.ir.shapes.windows import Slide, slides_over
from engine.ir.types import INT64, Type
from engine.rules.conv.general import Slides, spread
from engine.rules.registry import rule


def flat(x: Value) -> Value:
    return reshape(x, [product(x.shape)])


@rule("MaxPool")
def max_pool(g: Value, y: Value, x: Value, *, node: Node, storage_order: int = 0) -> Value:
    """Of the elements that tie in a window, the first takes the gradient."""
    if storage_order:
        _, chosen = in_forward("MaxPool", 2, x, **{**node.attributes, "storage_order": 0})
    else:
        chosen = output_of(node, 1, Type(INT64, y.shape))
    return reshape(scatter_add(full([product(x.shape)], 0, g.dtype), flat(chosen), flat(g), 0), x.shape)


def over_windows(g: Value, slides: Slides) -> Value:
    """For each element, the sum of `g` over the windows that hold it."""
    batch, channels, *counts = g.shape
    ones = full([1, 1, *[s.taps for s in slides]], 1, g.dtype)
    planes = spread(reshape(g, (batch * channels, 1, *counts)), ones, slides, 1)
    return reshape(planes, (batch, channels, *[s.size for s in slides]))


def _taps_within(slide: Slide, with_padding: bool, like: Value) -> Value:
    """For each window, how many of its taps count."""
    starts = reshape(arange(slide.count) * slide.stride, (slide.count, 1))
    read = starts + arange(slide.taps) * slide.dilation
    end = slide.before + slide.size
    inside = read < end + slide.after if with_padding else (read >= slide.before) & (read < end)
    return reduce_sum(indicator(inside, like), [1])


@rule("AveragePool")
def average_pool(g: Value, y: Value, x: Value, *, node: Node, count_include_pad: int = 0) -> Value:
    slides = slides_over(node.attributes, x.shape[2:], node.attributes["kernel_shape"])
    wide = widened(g)
    for axis, slide in enumerate(slides, 2):
        taps = _taps_within(slide, bool(count_include_pad), wide)
        wide = wide / reshape(taps, (slide.count, *[1] * (x.rank - 1 - axis)))
    return over_windows(wide, slides).cast(g.dtype)


@rule("GlobalAveragePool")
def global_average_pool(g: Value, y: Value, x: Value) -> Value:
    return expand((widened(g) / product(x.shape[2:])).cast(g.dtype), x.shape)

"""Chooses the form of each gradient, by kind and by known sizes.

The thresholds were measured on ONNX Runtime, and those for fixed sizes on OpenVINO.
"""

from engine.build.builder import current
from engine.build.tensors import portable
from engine.build.value import Value
from engine.ir.dims import Dim, product
from engine.ir.types import HALVES
from engine.ops.conv import banded, dense, depthwise, fixed, general, pointwise
from engine.ops.conv.windows import Windows, is_pointwise
from engine.ops.windows import Window

MAX_UNROLLED = 27
"""The most taps that get nodes of their own."""
MAX_PATCHES = 2**22
"""Patches may take nine times the memory of their image, or else this many elements for each image."""
SHORTEST_RUN = 8
"""Gather is slow to copy fewer channels at a time."""


def _at_most(size: Dim, limit: Dim) -> bool:
    """Whether both are known, and the first is no larger."""
    return isinstance(size, int) and isinstance(limit, int) and size <= limit


def _is_small(window: Window, limit: int = 80) -> bool:
    """Whether a matrix of zeros and ones can say what its windows read."""
    parts = (window.before, window.size, window.after, window.taps)
    return all(_at_most(0, part) for part in parts) and _at_most(window.before + window.size + window.after, limit)


def _fits_a_band(windows: Windows, limit: int) -> bool:
    return len(windows) == 2 and _at_most(windows[0].taps, 9) and all(_is_small(s, limit) for s in windows)


def is_banded(channels: Dim, filters: Dim, windows: Windows, groups: int) -> bool:
    """Whether it is depthwise, on images so narrow that the zeros of a banded matrix cost less than a Conv."""
    is_depthwise = 1 < groups == channels == filters
    return is_depthwise and _fits_a_band(windows, 80) and _at_most(windows[1].count, 7 * windows[1].taps)


def _is_tiny(filters: Dim, windows: Windows) -> bool:
    """Whether the weights outweigh a batch of these images."""
    n_windows = product(s.count for s in windows)
    if not _at_most(16 * n_windows, filters) or len(windows) > 2 or not all(map(_is_small, windows)):
        return False
    area, taps = product(s.size for s in windows), product(s.taps for s in windows)
    return taps != 1 and _at_most(area, 64) and _at_most(n_windows * taps, 4096)


def _shares_readers(channels: Dim, filters: Dim, windows: Windows, groups: int) -> bool:
    """Whether both gradients take the patches of `g`. That transposes the weights, which OpenVINO is slow to do."""
    if portable() or not all(s.stride == 1 and _at_most(s.size, s.count) for s in windows):
        return False
    fits = _at_most(product(s.size * s.taps for s in windows) * filters, MAX_PATCHES // 2)
    return fits and _at_most(SHORTEST_RUN * groups, channels) and _at_most(SHORTEST_RUN * groups, filters)


def _has_fixed_form(g: Value, windows: Windows) -> bool:
    """Whether the forms of a target that fixes every size apply. In half precision a single product can overflow."""
    if not current().model.fixes_sizes or not g.type.is_sized or 0 in g.shape or g.dtype in HALVES:
        return False
    return all(type(s.size) is int for s in windows) and _at_most(product(s.taps for s in windows), MAX_UNROLLED)


def input_gradient(g: Value, w: Value, windows: Windows, groups: int) -> Value:
    """The gradient of a convolution's input."""
    filters, channels = w.shape[0], w.shape[1] * groups
    is_fixed = _has_fixed_form(g, windows)
    if groups == 1 and is_pointwise(windows):
        area = product(s.size for s in windows)
        if _at_most(area, 1 if is_fixed else 49):
            return pointwise.spread_whole_batch(g, w)
        # A ConvTranspose needs no transposed weights, but ONNX Runtime copies its result.
        if is_fixed or _at_most(area, 2 * filters):
            return general.input_gradient(g, w, windows, groups)
        return pointwise.spread_each_image(g, w)
    if is_fixed and groups > 1:
        return general.input_gradient(g, w, windows, groups)
    if is_banded(channels, filters, windows, groups):
        return banded.input_gradient(g, w, windows)
    if groups == 1 and _is_tiny(filters, windows):
        return dense.spread_whole_batch(g, w, windows)
    if _shares_readers(channels, filters, windows, groups):
        return dense.spread_readers(g, w, windows, groups)
    return general.input_gradient(g, w, windows, groups)


def correlate(x: Value, g: Value, windows: Windows, groups: int) -> Value:
    """The gradient of a convolution's weights."""
    channels, filters = x.shape[1], g.shape[1]
    n_windows, taps = product(s.count for s in windows), product(s.taps for s in windows)
    if _has_fixed_form(g, windows) and x.type.is_sized and (total := _correlate_fixed(x, g, windows, groups)):
        return total
    if groups == 1 and is_pointwise(windows):
        # In half precision, one image's sum could overflow where the total does not.
        is_large = x.dtype not in HALVES and _at_most(3 * filters * channels, n_windows * (filters + channels))
        return (pointwise.correlate_each_image if is_large else pointwise.correlate_whole_batch)(x, g)
    if 1 < groups == channels == filters:
        return _correlate_depthwise(x, g, windows, groups)
    if groups == 1 and _is_tiny(filters, windows):
        return dense.correlate_whole_batch(x, g, windows)
    if _shares_readers(channels, filters, windows, groups):
        return dense.correlate_readers(x, g, windows, groups)
    has_runs = _at_most(SHORTEST_RUN * groups, channels)
    fits = _at_most(taps, 9 * product(s.stride for s in windows)) or _at_most(n_windows * taps * channels, MAX_PATCHES)
    if has_runs and fits and _at_most(16 if groups == 1 else SHORTEST_RUN * groups, filters):
        return dense.correlate_patches(x, g, windows, groups)
    if (has_runs or groups > 1) and _at_most(taps, MAX_UNROLLED):
        return dense.correlate_taps(x, g, windows, groups)
    return _correlate_any(x, g, windows, groups)


def _correlate_fixed(x: Value, g: Value, windows: Windows, groups: int) -> Value | None:
    channels, filters = x.shape[1], g.shape[1]
    if 1 < groups == channels == filters:
        # A large kernel has many taps, and OpenVINO gathers rows quickly only if they are longer than a register.
        if _fits_a_band(windows, 80) and _at_most(5, windows[1].taps) and _at_most(17, windows[1].size):
            return banded.correlate(x, g, windows, shares_readers=False)
        return fixed.correlate_depthwise(x, g, windows)
    if groups > 1:
        return fixed.correlate_groups(x, g, windows, groups)
    if is_pointwise(windows):
        return fixed.correlate_pointwise(x, g)
    return None if _at_most(SHORTEST_RUN, channels) else fixed.correlate_stem(x, g, windows)


def _can_be_kernel(g: Value) -> bool:
    """Some forms make `g` the kernel of a Conv. OpenVINO and tract take no kernel whose shape is open."""
    return not portable() or g.type.is_sized


def _correlate_any(x: Value, g: Value, windows: Windows, groups: int) -> Value:
    return (general.correlate if _can_be_kernel(g) else dense.correlate_patches)(x, g, windows, groups)


def _correlate_depthwise(x: Value, g: Value, windows: Windows, channels: int) -> Value:
    if is_banded(channels, channels, windows, channels):
        # With a stride, half of the readers would be zeros.
        return banded.correlate(x, g, windows, shares_readers=windows[0].stride == 1)
    if windows[0].dilation > 8 or not _at_most(product(s.taps for s in windows[1:]), MAX_UNROLLED):
        return _correlate_any(x, g, windows, channels)
    # MNN gets that Conv's input wrong if there are as many images as channels.
    if _can_be_kernel(g) and not (portable() and x.shape[0] == channels):
        return depthwise.correlate_rows(x, g, windows)
    if _fits_a_band(windows, 120) and _at_most(3, windows[1].taps):
        return banded.correlate(x, g, windows, shares_readers=False)
    return depthwise.correlate_shifted_rows(x, g, windows)

"""A batch of images as the matrices that products take.

Images are made flat before they are transposed. OpenVINO keeps channels last between convolutions, and would
rearrange images of rank 4 twice.
"""

from engine.build.tensors import flatten, matrix_transpose, move_axis, narrow, pad, portable, reshape
from engine.build.value import Value
from engine.ir.dims import Dim, divide, product


def is_crowded(x: Value) -> bool:
    """Whether OpenVINO may take 30 times as long to make `x` flat as it would with a spare row.

    It writes 16 to 64 channels in turn, and planes of a multiple of 1 KiB compete for the same lines of the cache.
    """
    _, channels, *sizes = x.shape
    if not (isinstance(channels, int) and 16 <= channels <= 64 and len(sizes) in (2, 3) and portable()):
        return False
    area = product(sizes)
    return not isinstance(area, int) or area % 256 == 0


def with_spare_row(x: Value) -> Value:
    """With a row of zeros after each image."""
    return pad(x, {2: (0, 1)})


def flat_images(x: Value) -> Value:
    """[batch, channels, pixels]."""
    return reshape(x, (*x.shape[:2], product(x.shape[2:])))


def planes(x: Value) -> Value:
    """`flat_images`, by way of a spare row where that is quicker."""
    return narrow(flat_images(with_spare_row(x)), 2, 0, product(x.shape[2:])) if is_crowded(x) else flat_images(x)


def by_group(groups: int, *sizes: Dim) -> tuple[Dim, ...]:
    """A shape with a first axis for the groups, if there are several."""
    return (groups, *sizes) if groups > 1 else sizes


def channel_rows(x: Value, groups: int = 1) -> Value:
    """[groups, channels of each, batch * pixels]."""
    batch, channels, *sizes = x.shape
    swapped = move_axis(planes(x) if portable() else x, 1, 0)
    return reshape(swapped, by_group(groups, divide(channels, groups), batch * product(sizes)))


def pixel_rows(x: Value) -> Value:
    """[batch * pixels, channels]."""
    batch, channels, *sizes = x.shape
    area = product(sizes)
    return flatten(x) if area == 1 else reshape(matrix_transpose(planes(x)), (batch * area, channels))


def as_kernel(matrix: Value, x: Value) -> Value:
    """The weights of a pointwise convolution of images like `x`."""
    return reshape(matrix, (*matrix.shape, *[1] * (x.rank - 2)))


def channels_last(x: Value, groups: int = 1, *, padded: bool = False) -> Value:
    """[groups, batch, pixels, channels of each]. Pixels of zeros follow each image if `padded`, and may anyway."""
    x = matrix_transpose(flat_images(with_spare_row(x) if padded or is_crowded(x) else x))
    return move_axis(reshape(x, (*x.shape[:2], groups, divide(x.shape[2], groups))), 2, 0) if groups > 1 else x


def batch_last(x: Value) -> Value:
    """Transposed as a matrix: merged with an earlier Transpose, it would move two axes and take ten times as long."""
    batch, *others = x.shape
    rows = reshape(planes(x) if is_crowded(x) else x, (batch, product(others)))
    return reshape(matrix_transpose(rows), (*others, batch))

"""Matrix products."""

from engine.build.tensors import (
    as_rows,
    full,
    matrix_transpose,
    narrow,
    portable,
    reshape,
    shape_of,
    sum_to,
    sum_to_shape,
)
from engine.build.value import Value, named, op
from engine.ir.attributes import NO_ATTRIBUTES, Attributes
from engine.ir.definitions import BILINEAR, EVERY, LAYER, PRODUCT
from engine.ir.dims import Dim, Sym
from engine.ir.graph import Node
from engine.ir.types import INT64, Type
from engine.ops.batching import (
    Batch,
    Batched,
    aligned,
    as_rows_of_one,
    batch_size,
    member_shape,
    merged,
    only,
    type_kept,
)
from engine.ops.define import Decomposed, Gradients, rule
from engine.ops.shapes import Sizes, broadcast_shapes, same_size


def gemm_type(attributes: Attributes, a: Type, b: Type, c: Type | None = None) -> Type | None:
    if a.shape is None or b.shape is None or len(a.shape) != 2 or len(b.shape) != 2:
        return None
    rows, inner = a.shape[::-1] if attributes.get("transA") else a.shape
    other_inner, columns = b.shape[::-1] if attributes.get("transB") else b.shape
    same_size(inner, other_inner)
    if c:
        broadcast_shapes([(rows, columns), c.shape])
    return Type(a.dtype, (rows, columns))


def gemm_flops(attributes: Attributes, out: int, a: Sizes, *others: Sizes) -> int:
    return 2 * out * a[not attributes.get("transA")]


def _batched_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    node: Node,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Batched:
    if len(member_shape(a)) != 2 or len(member_shape(b)) != 2:
        return None
    if only([0], [a, b, c]) and not transA and (c is None or c.rank < 2 or c.shape[0] == 1):
        return as_rows_of_one(node, [a, b, c])
    a, b = (type_kept(x, matrix_transpose(x)) if flipped else x for x, flipped in ((a, transA), (b, transB)))
    result = (a @ b if only([2], [a, b]) else _batched_matmul(a, b)) * alpha
    return result + aligned(c, 2) * beta if c else result


def _batched_matmul(a: Value, b: Value) -> Value:
    """A matrix that all members share meets them in one flat product."""
    left, right, size = member_shape(a), member_shape(b), batch_size([a, b])
    shape = matmul_type(NO_ATTRIBUTES, Type(a.dtype, left), Type(b.dtype, right)).shape or ()
    if isinstance(a, Batch) and not isinstance(b, Batch) and len(right) <= 2:
        return reshape((merged(a) if len(left) > 1 else a) @ b, (size, *shape))
    if isinstance(b, Batch) and not isinstance(a, Batch) and len(left) <= 2 and right[1:] in ((), (1,)):
        return reshape(reshape(b, (size, right[0])) @ (matrix_transpose(a) if len(left) == 2 else a), (size, *shape))
    # A vector counts as a row on the left and as a column on the right.
    if len(left) == 1:
        a = type_kept(a, reshape(a, (*a.shape[:-1], 1, *left)))
    if len(right) == 1:
        b = type_kept(b, reshape(b, (*b.shape, 1)))
    rank = max(len(left), len(right), 2)
    a, b = aligned(a, rank), aligned(b, rank)
    if len(left) == len(right) > 2 and isinstance(a, Batch) and isinstance(b, Batch) and left[0] == right[0]:
        a, b = merged(a), merged(b)
    return reshape(a * b if left[-1] == 1 else a @ b, (size, *shape))


@rule("Gemm", LAYER, PRODUCT, BILINEAR, wrt=EVERY, result=gemm_type, flops=gemm_flops, batching=_batched_gemm)
def gemm(
    g: Value,
    y: Value,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Gradients | Decomposed:
    def batched(a: Value, b: Value, c: Value | None = None) -> Value:
        left, right = (
            matrix_transpose(x) if flipped and x.rank > 1 else x for x, flipped in ((a, transA), (b, transB))
        )
        return left @ right * alpha + (c * beta if c else 0)

    if any(x.type.shape is not None and x.rank != 2 for x in (a, b)):  # Allowed from opset 29.
        return Decomposed(batched)
    return (
        lambda: product_of(b, g, transB, 1, alpha) if transA else product_of(g, b, 0, 1 - transB, alpha),
        lambda: product_of(g, a, 1, transA, alpha) if transB else product_of(a, g, 1 - transA, 0, alpha),
        lambda: c and sum_to(g, c) * beta,
    )


def product_of(a: Value, b: Value, flip_a: int, flip_b: int, alpha: float = 1.0) -> Value:
    """One Gemm of two matrices, either of them transposed, that also takes in a Transpose before it."""
    (a, flip_a), (b, flip_b) = untransposed(a, flip_a), untransposed(b, flip_b)
    return op.Gemm(a, b, transA=flip_a or None, transB=flip_b or None, alpha=None if alpha == 1 else alpha)


def untransposed(matrix: Value, flipped: int) -> tuple[Value, int]:
    if (source := matrix.view) and source.op == "Transpose" and source.attributes.get("perm", (1, 0)) == (1, 0):
        return named(source.inputs[0]), 1 - flipped
    return matrix, flipped


def matmul_type(_: Attributes, a: Type, b: Type) -> Type:
    if a.shape is None or b.shape is None:
        return Type(a.dtype, None)
    if not a.shape or not b.shape:
        raise ValueError("it cannot take a scalar")
    same_size(a.shape[-1], b.shape[-2:][0])
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]]) or ()
    return Type(a.dtype, batch + a.shape[-2:-1] + (b.shape[-1:] if len(b.shape) > 1 else ()))


def matmul_flops(_: Attributes, out: int, a: Sizes, *others: Sizes) -> int:
    return 2 * out * a[-1]


@rule("MatMul", LAYER, PRODUCT, BILINEAR, wrt=EVERY, result=matmul_type, flops=matmul_flops, batching=_batched_matmul)
def matmul(g: Value, y: Value, a: Value, b: Value) -> Gradients:
    if a.type.shape is None or b.type.shape is None:
        return _of_any_rank(g, a, b)
    if b.rank == 2:
        # A weight's gradient is one flat product, not a batch of them and a sum.
        return (
            lambda: reshape(product_of(as_rows(g), _with_rows(b, a.shape[-1]), 0, 1), a.shape),
            lambda: product_of(as_rows(a), as_rows(g), 1, 0),
        )
    # A vector counts as a row on the left and as a column on the right.
    left = reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    batch = y.shape[: max(left.rank, right.rank) - 2]
    g = reshape(g, (*batch, left.shape[-2], right.shape[-1]))
    return (
        lambda: reshape(sum_to_shape(g @ matrix_transpose(right), left.shape), a.shape),
        lambda: reshape(sum_to_shape(matrix_transpose(left) @ g, right.shape), b.shape),
    )


def _with_rows(b: Value, count: Dim) -> Value:
    """A Slice that takes all tells tract that two open sizes are equal."""
    return narrow(b, 0, 0, count) if isinstance(b.shape[0], Sym) and portable() else b


def _of_any_rank(g: Value, a: Value, b: Value) -> Gradients:
    """The same as `matmul`, with the ranks found out at run time."""

    def ones_if_vector(x: Value) -> Value:
        return full(op.Equal(op.Shape(shape_of(x)), 1).cast(INT64), 1, INT64)

    def flipped(x: Value) -> Value:
        sizes = op.Shape(x)
        matrices = op.Reshape(x, op.Concat([-1], op.Slice(sizes, [-2], [2**62]), axis=0))
        swapped = op.Concat(op.Slice(sizes, [0], [-2]), op.Gather(sizes, [-1, -2]), axis=0)
        return op.Reshape(op.Transpose(matrices, perm=[0, 2, 1]), swapped)

    left = op.Reshape(a, op.Concat(ones_if_vector(a), shape_of(a), axis=0))
    right = op.Reshape(b, op.Concat(shape_of(b), ones_if_vector(b), axis=0))
    # The result lost a vector's row or column: put it back.
    lost = op.Shape(ones_if_vector(a)) + op.Shape(ones_if_vector(b))
    batch = op.Slice(op.Shape(g), [0], op.Shape(op.Shape(g)) + lost - 2)
    g = op.Reshape(g, op.Concat(batch, op.Gather(op.Shape(left), [-2]), op.Gather(op.Shape(right), [-1]), axis=0))
    return (
        lambda: op.Reshape(sum_to(g @ flipped(right), left), shape_of(a)),
        lambda: op.Reshape(sum_to(flipped(left) @ g, right), shape_of(b)),
    )

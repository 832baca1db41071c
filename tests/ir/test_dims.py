"""Whatever is proved of symbolic sizes holds for numbers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from engine.ir.attributes import NO_ATTRIBUTES
from engine.ir.dims import broadcast, divide, if_large, is_natural, maximum, minimum, substitute, symbol
from engine.ir.types import FLOAT, INT64, Type
from engine.ops.indexing.slices import slice_type

A, B = symbol("a"), symbol("b")
OPERATIONS = [operator.add, operator.sub, operator.mul, minimum, maximum, lambda x, y: divide(x, y * y + 2)]
expressions = st.recursive(
    st.sampled_from([A, B]) | st.integers(-4, 4),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=6,
)
sizes = st.integers(0, 7)
quick = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def evaluate(expression, known):
    if isinstance(expression, tuple):
        function, left, right = expression
        return function(evaluate(left, known), evaluate(right, known))
    return known.get(expression, expression)


@quick
@given(expressions, sizes, sizes)
def test_simplification_keeps_the_value(expression, a, b):
    symbolic, number = evaluate(expression, {}), evaluate(expression, {A: a, B: b})
    assert substitute(symbolic, {A: a, B: b}, None) == number
    assert number >= 0 or not is_natural(symbolic)


bounds = st.integers(-9, 9) | st.sampled_from([2**63 - 1, -(2**63), B])


@quick
@given(bounds, bounds, st.sampled_from([-3, -1, 1, 2]), st.integers(1, 7), sizes)
def test_the_length_of_a_slice(start, end, step, a, b):
    def vector(item):
        return Type(INT64, (1,), (item,))

    (length,) = slice_type(NO_ATTRIBUTES, Type(FLOAT, (A,)), vector(start), vector(end), vector(0), vector(step)).shape
    first, stop = (b if bound is B else bound for bound in (start, end))
    if step < 0:
        first = max(first, -a)  # Unlike Python, ONNX starts at the first element when the start lies before it.
    assert length is None or substitute(length, {A: a, B: b}, None) == len(range(a)[first:stop:step])


def test_only_proved_sizes_are_equal():
    assert divide(A * B * 12, B * 4) == A * 3
    assert broadcast(A, B) == broadcast(B, broadcast(A, B)) not in (A, B)
    assert broadcast(A, minimum(A, 512)) == A


def test_a_size_whose_parts_cannot_be_equally_large_still_counts_as_large():
    assert if_large(broadcast(A, 2 * B)) == if_large(divide(A, A - B)) == if_large(A)

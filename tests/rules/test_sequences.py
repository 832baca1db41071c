"""Sequences and optionals, which take more than one node to test."""

import numpy as np
import pytest

from tests.support.gradients import check_gradients

CONSTANTS = """zero = Constant <value_int = 0> ()  one = Constant <value_int = 1> ()  two = Constant <value_int = 2> ()
    last = Constant <value_int = -1> ()  yes = Constant <value = bool {1}> ()  """
STACK = "  y = ConcatFromSequence <axis = 0> (s)"

BODIES = {
    "ragged elements": "s = SequenceConstruct(a, b, a)" + STACK,
    "a new axis": "c = Sin(a)  s = SequenceConstruct(a, c)  y = ConcatFromSequence <axis = -1, new_axis = 1> (s)",
    "read twice": "s = SequenceConstruct(a, b)  p = SequenceAt(s, last)  q = SequenceAt(s, one)  y = Mul(p, q)",
    "a position given at run time": "s = SequenceConstruct(a, b, a)  y = SequenceAt(s, at)",
    "insertion": "r = SequenceConstruct(a, a)  q = SequenceInsert(r, b, at)  s = SequenceInsert(q, b, zero)" + STACK,
    "erasure": "r = SequenceConstruct(a, b, a, b)  q = SequenceErase(r)  s = SequenceErase(q, at)" + STACK,
    "unbinding": "s = SplitToSequence <keepdims = 0, axis = 1> (a)  p = SequenceAt(s, two)  y = Sin(p)",
    "chunks of unequal size": "s = SplitToSequence <axis = 1> (a, two)  p = SequenceAt(s, one)  y = Sin(p)",
    "listed lengths": "n = Constant <value_ints = [1, 2]> ()  r = SplitToSequence <axis = -1> (a, n)"
    "  q = SequenceErase(r, zero)  s = SequenceInsert(q, a)  y = ConcatFromSequence <axis = 1> (s)",
    "a map that captures": """r = SequenceConstruct(a, b)  w = ReduceSum(b)
        s = SequenceMap (r, w) <body = f (float[] e, float[] v) => (float[] o)
            { p = Mul(e, v)  t = Add(p, w)  o = Sin(t) }>"""
    + STACK,
    "a list that a loop appends to": """empty = SequenceEmpty()
        h, s = Loop (two, yes, a, empty) <body = f (int64 i, bool go, float[] x, seq(float) list)
            => (bool on, float[] next, seq(float) longer)
            { on = Identity(go)  next = Sin(x)  longer = SequenceInsert(list, next) }>"""
    + STACK,
    "a list that a loop reads": """s = SplitToSequence(b)
        y = Loop (two, yes, a) <body = f (int64 i, bool go, float[] x) => (bool on, float[] next)
            { on = Identity(go)  e = SequenceAt(s, i)  next = Mul(x, e) }>""",
    "a list that a loop reads back": """first = SequenceConstruct(a)
        s = Loop (two, yes, first) <body = f (int64 i, bool go, seq(float) list) => (bool on, seq(float) longer)
            { on = Identity(go)  x = SequenceAt(list, last)  next = Sin(x)  longer = SequenceInsert(list, next) }>"""
    + STACK,
    "an optional read twice": "o = Optional(a)  p = OptionalGetElement(o)  q = OptionalGetElement(o)  y = Mul(p, q)",
    "an optional sequence": "r = SequenceConstruct(a, b)  o = Optional(r)  s = OptionalGetElement(o)" + STACK,
    "an optional behind a test": """o = Optional(a)  has = OptionalHasElement(o)
        y = If (has) <then_branch = t () => (float[] p) { p = OptionalGetElement(o) },
                      else_branch = e () => (float[] q) { q = Identity(b) }>""",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
@pytest.mark.parametrize("shapes", [("2,3", "4,3"), ("N,K", "M,K")], ids=["static", "dynamic"])
def test_gradient_matches_finite_differences(body, shapes):
    model = f"g (float[{shapes[0]}] a, float[{shapes[1]}] b, int64 at) => (float[] y) {{ {CONSTANTS} {body} }}"
    a, b = np.split(np.random.default_rng(0).uniform(-1, 1, (6, 3)).astype(np.float32), [2])
    check_gradients(model, {"a": a, "b": b, "at": np.array(-2)}, allowUnused=True)

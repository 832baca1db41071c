"""Deep models to plan for. The memory benchmark shares them."""

import numpy as np
import onnx.inliner

from tests.support.gradients import parse

HEADS = 4
WEIGHTS = ("n1", "wq", "wk", "wv", "wo", "n2", "up", "down")
BLOCK = """
    split = Constant <value_ints = [0, 0, {heads}, -1]> ()
    merge = Constant <value_ints = [0, 0, -1]> ()
    scale = Constant <value_float = 0.25> ()
    a = LayerNormalization(x, n1)
    q0 = MatMul(a, wq)  q1 = Reshape(q0, split)  q = Transpose <perm = [0, 2, 1, 3]> (q1)
    k0 = MatMul(a, wk)  k1 = Reshape(k0, split)  k = Transpose <perm = [0, 2, 3, 1]> (k1)
    v0 = MatMul(a, wv)  v1 = Reshape(v0, split)  v = Transpose <perm = [0, 2, 1, 3]> (v1)
    s0 = MatMul(q, k)  s = Mul(s0, scale)  p = Softmax(s)
    c0 = MatMul(p, v)  c1 = Transpose <perm = [0, 2, 1, 3]> (c0)  c = Reshape(c1, merge)
    o = MatMul(c, wo)  r = Add(x, o)
    b = LayerNormalization(r, n2)
    u = MatMul(b, up)  h = Gelu(u)  d = MatMul(h, down)
    y = Add(r, d)
"""


def transformer(layers, width, *, calls=False, sizes=("batch", "length")):
    """Pre-norm blocks from `x` to `y`: calls of one function, or written out."""
    arguments = ", ".join(WEIGHTS)
    names = ["x", *(f"x{layer}" for layer in range(1, layers)), "y"]
    body = "\n".join(
        f"{names[layer + 1]} = local.block({names[layer]}, {', '.join(f'{name}_{layer}' for name in WEIGHTS)})"
        for layer in range(layers)
    )
    shape = f"float[{sizes[0]}, {sizes[1]}, {width}]"
    model = parse(
        f"""main ({shape} x) => ({shape} y) {{ {body} }}
        <domain: "local", opset_import: ["" : 20]>
        block (x, {arguments}) => (y) {{ {BLOCK.format(heads=HEADS)} }}""",
        opset=20,
    )
    shapes = dict.fromkeys(WEIGHTS, (width, width))
    shapes |= {"n1": (width,), "n2": (width,), "up": (width, 4 * width), "down": (4 * width, width)}
    rng = np.random.default_rng(0)
    for layer in range(layers):
        for name, size in shapes.items():
            value = rng.standard_normal(size, np.float32) * size[0] ** -0.5 + (len(size) == 1)
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, f"{name}_{layer}"))
    return model if calls else onnx.inliner.inline_local_functions(model)


def chain(layers, width=64):
    """Equal dense layers with one weight: every tensor is as dear to save or recompute as every other."""
    body = "\n".join(f"m{i} = MatMul(t{i}, w)  t{i + 1} = Tanh(m{i})" for i in range(layers))
    shape = f"float[batch, {width}]"
    return parse(f"main ({shape} t0, float[{width}, {width}] w) => ({shape} t{layers}) {{ {body} }}")

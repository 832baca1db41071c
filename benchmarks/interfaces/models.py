"""A language model of any depth and width: written out in standard operators, and fused with 4-bit weights."""

import numpy as np
import onnx
from onnx import numpy_helper

VOCABULARY, HEADS, BLOCK = 512, 4, 32
_HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'


class _Decoder:
    def __init__(self, width: int, shipped: bool) -> None:
        self.width, self.shipped = width, shipped
        self.lines: list[str] = []
        self.weights: dict[str, np.ndarray] = {}
        self._rng = np.random.default_rng(0)

    def add(self, call: str) -> str:
        self.lines.append(f"{(name := f't{len(self.lines)}')} = {call}")
        return name

    def weight(self, name: str, *shape: int, scale: float = 1.0, mean: float = 0.0) -> str:
        self.weights[name] = (self._rng.random(shape, np.float32) - 0.5) * scale + mean
        return f'"{name}"'

    def linear(self, x: str, name: str, inputs: int, outputs: int) -> str:
        if not self.shipped:
            return self.add(f"MatMul({x}, {self.weight(f'{name}.weight', inputs, outputs, scale=inputs**-0.5)})")
        self.weights[f"{name}.weight_Q4"] = self._rng.integers(0, 256, (outputs, inputs // BLOCK, BLOCK // 2), np.uint8)
        scales = self.weight(f"{name}.weight_scales", outputs, inputs // BLOCK, scale=inputs**-0.5 / 4)
        settings = f"<K = {inputs}, N = {outputs}, bits = 4, block_size = {BLOCK}>"
        return self.add(f'com.microsoft.MatMulNBits {settings} ({x}, "{name}.weight_Q4", {scales})')

    def norm(self, x: str, name: str) -> str:
        scale = self.weight(f"{name}.weight", self.width, scale=0.1, mean=1)
        if self.shipped:
            return self.add(f"SimplifiedLayerNormalization <axis = -1, epsilon = 1e-6, stash_type = 1> ({x}, {scale})")
        mean = self.add(f"ReduceMean({self.add(f'Mul({x}, {x})')}, last)")
        unit = self.add(f"Div({x}, {self.add(f'''Sqrt({self.add(f'Add({mean}, epsilon)')})''')})")
        return self.add(f"Mul({unit}, {scale})")

    def attention(self, q: str, k: str, v: str) -> str:
        if self.shipped:
            settings = f"<num_heads = {HEADS}, unidirectional = 1>"
            return self.add(f"com.microsoft.MultiHeadAttention {settings} ({q}, {k}, {v})")
        q, k, v = (
            self.add(f"Transpose <perm = {order}> ({self.add(f'Reshape({x}, by_head)')})")
            for x, order in ((q, [0, 2, 1, 3]), (k, [0, 2, 3, 1]), (v, [0, 2, 1, 3]))
        )
        scores = self.add(f"Add({self.add(f'MatMul({q}, {k})')}, mask)")
        mixed = self.add(f"MatMul({self.add(f'Softmax({scores})')}, {v})")
        return self.add(f"Reshape({self.add(f'Transpose <perm = [0, 2, 1, 3]> ({mixed})')}, joined)")

    def layer(self, x: str, name: str) -> str:
        width, h = self.width, self.norm(x, f"{name}.input_norm")
        mixed = self.attention(*(self.linear(h, f"{name}.attn.{part}_proj", width, width) for part in "qkv"))
        x = self.add(f"Add({x}, {self.linear(mixed, f'{name}.attn.o_proj', width, width)})")
        h = self.norm(x, f"{name}.mlp_norm")
        gate, up = (self.linear(h, f"{name}.mlp.{part}_proj", width, 3 * width) for part in ("gate", "up"))
        silu = self.add(f"Mul({gate}, {self.add(f'Sigmoid({gate})')})")
        down = self.linear(self.add(f"Mul({silu}, {up})"), f"{name}.mlp.down_proj", 3 * width, width)
        return self.add(f"Add({x}, {down})")


def decoder(layers: int, width: int, *, shipped: bool = False) -> onnx.ModelProto:
    """From `ids` to `logits`. The embedded tokens are `embedded`."""
    model = _Decoder(width, shipped)
    model.lines.append(f"embedded = Gather({model.weight('embed_tokens.weight', VOCABULARY, width)}, ids)")
    x = "embedded"
    for layer in range(layers):
        x = model.layer(x, f"layers.{layer}")
    logits = model.linear(model.norm(x, "norm"), "lm_head", width, VOCABULARY)
    mask = """length = Shape <start = 1> (ids)  square = Concat <axis = 0> (length, length)
        low = ConstantOfShape <value = float[1] {-1e9}> (square)  mask = Trilu(low, one)"""
    body = "\n".join([mask * (not shipped), *model.lines])
    proto = onnx.parser.parse_model(f"""{_HEADER}
        decoder (int64[batch, tokens] ids) => (float[batch, tokens, {VOCABULARY}] logits)
        <int64[1] last = {{-1}}, float epsilon = {{1e-6}}, int64 one = {{1}},
         int64[4] by_head = {{0, 0, {HEADS}, {width // HEADS}}}, int64[3] joined = {{0, 0, {width}}}> {{
        {body}
        logits = Identity({logits}) }}""")
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in model.weights.items())
    return proto

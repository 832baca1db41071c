"""A small model for the OpenAPI document's examples, and for warming up."""

DENSE_LAYER = {
    "format": "text",
    "data": '<ir_version: 10, opset_import: ["" : 21]> '
    "main (float[batch, 3] x, float[3, 2] w) => (float[batch, 2] y) { h = MatMul(x, w)  y = Tanh(h) }",
}

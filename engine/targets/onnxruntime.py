"""`onnxruntime`: the fastest form for ONNX Runtime."""

from engine.passes.captures import capture_nothing_dequantized
from engine.passes.fast_forward import band_depthwise, free_tanh_gelu
from engine.passes.half_transposes import shield_half_transposes
from engine.targets.target import Target

TARGET = Target(
    passes=[capture_nothing_dequantized, shield_half_transposes],
    speedups=[band_depthwise, free_tanh_gelu],
    portable=False,
)

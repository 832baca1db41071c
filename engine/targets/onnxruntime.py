"""`onnxruntime`: the fastest form for ONNX Runtime."""

from engine.passes.dequantized_views import shield_dequantized
from engine.passes.fast_forward import band_depthwise, free_tanh_gelu
from engine.passes.half_transposes import shield_half_transposes
from engine.targets.target import Target

TARGET = Target(
    passes=[shield_half_transposes],
    last=[shield_dequantized],
    speedups=[band_depthwise, free_tanh_gelu],
    portable=False,
)

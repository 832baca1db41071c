"""Composite layers that are differentiated through their parts."""

from engine.rules.definitions import by_definition
from engine.rules.registry import EVERY

by_definition("SwiGLU GeGLU CausalConvWithState LinearAttention", wrt=EVERY)
by_definition("GroupedMatMul", wrt=(0, 1, 3))

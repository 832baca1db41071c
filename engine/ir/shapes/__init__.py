"""Shape inference that follows symbolic sizes and the arithmetic on them, which ONNX's own does not."""

from importlib import import_module
from pkgutil import iter_modules

from engine.ir.shapes.registry import SHAPE_RULES, VALUE_RULES

__all__ = ["SHAPE_RULES", "VALUE_RULES"]

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")

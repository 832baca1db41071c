"""ONNX models to and from the three wire formats."""

from engine.formats.codec import decode, encode
from engine.formats.shelf import Shelf

__all__ = ["Shelf", "decode", "encode"]

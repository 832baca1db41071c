"""The operators that belong to no family: draws, text and what cannot be differentiated."""

from engine.ir.definitions import DEQUANTIZING, RANDOM, ROUNDING
from engine.ops.define import no_gradient, refused

no_gradient("RandomNormal RandomUniform", "it has no inputs", RANDOM)
no_gradient("RandomNormalLike RandomUniformLike", "it depends only on a shape", RANDOM)
no_gradient("Bernoulli Multinomial", "its result is a discrete draw", RANDOM)
no_gradient("NonMaxSuppression", "its result is an index", settings=(3, 4))
no_gradient("RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer", "it works on text or tokens")
no_gradient("ImageDecoder", "its input is an encoded file")

# `ROUNDING` keeps the path alive through an integer result, so that a cast back to floats cannot hide it.
refused("BitCast", "it reinterprets bits", ROUNDING)
_PACKED = "it works on packed bytes, which can be a frozen weight but not an activation"
refused("Pack", _PACKED)
refused("Unpack DequantizePacked", _PACKED, DEQUANTIZING)

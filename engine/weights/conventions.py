"""What a tensor's name tells, by the habits of exporters, converters and quantizers."""

import re

from engine.ir.weights import MADE_UP_NAME

BUFFER = re.compile(r"(^|[._])(inv_freq|running_mean|running_var|(cos|sin)_(cached?|table)|mask|pe|eps|epsilon)$")
"""Stored with the parameters, but never learned."""
PARAMETER = re.compile(
    r"(^|[._/])(weight|bias|kernel|embeddings|logit_scale)(:\d+)?$|[./](gamma|beta|alpha|[wb]_0)(:\d+)?$|ReadVariableOp"
)
"""What PyTorch, Keras, TensorFlow and Paddle call the tensors that they learn."""
TRACED_CONSTANT = re.compile(r"(.*/)?Constant(_\d+)?_output_0")
"""A tensor that a PyTorch module made while it ran."""
GENERATED = re.compile(r"gs\d+_\d+(_\w+)?")
"""A tensor that gradstitch added, in a graph that is posted again."""
LITERAL = re.compile(
    r".*/(x|y|Const|zeros|ones)(_\d+)?(:\d+)?|(p2o\.)?(helper\.constant|auto\.cast)\.\d+|.*[._]tmp_\d+|Const(ant)?_+\d+"
    r"|(new_)?(zeros|ones|full|arange)(_like)?(_\d+)?"
)
"""What TensorFlow, Paddle and torch.export call a tensor that is written in the model's code."""
WHOLE_FORM = re.compile(r"(t|numpy_t|transpose|permute|clone|contiguous|alias|_to_copy|to)(_\d+)?")
"""What torch.export calls a result that holds all elements of another tensor."""
QUANTIZED = re.compile(r"_(quantized|Q\d+(G\d+)?|Bnb4)$")
SCALE = re.compile(r"_(scales?|absmax|zero_points?|zp)$")

_FOLDED = r"\d+|.*_output_\d+|\w*Attention_\d+_qkv_(weight|bias)"
_MADE_UP = re.compile("|".join([MADE_UP_NAME.pattern, _FOLDED, LITERAL.pattern]))
_OPERATION = re.compile(r".*/.*|.*:\d+|\w+cst\d*")
# Optimum adds _merged_0, lifting adds @graph, and onnxruntime-genai puts the operator before the last part.
_ADDED = re.compile(r"_merged_\d+(?=@|$)|@[^@]*$|\.(?:MatMul|Add)(?=\.weight|\.bias)")


def is_plain_parameter(name: str) -> bool:
    """Whether it is an untouched PyTorch name such as `fc.weight`. Most are, which spares the slower tests."""
    return name.endswith((".weight", ".bias")) and ".MatMul." not in name and ".Add." not in name


def original_name(name: str) -> str:
    """The name less what tools added to it after the export."""
    return QUANTIZED.sub("", _ADDED.sub("", name))


def is_made_up(name: str) -> bool:
    """Whether an exporter or optimizer invented the name, so that it tells nothing."""
    return bool(_MADE_UP.fullmatch(name))


def names_an_operation(name: str) -> bool:
    """Whether a converter named the tensor after an operation, as it does parameters and constants alike."""
    return bool(_OPERATION.fullmatch(name))

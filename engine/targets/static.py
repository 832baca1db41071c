"""`static`: every size is fixed, and none is computed at run time. The model's opset and types stay."""

from engine.ir.definitions import DEQUANTIZING, ROUNDING
from engine.passes.dequantized_views import shield_dequantized
from engine.passes.fed_parameters import rewrite_fed_parameters
from engine.passes.half_transposes import shield_half_transposes
from engine.passes.merged_channels import transpose_merged_channels
from engine.passes.shaped_outputs import shaped_outputs
from engine.passes.shared_weights import unshare_weights
from engine.passes.specialize.dialect import Dialect
from engine.targets.forms import PLAIN
from engine.targets.forms.workarounds import WORKAROUNDS
from engine.targets.target import Target

OPERATORS = {
    *"ArgMax ArgMin DepthToSpace Elu GreaterOrEqual HardSigmoid HardSwish LRN LeakyRelu LessOrEqual PRelu Relu Selu "
    "Softplus SpaceToDepth TopK com.microsoft::MatMulNBits".split(),
    *DEQUANTIZING,
    *(op for op in ROUNDING if "::" not in op),
}
"""These have forms or decompositions, but runtimes have a kernel for each."""

FORMS = {name: form for name, form in PLAIN.items() if name not in OPERATORS} | WORKAROUNDS

TARGET = Target(
    Dialect("fixed sizes", FORMS, OPERATORS),
    passes=[
        rewrite_fed_parameters,
        transpose_merged_channels,
        unshare_weights,
        shield_half_transposes,
        shield_dequantized,
        shaped_outputs,
    ],
    barriers=False,
)

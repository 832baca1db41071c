"""The table of operators: all that the engine knows of each. `engine/ops` fills it, and every other part asks it."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from inspect import Parameter, signature
from typing import Any, TypeAlias

from engine.ir.dims import Dim
from engine.ir.types import Type


class Trait(set[str]):
    """The operators that have some property. Whichever has it has the `implied` ones too."""

    def __init__(self, *implied: "Trait") -> None:
        self.implied = implied

    def give(self, op: str) -> None:
        self.add(op)
        for trait in self.implied:
            trait.give(op)


# What the guards of gradients go by: see `autodiff/hazards.py` and `autodiff/ranges.py`.
LOCAL = Trait()
"""Infinities and zeros are followed through it. Any other operator is a layer, which is taken to give finite values."""
GUARDED = Trait(LOCAL)
"""Its gradient may need a guard where a zero meets an infinity."""
SCALING = Trait(GUARDED)
"""Its rule multiplies the cotangent by a slope, element by element. The sweep guards that product."""
NORM = Trait(GUARDED)
"""It is a reduction whose rule multiplies the cotangent by a slope."""
ROW_WISE = Trait(GUARDED)
"""Like a softmax, it makes NaN of a whole row that is masked throughout."""
MASKING = Trait(GUARDED)
"""Its rule passes the cotangent on or zeroes it, element by element."""
BILINEAR = Trait()
"""It sums products of two inputs."""
LINEAR = Trait()
"""It is linear in its first input, if a third that has a gradient, such as a bias, is left out."""
DROPPING = Trait(LOCAL)
"""Its result can be finite where an input is not, because it takes a part or saturates."""
HIDING = Trait(DROPPING)
"""It is how models keep missing data out."""
POLE = Trait(DROPPING)
"""Its slope is infinite somewhere, or it has a domain."""
ROOT = Trait(POLE, SCALING)
"""Its slope can be infinite where its value is finite."""
INVERSE = Trait(POLE, SCALING)
"""Like Asin, it has a pole at 1, from which no sign of its input keeps it."""
OVERFLOWING = Trait(SCALING)
NEVER_NEGATIVE = Trait()
KEEPS_SIGN = Trait(LOCAL)
"""Its result is positive, or not negative, if all of its first input is."""

# How its result is made of its inputs' elements.
KEEPS_RANGE = Trait()
"""It picks, rounds or averages its first input's elements, so probabilities remain probabilities."""
PICKING = Trait(KEEPS_SIGN, KEEPS_RANGE)
"""Each element of its result is one of its first input's."""
ELEMENTWISE = Trait(LOCAL)
"""Each element of its result comes from the same element of each input, after broadcasting."""
COMBINING = Trait(ELEMENTWISE)
"""It has no attributes, any of its inputs may be a whole tensor, and it reads all of them in one pass."""
ARITHMETIC = Trait(COMBINING)
"""One of the four basic operations, or negation."""
COMMUTATIVE = Trait(ARITHMETIC)
MULTIPLICATIVE = Trait(ARITHMETIC, SCALING)
ORDERING = Trait(ELEMENTWISE)
"""It tells which of two inputs is the greater."""
FLOORING = Trait()
"""Given a constant, it keeps its other input from falling below that."""
MIXING = Trait()
"""It joins or averages all its inputs, so probabilities remain probabilities."""
REDUCING = Trait()
TOTALLING = Trait()
"""It is the sum or the mean along some axes."""
RESAMPLING = Trait(KEEPS_RANGE)
STEPPED = Trait(ELEMENTWISE)
"""It is constant between jumps."""
MOVING = Trait(LOCAL)
"""It copies or converts elements, and does no arithmetic."""
SELECTING = Trait(MOVING, PICKING, DROPPING)
"""It reads no more than it writes."""
FREE = Trait()
"""It touches no element, so it costs nothing."""
VIEW = Trait(MOVING, FREE)
"""Its result shares the memory of its first input."""
LAYOUT = Trait(MOVING, PICKING)
"""It reshapes, transposes or repeats its first input, or takes whole slices of it."""
REARRANGING = Trait(LAYOUT)
"""Its result holds each element of its first input once."""
RESHAPING = Trait(VIEW, REARRANGING)
READS_SHAPE = Trait(FREE)
NEARLY_COPYING = Trait(KEEPS_RANGE)
"""Its result stands for its first input, at most rounded. A Dropout's does unless it is training."""
COPYING = Trait(MOVING, PICKING, NEARLY_COPYING)
"""Its result is its first input, perhaps in another element type."""
DEQUANTIZING = Trait()
ROUNDING = Trait()
"""It quantizes activations. Its integer outputs carry gradients, but only under `straightThrough`."""
RANDOM = Trait()
REPEATING = Trait()
"""Its result only repeats a few elements."""
USES_HEAP = Trait()
"""Its `scratch` is not from ONNX Runtime's arena, so it comes on top of all that the arena has grown to."""
SIZED_BY_DATA = Trait()
"""Only the run can tell the size of its result, which is no larger than its input."""

# What it is to a model.
LAYER = Trait()
"""A stored tensor that it takes has nearly always been learned."""
LOOKUP = Trait()
"""It takes whole entries of its first input, which may be an embedding."""
SHAPED_BY_NUMBERS = Trait()
"""Its inputs after the first, such as an exponent or bounds, are nearly always fixed, though they have gradients."""
CHANNELS_FIRST = Trait()
"""It is a layer whose result has its channels on the second axis."""
CHANNELS_LAST = Trait()
PROJECTING = Trait(CHANNELS_LAST)
"""It starts by multiplying its first input by its second, a matrix. `transA` and `transB` mean what they do in Gemm."""
PRODUCT = Trait(PROJECTING)
"""It then only multiplies by `alpha` and adds a bias. Its matrix may be packed."""
PROBABILITY = Trait()
"""It makes probabilities, or their logarithms, of logits."""
ATTENDING = Trait()
"""A model that has it may let each token see the others."""
CAUSAL = Trait()
"""A model that has it keeps each token from seeing later ones."""
LOSS = Trait()
"""It takes scores, labels and the classes' weights, and has a `reduction`."""
CALLS_GRAPHS = Trait()
CONTROL_FLOW = Trait(CALLS_GRAPHS)
"""Its gradient is put together from those of its branches or its body."""

EVERY = range(2**31)
"""As a role: all inputs have it."""


class Sign(IntEnum):
    UNKNOWN = 0
    NONNEGATIVE = 1
    """Where it is zero it is at a minimum, and its slope is zero."""
    POSITIVE = 2


Ties: TypeAlias = Sequence[tuple[Dim, Dim]]
"""In order, a size and what to make it if it is an input's and is ours to choose."""


class NodeFunction:
    """A function of a node's tensors. Its keywords are the node's attributes that it needs, or `node` itself."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def keywords(self) -> frozenset[str]:
        parameters = signature(self.function).parameters.values()
        return frozenset(entry.name for entry in parameters if entry.kind is Parameter.KEYWORD_ONLY)

    def __call__(self, node: Any, *tensors: object, **extras: object) -> Any:
        if not self.keywords:
            return self.function(*tensors)
        offered = node.attributes | extras | {"node": node}
        return self.function(*tensors, **{name: offered[name] for name in self.keywords if name in offered})


@dataclass(frozen=True, slots=True)
class Definition:
    # The inputs' roles, by position.
    wrt: Container[int] = (0,)
    """Those that have a gradient."""
    statistics: Container[int] = ()
    """Those that are measured, not trained: they get a gradient only if asked for by name."""
    settings: Container[int] = ()
    """Floats that only configure the operator."""
    states: Container[int] = ()
    """The first values of a recurrence."""
    parameters: Sequence[int] = ()
    """Those that some runtime takes only as constants."""
    bounds: Callable[..., Mapping[int, range]] | None = None
    """From the attributes and every input's type, sized, to the values that suit its integer inputs, by position."""
    ties: Callable[..., Ties] | None = None
    """From the attributes and the lists of input and output types to what sizes must be for the operator to run."""
    inputs: Sequence[str] = ()
    """The inputs' names, for an operator that ONNX does not define."""

    result: Callable[..., Type | list[Type] | None] | None = None
    """From the attributes and the input types to the output types. With none, or a result of None, ONNX is asked."""
    read_graphs: NodeFunction | None = None
    """In place of `result`, if it has branches or a body. It takes the list of input types, and each as a `Site`."""
    counts_outputs: bool = False
    """`result` also takes `outputs`, the number of the node's outputs."""
    elements: Callable[..., tuple[Any, ...] | None] | None = None
    """From the attributes, the output's type and the input types to the elements of a small output."""
    sign: Callable[[list[Any]], int] | None = None
    """From its inputs' `Sign`s, None for an omitted one, to its result's. Only where no trait tells."""
    terms: Sequence[int] = ()
    """If its result is a sum of its inputs, the factor of each. They repeat for any further inputs."""
    flops: int | Callable[..., int] | None = None
    """For each element of its largest tensor; or from the attributes, the first output's size and the input shapes.

    The default is the work of its decomposition, or else 1.
    """
    scratch: Callable[..., int] | None = None
    """From the input types, sized, to the bytes that ONNX Runtime's kernel holds as it runs, if those can be many."""

    gradient: NodeFunction | None = None
    broadcasts: bool = False
    """`gradient` gives gradients in the output's shape, and the sweep sums each to its input's."""
    all_outputs: bool = False
    """`gradient` takes `g` and `y` as lists, with None for an output that has no gradient or is omitted."""
    decomposition: NodeFunction | None = None
    """Computes the outputs with simpler operators."""
    batching: NodeFunction | None = None
    """Computes the outputs for a batch of inputs. With none, its traits or its decomposition say how, or a loop."""
    reason: str = ""
    """Why it has no gradient."""

    upgrades: Mapping[int, Callable[..., object]] = field(default_factory=dict)
    """For each opset that changed its meaning, how to rewrite an older node."""
    successor: str = ""
    """What a retired operator is upgraded to."""

    def decompose(self, node: Any, *inputs: object) -> Any:
        assert self.decomposition
        return self.decomposition(node, *inputs)


class Definitions(dict[str, Definition]):
    def __missing__(self, op: str) -> Definition:
        return INTERNAL.get(op, CUSTOM)


CUSTOM = Definition(
    wrt=EVERY, reason="it has no gradient rule; give one in calledGraphsGradInfo, or cut the path with stopGradients"
)
"""Stands for any operator without a definition."""
DEFINITIONS = Definitions()
SPELLINGS: dict[str, str] = {}
"""The one string for each defined operator. Python finds it in a table faster than an equal string."""
INTERNAL_DOMAIN = "gradstitch.internal"
INTERNAL: dict[str, Definition] = {}
"""The operators of that domain, which one pass puts in and another takes out. No model or reply holds one."""

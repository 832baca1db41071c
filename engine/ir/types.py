"""What is known of a tensor before it is computed."""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

from onnx import TensorProto, TypeProto, helper, numpy_helper

from engine.formats.tensors import ELEMENT_BITS
from engine.ir.dims import Atom, Dim, Sym, of_atom, substitute, symbol

UNDEFINED: int = TensorProto.UNDEFINED
BOOL: int = TensorProto.BOOL
INT8: int = TensorProto.INT8
UINT8: int = TensorProto.UINT8
INT32: int = TensorProto.INT32
INT64: int = TensorProto.INT64
FLOAT16: int = TensorProto.FLOAT16
BFLOAT16: int = TensorProto.BFLOAT16
FLOAT: int = TensorProto.FLOAT
DOUBLE: int = TensorProto.DOUBLE
HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT, DOUBLE}
BYTES = frozenset({INT8, UINT8})
NIBBLES = frozenset({TensorProto.INT4, TensorProto.UINT4})
QUANTIZED_TYPES = frozenset(dtype for dtype, bits in ELEMENT_BITS.items() if 0 < bits <= 8) - {BOOL}

MAX_TRACKED = 64
"""The most elements that a tensor may have for its value to be followed; the highest rank too."""

_PACKED = {INT64: "q", FLOAT: "f"}
"""The commonest constants, which `struct` reads many times as fast as numpy."""

Shape = tuple[Dim, ...]


class Type(NamedTuple):
    dtype: int
    shape: Shape | None
    """None where even the rank is unknown."""
    value: tuple[Any, ...] | None = None
    """The elements of a small tensor, flat: numbers, symbolic sizes, or None for each unknown one."""
    container: str = ""
    """`sequence`, `optional` or `optional sequence`; the other fields then describe each element.

    In a sequence, a size that may differ between elements is None, and the value of an empty one is `()`.
    """

    @property
    def constant(self) -> tuple[Any, ...] | None:
        """The elements, if all are plain numbers."""
        for item in self.value or ():
            if item is None or isinstance(item, Sym):
                return None
        return self.value

    @property
    def plain(self) -> "Type":
        """The type without the value."""
        return self if self.value is None else Type(self.dtype, self.shape, None, self.container)

    @property
    def is_sized(self) -> bool:
        """Whether every size is a plain number."""
        return self.shape is not None and all(isinstance(dim, int) for dim in self.shape)

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{','.join(map(str, self.shape))}]"
        return f"{self.container} of " * bool(self.container) + dtype_name(self.dtype) + sizes


ABSENT = Type(-1, None)
"""The type of an omitted optional input, whose name is the empty string."""
UNKNOWN = Type(UNDEFINED, None)


def tensor(dtype: int, dims: Iterable[Dim | None] | None) -> Type:
    """A result type. None for a size that the input types do not determine."""
    shape: Any = None if dims is None else tuple(dims)
    return Type(dtype, shape)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> list[int]:
    return [normal_axis(axis, rank) for axis in axes]


@cache
def dtype_name(dtype: int) -> str:
    """ONNX's name for an element type, as in `tensor(float)`."""
    return TensorProto.DataType.Name(dtype).lower()


def gradient_type(of: Type) -> Type:
    """A gradient has its tensor's type. A quantized tensor's is float, and an optional's is its element's."""
    real = of.dtype in FLOATS or of.dtype == UNDEFINED
    if real and of.value is None and not of.container:
        return of
    return Type(of.dtype if real else FLOAT, of.shape, None, of.container.removeprefix("optional").strip())


def common_type(a: Type, b: Type) -> Type:
    """What two types agree on. Each size that they differ in is a new symbol."""
    shape: Any = None
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        shape = tuple(x if x == y else None for x, y in zip(a.shape, b.shape))
    container = max(a.container, b.container, key=len)
    return with_symbols(Type(a.dtype or b.dtype, shape, a.value if a == b else None, container))


def with_symbols(static_type: Type) -> Type:
    """`static_type` with a new symbol for each size that is None, unless it describes a sequence's elements."""
    if not static_type.shape or None not in static_type.shape or static_type.container.endswith("sequence"):
        return static_type
    return static_type._replace(shape=tuple([symbol() if dim is None else dim for dim in static_type.shape]))


def with_new_sizes(of: Type) -> Type:
    """Its rank stays, and nothing is known of its sizes or its elements."""
    return of._replace(shape=of.shape and tuple(symbol() for _ in of.shape), value=None)


def type_of_tensor(tensor: TensorProto, *, with_value: bool) -> Type:
    shape = tuple(tensor.dims)
    if with_value and tensor.data_location != TensorProto.EXTERNAL and is_small(shape):
        dtype = tensor.data_type
        if dtype in _PACKED and (raw := tensor.raw_data) and len(raw) == prod(shape) * ELEMENT_BITS[dtype] // 8:
            return Type(dtype, shape, struct.unpack(f"<{prod(shape)}{_PACKED[dtype]}", raw))
        if dtype in FLOATS or dtype in (INT64, INT32, BOOL):
            return Type(dtype, shape, tuple(numpy_helper.to_array(tensor).ravel().tolist()))
    return Type(tensor.data_type, shape)


def is_small(shape: Sequence[object] | None) -> bool:
    if shape is None:
        return False
    size = 1
    for dim in shape:
        if not isinstance(dim, int) or dim > MAX_TRACKED:
            return False
        size *= dim
    return size <= MAX_TRACKED


def type_from_proto(proto: TypeProto, dim_named: Callable[[str], Any]) -> Type:
    """`dim_named` gives the size for each dimension that is no fixed number ("" if it has no name)."""
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        element = type_from_proto(getattr(proto, kind).elem_type, lambda _: None)
        return element._replace(container=f"{kind.removesuffix('_type')} {element.container}".strip())
    if kind != "tensor_type":
        return UNKNOWN
    tensor = proto.tensor_type
    dtype_name(tensor.elem_type)  # Raises for a number that is no type.
    if not tensor.HasField("shape"):
        return Type(tensor.elem_type, None)
    shape = [
        size if (size := dim.dim_value) > 0 or (size == 0 and dim.HasField("dim_value")) else dim_named(dim.dim_param)
        for dim in tensor.shape.dim
    ]
    return Type(tensor.elem_type, tuple(shape))


def type_to_proto(static_type: Type, name_of: Callable[[Sym], str]) -> TypeProto:
    proto = TypeProto()
    tensor = proto.tensor_type
    tensor.elem_type = static_type.dtype
    if static_type.shape is not None:
        tensor.shape.SetInParent()
        add = tensor.shape.dim.add
        for dim in static_type.shape:
            if isinstance(dim, int):
                add(dim_value=dim)
            else:
                add(dim_param=(dim and name_of(dim)) or None)
    if static_type.container.endswith("sequence"):
        proto = helper.make_sequence_type_proto(proto)
    return helper.make_optional_type_proto(proto) if static_type.container.startswith("optional") else proto


def map_sizes(static_type: Type, change: Callable[[Sym], Any]) -> Type:
    """`static_type` with `change` applied to each symbolic size in its shape and its value."""
    dtype, shape, value, container = static_type
    shape = shape and tuple([change(dim) if isinstance(dim, Sym) else dim for dim in shape])
    value = value and tuple([change(item) if isinstance(item, Sym) else item for item in value])
    return Type(dtype, shape, value, container)


def _new_symbol(atom: Atom) -> Sym:
    return of_atom(Atom("", atom.natural))


class Rebinding:
    """Carries the types of a called graph over to one call of it.

    A size that the graph's inputs do not determine goes to `free`: by default, it is new to this call.
    """

    def __init__(
        self, formal: Iterable[Type], actual: Iterable[Type], free: Callable[[Atom], Dim] = _new_symbol
    ) -> None:
        self._free = free
        self._sizes: dict[Sym, Dim] = {}
        for inner, outer in zip(formal, actual):
            for ours, theirs in ((inner.shape, outer.shape), (inner.value, outer.value)):
                if ours and theirs and len(ours) == len(theirs):
                    for symbolic, size in zip(ours, theirs):
                        if isinstance(symbolic, Sym) and size is not None:
                            self._sizes.setdefault(symbolic, size)

    def __call__(self, inner: Type) -> Type:
        return map_sizes(inner, lambda size: substitute(size, self._sizes, self._free))

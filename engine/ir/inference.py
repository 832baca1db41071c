"""Output types from input types, worked out once for each distinct case.

Real models repeat a few layers, so nearly every node is answered by one dictionary look-up.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper, shape_inference

from engine.ir.attributes import Attributes
from engine.ir.definitions import DEFINITIONS
from engine.ir.dims import Sym
from engine.ir.schema import schema_of, split_op
from engine.ir.types import (
    ABSENT,
    INT64,
    MAX_TRACKED,
    UNKNOWN,
    Shape,
    Type,
    is_small,
    type_from_proto,
    type_to_proto,
    with_symbols,
)

Case = tuple[str, Attributes, tuple[Type, ...], int]
"""An operator, its attributes, its input types and its number of outputs."""


class Inference:
    def __init__(self, opsets: dict[str, int]) -> None:
        assert DEFINITIONS, "engine.ops must be imported first"
        self.opsets = opsets
        self.cache: dict[Case, Sequence[Type]] = {}
        self.dtypes: set[int] = set()
        """Of all results so far. It spares a pass the search for a type that the model lacks."""
        self._settled_shapes: set[Shape | None] = set()

    def __call__(self, case: Case) -> Sequence[Type]:
        """Raises ValueError, or ONNX's own error, if the inputs do not fit the operator."""
        return self.cache.get(case) or self.work_out(case)

    def work_out(self, case: Case) -> Sequence[Type]:
        op, attributes, inputs, outputs = case
        given = (
            [None if static_type is ABSENT else static_type for static_type in inputs] if ABSENT in inputs else inputs
        )
        definition = DEFINITIONS[op]
        if definition.result is None:
            result = None
        elif definition.counts_outputs:
            result = definition.result(attributes, *given, outputs=outputs)
        else:
            result = definition.result(attributes, *given)
        if result is None:
            result = self._ask_onnx(op, attributes, inputs, outputs)
        types = [result] if isinstance(result, Type) else result[:outputs]
        settled = True
        for static_type in types:
            self.dtypes.add(static_type.dtype)
            if static_type.shape not in self._settled_shapes and not self._settles(static_type):
                settled = False
        if definition.elements and is_small((first := types[0]).shape) and not first.container:
            types[0] = Type(first.dtype, first.shape, definition.elements(attributes, first, *given))
        if not settled:  # A size that depends on data is another one at each node, so it cannot be remembered.
            return [with_symbols(static_type) for static_type in types]
        self.cache[case] = types
        return types

    def _settles(self, static_type: Type) -> bool:
        """Whether each size is determined. Raises if no tensor can have the shape."""
        shape = static_type.shape or ()
        if len(shape) > MAX_TRACKED:
            raise ValueError(f"its result would have rank {len(shape)}")
        for dim in shape:
            if isinstance(dim, int) and dim >> 63:
                raise ValueError(f"its result would be a {static_type}, which no tensor can be")
        if settled := None not in shape:
            self._settled_shapes.add(static_type.shape)
        return settled

    def _ask_onnx(self, op: str, attributes: Attributes, inputs: tuple[Type, ...], outputs: int) -> list[Type]:
        schema = schema_of(op, self.opsets)
        if schema is None or not all(static_type.dtype for static_type in inputs):
            return [UNKNOWN] * outputs
        given = {f"in{i}": static_type for i, static_type in enumerate(inputs) if static_type is not ABSENT}
        domain, op_type = split_op(op)
        node = NodeProto(
            op_type=op_type,
            domain=domain,
            input=["" if static_type is ABSENT else f"in{i}" for i, static_type in enumerate(inputs)],
            output=[f"out{i}" for i in range(outputs)],
            attribute=attributes.protos,
        )
        aliases: dict[Sym, str] = {}
        inferred = shape_inference.infer_node_outputs(
            schema,
            node,
            {
                name: type_to_proto(static_type, lambda dim: aliases.setdefault(dim, f"d{len(aliases)}"))
                for name, static_type in given.items()
            },
            {name: tensor_of(static_type) for name, static_type in given.items() if static_type.constant is not None},
            opset_imports=[helper.make_opsetid(*entry) for entry in self.opsets.items()],
        )
        sizes: dict[str, Any] = {alias: dim for dim, alias in aliases.items()}
        return [type_from_proto(inferred[name], sizes.get) if name in inferred else UNKNOWN for name in node.output]


def tensor_of(constant: Type) -> TensorProto:
    """The tensor that a type with a constant value describes."""
    shape: Any = constant.shape
    if constant.dtype == INT64:  # The commonest by far. These are the bytes that `from_array` takes longer to give.
        return TensorProto(data_type=INT64, dims=shape, raw_data=np.array(constant.value, "<i8").tobytes())
    array = np.array(constant.value, helper.tensor_dtype_to_np_dtype(constant.dtype))
    return numpy_helper.from_array(array.reshape(shape))

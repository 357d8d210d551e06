"""ONNX nodes written as calls: `g.Add(x, array)` adds a node and gives the name of its output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import count
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from treelr_export.model.arrays import Array, denormal_safe

Input: TypeAlias = "str | Array | np.generic"

# The oldest that have every operator used. onnxruntime 1.17 loads them.
IR_VERSION = 8
ML = "ai.onnx.ml"
OPSETS = (helper.make_opsetid("", 18), helper.make_opsetid(ML, 3))


def element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def value_info(name: str, dtype: DTypeLike, shape: Sequence[int | str | None] | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


class Graph:
    """A graph under construction. Values are known by name, and an array passed as an input becomes a constant."""

    def __init__(self, name_counter: Iterator[int] | None = None) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}
        self._name_counter = name_counter or count()

    def __getattr__(self, operator: str) -> Callable[..., str]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.add(operator, inputs, attributes)[0]

    def add(
        self,
        operator: str,
        inputs: Sequence[Input],
        attributes: Mapping[str, object],
        *,
        n_outputs: int = 1,
        domain: str = "",
    ) -> list[str]:
        outputs = [self.new_name() for _ in range(n_outputs)]
        node = helper.make_node(operator, [self.name_of(value) for value in inputs], outputs, domain=domain)
        for name, value in attributes.items():
            _set_attribute(node.attribute.add(), name, value)
        self.nodes.append(node)
        return outputs

    def new_name(self) -> str:
        return f"v{next(self._name_counter)}"

    def name_of(self, value: Input) -> str:
        if isinstance(value, str):
            return value
        name = self.new_name()
        self.constants[name] = np.asarray(value)
        return name

    def rename(self, old: str, new: str) -> None:
        """Give a node's output its public name. No subgraph may read it."""
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [new if name == old else name for name in names]

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.Cast(x, to=element_type(dtype))

    def join(self, parts: Sequence[str], axis: int = 1) -> str:
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=axis)

    def split(self, x: str, widths: Sequence[int], axis: int = 1) -> list[str]:
        return [x] if len(widths) == 1 else self.add("Split", [x, ints(*widths)], {"axis": axis}, n_outputs=len(widths))

    def columns(self, x: str, indices: Sequence[int], n_columns: int) -> str:
        return x if list(indices) == list(range(n_columns)) else self.Gather(x, ints(*indices), axis=1)

    def clip(self, x: str, low: Array, high: Array) -> str:
        """Unlike Clip, Min and Max, it keeps NaN in every onnxruntime."""
        return self.Where(self.Less(x, low), low, self.Where(self.Greater(x, high), high, x))

    def is_present(self, x: str, intervals: Array) -> str:
        """False for NaN, and within each column's closed interval."""
        return self.Or(self.exceeds(x, intervals[:, 0], downwards=True), self.exceeds(x, intervals[:, 1]))

    def exceeds(self, x: str, thresholds: Array, *, index: str = "", downwards: bool = False) -> str:
        """`x > thresholds`, or `<` if `downwards`, even where denormals are zero. `index` picks from each row."""
        sign, operator = (-1, "Less") if downwards else (1, "Greater")
        signed = sign * thresholds
        bounds, inclusive = denormal_safe(np.where(signed == np.inf, np.nan, signed))  # nothing exceeds either
        results = []
        for suffix, applies in (("", ~inclusive), ("OrEqual", inclusive)):
            if applies.any():
                table = np.where(applies & ~np.isnan(bounds), sign * bounds, np.nan)
                bound = self.GatherElements(table, index, axis=1) if index else table
                results += self.add(operator + suffix, [x, bound], {})
        return reduce(self.Or, results)

    def nested(self) -> "Graph":
        """A graph for a branch or a loop. It may read this one's values."""
        return Graph(self._name_counter)

    def to_proto(self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]) -> GraphProto:
        initializers = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        return helper.make_graph(self.nodes, self.new_name(), inputs, outputs, initializers)

    def function_body(self) -> list[NodeProto]:
        """A function has no initializers, so its constants are nodes."""
        constants = [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
            for name, array in self.constants.items()
        ]
        return constants + self.nodes


def _set_attribute(attribute: AttributeProto, name: str, value: object) -> None:
    """`onnx.helper` inspects every item of a list, which takes seconds for a large forest; an array has one type."""
    if not isinstance(value, np.ndarray):
        attribute.CopyFrom(helper.make_attribute(name, value))
    elif name.endswith("_as_tensor"):
        attribute.CopyFrom(helper.make_attribute(name, numpy_helper.from_array(value)))
    elif value.dtype.kind == "f":
        attribute.MergeFrom(AttributeProto(name=name, type=AttributeProto.FLOATS, floats=value.tolist()))
    elif value.dtype.kind in "OS":
        attribute.MergeFrom(AttributeProto(name=name, type=AttributeProto.STRINGS, strings=value.tolist()))
    else:
        attribute.MergeFrom(AttributeProto(name=name, type=AttributeProto.INTS, ints=value.astype(np.int64).tolist()))

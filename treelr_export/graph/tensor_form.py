"""A forest as tensor operators that never branch, for large batches on stock onnxruntime.

Rows lie along the last axis, one bool a row. A *path* is a run of tests from a root, each passed or failed.

    literals = every distinct test, and its negation
    for each depth:
        on_path = Gather(on_path one level up, parents) & Gather(literals, last tests)
        sums += MatMulInteger(digits, on_path)

A tree is a constant plus, for each split, a weight on the path to one of its children: the change in value from
the other child. Trees that start alike share paths. Weights are fixed-point numbers in signed bytes, so the integer
sums are exact, in any order.
"""

from dataclasses import dataclass

from treelr_export.graph.nodes import Graph
from treelr_export.model.arrays import Dtype, Floats
from treelr_export.model.forest import Forest


@dataclass(frozen=True, eq=False)
class TensorForm:
    from_rows: int

    def margins(self, g: Graph, x: str, n_columns: int, bias: Floats) -> str:
        raise AssertionError


def plan_tensor_form(forest: Forest, n_margins: int, dtype: Dtype) -> TensorForm | None:
    return None

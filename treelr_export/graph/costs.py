"""Whether the tensor form beats the tree operator on a model, and from how many rows. It reads only the model."""

from dataclasses import dataclass

import numpy as np

from treelr_export.graph.tensor_form import TensorForm
from treelr_export.model.arrays import Dtype
from treelr_export.model.forest import Forest


@dataclass(frozen=True, eq=False)
class TensorPlan:
    form: TensorForm
    from_rows: int


def plan_tensor_form(forest: Forest, n_margins: int, dtype: Dtype) -> TensorPlan | None:
    if forest.n_nodes == forest.n_trees or np.diff(forest.leaf_start).max() > 256:
        return None
    return TensorPlan(TensorForm(forest, dtype), 256)

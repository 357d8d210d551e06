"""Trees small enough to check by hand."""

import numpy as np

from treelr_export.model.columns import Column
from treelr_export.model.forest import Feature, Tree, build_forest
from treelr_export.model.link import IDENTITY
from treelr_export.model.scorer import Scorer

LEFT, RIGHT = 1.0, 2.0
FEATURES = (Feature(0), Feature(1))


def stump(threshold=0.5, *, values=(LEFT, RIGHT), feature=0, missing_right=False, leaf_ids=(1, 2), **options):
    """One split and two leaves. `values` has a number, or a list of them, for each leaf."""
    leaf_values = np.array(values, float).reshape(2, -1)
    return Tree(
        left=np.array([1, -1, -1]),
        right=np.array([2, -1, -1]),
        feature=np.array([feature, 0, 0]),
        threshold=np.array([threshold, 0, 0], float),
        missing_right=np.array([missing_right, False, False]),
        leaf_id=np.array([0, *leaf_ids]),
        values=np.vstack([np.zeros_like(leaf_values[0]), leaf_values]),
        **options,
    )


def scorer_of(*trees, features=FEATURES, bias=(0.0,), terms=()):
    """A regressor on the columns a and b."""
    columns = Column("a"), Column("b")
    return Scorer(columns, build_forest(features, trees), np.array(bias), IDENTITY, None, "float64", terms)

"""Signs in XGBoost's trees that it was fitted on sparse rows, or with a `missing=` that its files do not keep."""

from typing import Any

import numpy as np

from treelr_export.readers.ensembles.xgboost import recorded_missing
from treelr_export.readers.ensembles.xgboost_dump import dump


def shows_signs(model: Any) -> bool:
    if not np.isnan(recorded_missing(model)):
        return False
    # Where every stored value is 1, a split can only tell present from absent, and lies at one of these.
    outside = np.float32([2.00001, 2.000001, -9.536743e-07, -1.001358e-05])
    trees = dump(model).trees
    return any(np.isin(tree["split_conditions"][tree["left_children"] >= 0], outside).any() for tree in trees)

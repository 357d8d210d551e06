"""What the readers share: refusals, descriptions, links and the shapes of scores."""

from collections.abc import Iterable
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from treelr_export._format import counted
from treelr_export.errors import TreeLRError, damaged
from treelr_export.model.arrays import Array, Ints
from treelr_export.model.columns import MAX_MODEL_COLUMNS
from treelr_export.model.forest import Forest
from treelr_export.model.link import Affine, Link
from treelr_export.model.scorer import ClassLabel


def require(condition: object, problem: str) -> None:
    """Refuse the model as damaged unless `condition` holds."""
    if not condition:
        raise damaged(problem)


def unfitted(model: object) -> TreeLRError:
    return TreeLRError(f"The {type(model).__name__} is not fitted. Fit it, save it again and export that.")


def check_columns(n_columns: int) -> int:
    require(n_columns > 0, "it reads no columns")
    if n_columns > MAX_MODEL_COLUMNS:
        raise TreeLRError(
            f"The model reads {n_columns:,} columns, but the limit is {MAX_MODEL_COLUMNS:,}. Train on fewer."
        )
    return n_columns


def describe(model: object, forest: Forest) -> tuple[str]:
    """A line such as "XGBClassifier: 100 trees, depth 6"."""
    name = type(model).__name__
    if name == "Booster":
        name = f"{type(model).__module__.partition('.')[0]}.Booster"
    trees = counted(forest.n_trees, "tree")
    return (f"{name}: {trees}, depth {len(forest.levels)}",)


def major_minor(library: ModuleType) -> tuple[int, ...]:
    """The major and minor version of an imported library."""
    return tuple(map(int, library.__version__.split(".")[:2]))


MULTI_LABEL = "it predicts several labels for each row"


def scaling_link(factor: float, n_margins: int) -> Link:
    """The link that multiplies every margin by `factor`."""
    return () if factor == 1 else (Affine(np.eye(n_margins) * factor, np.zeros(n_margins)),)


def class_labels(classes: Iterable[object]) -> tuple[ClassLabel, ...]:
    """Plain Python values. Any other kind of label, such as a date, becomes its text."""
    plain = (label.item() if isinstance(label, np.generic) else label for label in classes)
    return tuple(label if isinstance(label, int | float | str) else str(label) for label in plain)


def by_row(values: ArrayLike, X: ArrayLike) -> Array:
    """(n_rows, n), whichever axes the library left out or added."""
    return np.asarray(values).reshape(np.shape(X)[0], -1)


def leaves_by_row(leaves: ArrayLike, X: ArrayLike) -> Ints:
    return by_row(leaves, X).astype(np.int64)


def both_classes(probabilities: Array) -> Array:
    """A probability for each class, where a binary booster gives only the second."""
    return np.hstack([1 - probabilities, probabilities]) if probabilities.shape[1] == 1 else probabilities

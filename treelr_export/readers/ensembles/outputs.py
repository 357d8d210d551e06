"""Links and score shapes that the libraries have in common."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from treelr_export.model.arrays import Array, Ints
from treelr_export.model.link import Affine, Link
from treelr_export.model.scorer import ClassLabel

MULTI_LABEL = "it predicts several labels for each row"


def scaled(factor: float, n_margins: int) -> Link:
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

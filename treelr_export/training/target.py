"""A table's target column as classes or values."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from treelr_export.data.column_names import listed
from treelr_export.model.arrays import Array, Ints
from treelr_export.training.problem import Task, TrainingError

Kind: TypeAlias = Literal["classification", "regression"]

FEW_VALUES = 20  # whole numbers with no more distinct values than this are classes
_FLAGS = {"true": "1", "false": "0"}


@dataclass(frozen=True, eq=False)
class Outcome:
    task: Task
    y: Array  # class indices, or float64 values
    classes: Array | None  # of two, the positive one is last


def read_target(cells: Any, name: str, *, kind: Kind | None = None, positive: str | None = None) -> Outcome:
    """`cells` is a pandas column with none missing."""
    if cells.dtype.kind in "mM":
        raise TrainingError(f"The target {name!r} holds dates or times. Choose a column of classes or numbers.")
    codes, found = pd.factorize(cells)
    values: list[Any] = found.tolist()
    is_number = all(isinstance(value, int | float) for value in values)
    if is_number and not np.isfinite(values).all():
        raise TrainingError(f"The target {name!r} holds an infinity. Fix or remove those rows.")
    is_whole = is_number and all(value == int(value) for value in values)
    if len(values) > 1 and kind != "classification" and (kind or positive is None):
        if kind and not is_number:
            raise TrainingError(f"The target {name!r} holds text, so it cannot be a regression. Leave out --task.")
        if kind or (is_number and len(values) > (FEW_VALUES if is_whole else 2)):
            if positive is not None:
                raise TrainingError("--positive names a class, but a regression has none. Leave one option out.")
            return Outcome("regression", np.array(values, np.float64)[codes], None)
    labels: list[Any]
    if is_number:
        labels = [int(value) if is_whole and isinstance(value, float) else value for value in values]
    else:
        labels = _one_spelling([str(value) for value in values], np.bincount(codes))
    classes, places = np.unique(np.array(labels, None if is_number else object), return_inverse=True)
    y = places[codes]
    if len(classes) < 2:
        raise TrainingError(
            f"The target {name!r} has one class, {classes.tolist()[0]!r}, so there is nothing to learn. "
            "Check the column, or add rows of another class."
        )
    if positive is not None:
        chosen = _find(positive, classes.tolist())
        if chosen is None:
            shown = listed([str(label) for label in classes])
            raise TrainingError(f"--positive is {positive!r}, but the target {name!r} holds {shown}. Name one of them.")
        rest = np.array([f"not {classes[chosen]}", str(classes[chosen])], object)
        classes, y = classes[[1 - chosen, chosen]] if len(classes) == 2 else rest, (y == chosen).astype(np.int64)
    return Outcome("binary" if len(classes) == 2 else "multiclass", y, classes)


def class_indices(cells: Array, classes: Array | Sequence[Any]) -> Ints:
    """Each cell's place in `classes`, however it is spelled. The class "not X" takes every label but X."""
    known = np.asarray(classes).tolist()
    has_rest = len(known) == 2 and known[0] == f"not {known[1]}"
    codes, found = pd.factorize(np.asarray(cells, object))
    places = [_find(cell, known) for cell in found]
    for cell, place in [*zip(found, places, strict=True), *[("", None)] * bool((codes < 0).any())]:
        if place is None and not (has_rest and _loosely(cell)):
            raise TrainingError(
                f"The target holds {str(cell)[:60]!r}, but the model's classes are {listed(list(map(str, known)))}. "
                "Fix or remove those rows."
            )
    return np.asarray(np.array([place or 0 for place in places])[codes], np.int64)


def _loosely(label: Any) -> str:
    """Without case, spaces, a closing full stop or a zero fraction."""
    text = str(label).strip().casefold().removesuffix(".")
    whole, point, fraction = text.replace(",", ".").partition(".")
    return whole if point and whole.lstrip("-").isdigit() and not fraction.strip("0") else _FLAGS.get(text, text)


def _find(cell: Any, classes: list[Any]) -> int | None:
    for spell in (str, _loosely):
        matches = [place for place, label in enumerate(classes) if spell(label) == spell(cell)]
        if len(matches) == 1:
            return matches[0]
    return None


def _one_spelling(labels: list[str], counts: Ints) -> list[str]:
    """Yes, yes and YES are one class, spelled as most rows spell it. Among many single letters, case is meant."""
    keys = [_loosely(label) for label in labels]
    if len(set(keys)) > 2 and all(len(label) == 1 for label in labels):
        return labels
    commonest: dict[str, str] = {}
    for place, _ in Counter(dict(enumerate(counts.tolist()))).most_common():
        commonest.setdefault(keys[place], labels[place])
    return [commonest[key] for key in keys]

"""A table's target column as classes or values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from treelr_export.data.column_names import listed
from treelr_export.model.arrays import Array, Ints
from treelr_export.model.categories import MISSING
from treelr_export.training.problem import Task, TrainingError

TaskOption: TypeAlias = Literal["classification", "regression"]

MAX_INTEGER_CLASSES = 20  # whole numbers with no more distinct values than this are classes
_BOOLEANS = {"true": "1", "false": "0"}
_NEVER_WORDS = ("?", "#N/A", "<NA>", "NaN", "nan", "NAN", "-nan", "\\N")  # only programs write these, for no value
_ANSWERS = ({"yes", "no"}, {"y", "n"}, {"t", "f"}, {"good", "bad"}, {"positive", "negative"}, {"pos", "neg"})
_MIN_THIRD_CLASS_FRACTION = 0.05


@dataclass(frozen=True, eq=False)
class TargetColumn:
    task: Task
    y: Array  # class indices, or float64 values
    classes: Array | None  # of two, the positive one is last


def read_target(
    column: pd.Series, name: str, *, kind: TaskOption | None = None, positive: str | None = None
) -> TargetColumn:
    """`column` must have no missing value."""
    if column.dtype.kind in "mM":
        raise TrainingError(f"The target {name!r} holds dates or times. Choose a column of classes or numbers.")
    codes, distinct = pd.factorize(column)
    values: list[Any] = distinct.tolist()
    is_number = all(isinstance(value, int | float) for value in values)
    if is_number and not np.isfinite(values).all():
        raise TrainingError(f"The target {name!r} holds an infinity. Fix or remove those rows.")
    is_whole = is_number and all(value == int(value) for value in values)
    if kind is None:
        max_classes = MAX_INTEGER_CLASSES if is_whole else 2
        is_regression = positive is None and is_number and len(values) > max_classes
    else:
        is_regression = kind == "regression" and len(values) > 1
    if is_regression:
        if not is_number:
            raise TrainingError(f"The target {name!r} holds text, so it cannot be a regression. Leave out --task.")
        if positive is not None:
            raise TrainingError("--positive names a class, but a regression has none. Leave one option out.")
        return TargetColumn("regression", np.array(values, np.float64)[codes], None)
    labels: list[Any]
    if is_number:
        labels = [int(value) if is_whole and isinstance(value, float) else value for value in values]
    else:
        labels = _merge_spellings([str(value) for value in values], np.bincount(codes))
    classes, indices = np.unique(np.array(labels, None if is_number else object), return_inverse=True)
    y = indices[codes]
    if len(classes) < 2:
        raise TrainingError(
            f"The target {name!r} has one class, {classes.tolist()[0]!r}, so there is nothing to learn. "
            "Check the column, or add rows of another class."
        )
    if positive is not None:
        chosen = _class_index(positive, classes.tolist())
        if chosen is None:
            shown = listed([str(label) for label in classes])
            raise TrainingError(f"--positive is {positive!r}, but the target {name!r} holds {shown}. Name one of them.")
        y = (y == chosen).astype(np.int64)
        if len(classes) == 2:
            classes = classes[[1 - chosen, chosen]]
        else:
            classes = np.array([f"not {classes[chosen]}", str(classes[chosen])], object)
    return TargetColumn("binary" if len(classes) == 2 else "multiclass", y, classes)


def missing_labels(counts: Mapping[str, int], positive: str | None = None) -> list[str]:
    """Which labels of a text target, given with their counts, mean that the row has none.

    A word such as None or NA is a class, unless the other labels are numbers or a pair such as yes and no. Beside any
    other pair, NA or NULL in a few rows is missing too.

    Examples
    --------
    >>> missing_labels({"None": 5, "Mild": 5, "Severe": 5}), missing_labels({"NA": 5, "yes": 5, "no": 5})
    ([], ['NA'])
    """
    markers = [label for label in counts if label.strip() in MISSING and label != positive]
    others = {_normalized(label) for label in counts if label not in markers}
    are_numbers = len(others) > 1 and pd.to_numeric(pd.Series(list(others)), errors="coerce").notna().all()
    if are_numbers or others in _ANSWERS:
        return markers
    few = _MIN_THIRD_CLASS_FRACTION * sum(counts.values()) if len(others) == 2 else 0
    return [label for label in markers if label in ("", *_NEVER_WORDS) or (label != "None" and counts[label] < few)]


def class_indices(column: Array, classes: Array | Sequence[Any]) -> Ints:
    """Each label's index in `classes`, however it is spelled. The class "not X" takes every label but X."""
    known = np.asarray(classes).tolist()
    has_rest = len(known) == 2 and known[0] == f"not {known[1]}"
    codes, distinct = pd.factorize(np.asarray(column, object))
    indices = [_class_index(value, known) for value in distinct]
    unmatched = [value for value, index in zip(distinct, indices, strict=True) if index is None]
    if (codes < 0).any():
        unmatched.append("")  # a missing label
    for value in unmatched:
        if not (has_rest and _normalized(value)) or str(value).strip() in _NEVER_WORDS:
            raise TrainingError(
                f"The target holds {str(value)[:60]!r}, but the model's classes are {listed(list(map(str, known)))}. "
                "Fix or remove those rows."
            )
    return np.asarray(np.array([index or 0 for index in indices])[codes], np.int64)


def _normalized(label: object) -> str:
    """The label without case, spaces, a closing full stop or a zero fraction."""
    text = str(label).strip().casefold().removesuffix(".")
    whole, point, fraction = text.replace(",", ".").partition(".")
    if point and whole.lstrip("-").isdigit() and not fraction.strip("0"):
        return whole
    return _BOOLEANS.get(text, text)


def _class_index(value: object, classes: list[Any]) -> int | None:
    for spell in (str, _normalized):
        matches = [index for index, label in enumerate(classes) if spell(label) == spell(value)]
        if len(matches) == 1:
            return matches[0]
    return None


def _merge_spellings(labels: list[str], counts: Ints) -> list[str]:
    """Yes, yes and YES are one class, spelled as most rows spell it. Among many single letters, case is significant."""
    keys = [_normalized(label) for label in labels]
    if len(set(keys)) > 2 and all(len(label) == 1 for label in labels):
        return labels
    commonest: dict[str, str] = {}
    for index, _ in Counter(dict(enumerate(counts.tolist()))).most_common():
        commonest.setdefault(keys[index], labels[index])
    return [commonest[key] for key in keys]

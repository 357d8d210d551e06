"""A hash of what a model computes, whichever file or process it came from.

Exported files store it and `verify` recomputes it, so the tags, the values and their order here are a stored format.
They do not follow the names of any Python class or field.
"""

import hashlib
import json
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from treelr_export.model.arrays import Array
from treelr_export.model.link import Affine, Branches, Interpolate, Log, Step
from treelr_export.model.scorer import NumberTerm, Scorer, Term


class _Exact(NamedTuple):
    """Floats that are hashed in full. Others are weights, whose last bits may depend on the machine."""

    values: Array


def model_hash(scorer: Scorer, positions: Sequence[int] | None = None) -> str:
    """SHA-256 in hex of the columns, trees, bias, link, classes, input type, terms, decision threshold and rounding.

    A compact file records the names of only the columns at `positions`, so the others are hashed with no name.
    """
    digest = hashlib.sha256()
    _add(digest.update, _scorer(scorer, range(len(scorer.columns)) if positions is None else set(positions)))
    return digest.hexdigest()


def _scorer(scorer: Scorer, named: Container[int]) -> list[object]:
    forest = scorer.forest
    return [
        "Scorer",
        tuple(_column(c.name if index in named else "", c.categories) for index, c in enumerate(scorer.columns)),
        "Forest",
        tuple(["Feature", feature.column, feature.missing] for feature in forest.features),
        forest.tree_start,
        forest.right,
        forest.feature,
        forest.missing_right,
        forest.threshold_start,
        _Exact(forest.thresholds),
        forest.leaf_id,
        forest.values,
        forest.first_output,
        scorer.bias,
        tuple(map(_step, scorer.link)),
        scorer.classes,
        scorer.dtype,
        tuple(map(_term, scorer.terms)),
        [] if scorer.decision is None else ["Decision", *scorer.decision],
        ["Float32Sums"] if scorer.float32_sums else [],
    ]


def _column(name: str, categories: tuple[str, ...] | None) -> str:
    return f"[{json.dumps(name)}, null]" if categories is None else json.dumps([name, categories])


def _step(step: Step) -> list[object]:
    match step:
        case Affine():
            return ["Affine", step.matrix, step.bias]
        case Interpolate():
            return ["Interpolate", step.xs, step.ys]
        case Log():
            return ["Log", step.low, step.high]
        case Branches():
            return ["Branches", step.widths, tuple(tuple(map(_step, link)) for link in step.links)]
        case str():
            return [step]


def _term(term: Term) -> list[object]:
    if isinstance(term, NumberTerm):
        return ["NumberTerm", term.column, term.weights, term.if_missing, term.missing, term.bounds]
    return ["LabelTerm", term.column, _Exact(term.categories), term.weights, term.if_unseen, term.if_missing]


def _add(update: Callable[[bytes], None], values: Sequence[object]) -> None:
    """Each value's text, after its size. A list gives its items, a tuple its length first, and an array its shape."""
    for value in values:
        if isinstance(value, list):
            _add(update, value)
        elif isinstance(value, _Exact):
            update(_array(value.values, "<f8"))
        elif isinstance(value, np.ndarray):
            update(_array(value, "<f4"))
        elif isinstance(value, tuple):
            _add(update, (f"({len(value)}", *value))
        else:
            update(_sized(str(value).encode()))


def _sized(chunk: bytes) -> bytes:
    return len(chunk).to_bytes(8, "little") + chunk


def _array(values: Array, float_type: str) -> bytes:
    """-0.0 is hashed as 0.0, and every NaN as one number."""
    stored = values.astype(float_type if values.dtype.kind == "f" else "<i8") + 0
    if stored.dtype.kind == "f":
        stored = np.where(np.isnan(stored), np.pi, stored)
    return _sized(repr(values.shape).encode()) + _sized(stored.tobytes())

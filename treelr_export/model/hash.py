"""A hash of what a model computes, whichever file or process it came from.

Exported files store it and `verify` recomputes it, so the tags, the values and their order here are a stored format.
They do not follow the names of any Python class or field.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treelr_export.model.arrays import Array
from treelr_export.model.link import Affine, Branches, Interpolate, Log, Step
from treelr_export.model.scorer import NumberTerm, Scorer, Term


class _Exact(NamedTuple):
    """Floats that are hashed in full. Others are weights, whose last bits may depend on the machine."""

    values: Array


def model_hash(scorer: Scorer) -> str:
    """SHA-256 in hex of the columns, trees, bias, link, classes, input type, terms, decision threshold and rounding."""
    digest = hashlib.sha256()
    for chunk in _chunks(_scorer(scorer)):
        digest.update(len(chunk).to_bytes(8, "little"))
        digest.update(chunk)
    return digest.hexdigest()


def _scorer(scorer: Scorer) -> list[object]:
    forest = scorer.forest
    return [
        "Scorer",
        tuple(json.dumps([column.name, column.categories]) for column in scorer.columns),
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


def _chunks(value: object) -> Iterator[bytes]:
    """A list gives its items. A tuple gives its length first, and an array its shape."""
    if isinstance(value, _Exact):
        yield from _array(value.values, "<f8")
    elif isinstance(value, np.ndarray):
        yield from _array(value, "<f4")
    elif isinstance(value, list | tuple):
        if isinstance(value, tuple):
            yield f"({len(value)}".encode()
        for item in value:
            yield from _chunks(item)
    else:
        yield str(value).encode()


def _array(values: Array, float_type: str) -> Iterator[bytes]:
    """-0.0 is hashed as 0.0, and every NaN as one number."""
    stored = values.astype(float_type if values.dtype.kind == "f" else "<i8") + 0
    yield repr(values.shape).encode()
    yield np.nan_to_num(stored, nan=np.pi, posinf=np.inf, neginf=-np.inf).tobytes()

"""OneHotEncoder, OrdinalEncoder and TargetEncoder, on input columns, derived columns and leaf ids."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from treelr_export._format import counted
from treelr_export.model.arrays import Array, Bools, Floats, Ints
from treelr_export.readers.pipeline.derived import Number, find_keys
from treelr_export.readers.pipeline.introspect import name_of
from treelr_export.readers.pipeline.symbolic import (
    CategoryStates,
    Guard,
    LeafStates,
    Lookup,
    ReferenceRows,
    SymbolicTable,
)
from treelr_export.readers.pipeline.trace import Misfit, Trace


@dataclass(frozen=True, eq=False)
class Coding:
    """What an encoder makes of one column."""

    labels: Array
    output: Any  # a CSR matrix, (n_labels + 1, width): a row for each label, then one for an unknown label
    strict: bool = False  # Python raises on an unknown label; the graph takes it as missing


def encode(encoder: Any, table: SymbolicTable, trace: Trace, *, noted: bool = True) -> SymbolicTable:
    """`noted` is False for an encoder that the user never saw, and so should not find in the summary."""
    blocks, guards = [], [table.finite(allow_nan=True)]
    for column, coding in enumerate(_codings(encoder)):
        block, place = table.locate(column)
        states: CategoryStates | LeafStates
        if isinstance(block, Number):
            states, label = _labels_of(block, coding, trace)
        else:
            states, label = block.states, _find_labels(coding.labels, block.dense(place))
        unknown = label == len(coding.labels)
        if isinstance(states, LeafStates):
            _check_leaves(encoder, coding, label, states)
        elif coding.strict:
            guards.append(_rejects(states, unknown))
            label = np.where(unknown, label[-1], label)
        blocks.append(Lookup.of(states, coding.output[label]))
    if table.has_leaves and isinstance(encoder, OneHotEncoder) and encoder.handle_unknown == "error":
        trace.stand_in(encoder, lenient(encoder))
    is_sparse = isinstance(encoder, OneHotEncoder) and encoder.sparse_output
    float32 = np.dtype(getattr(encoder, "dtype", np.float64)) == np.float32
    encoded = table.after(encoder, blocks, *guards, sparse=is_sparse, float32=float32)
    if noted:
        read = counted(table.width, "tree" if table.has_leaves else "column")
        trace.note(encoder, f"{read} to {counted(encoded.width, 'column')}")
    return encoded


def lenient(encoder: OneHotEncoder) -> OneHotEncoder:
    """The same encoder, giving zeros for a leaf that it never saw instead of raising, as the graph does.

    With held-out rows, most generated rows reach some such leaf, and the judge could otherwise score few of them.
    """
    return copy.copy(encoder).set_params(handle_unknown="ignore") if encoder.handle_unknown == "error" else encoder


def one_hot(columns: Ints, width: int) -> Any:
    """A CSR matrix with a one in each row's column, and none where that is negative."""
    rows = np.flatnonzero(columns >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, columns[rows])), shape=(len(columns), width))


def leaf_ids(labels: Array) -> Floats:
    """An encoder's labels as numbers, NaN where they are not. Leaf ids are sometimes held as text."""
    return np.asarray(pd.to_numeric(labels, errors="coerce"), np.float64)


def _codings(encoder: Any) -> list[Coding]:
    read: Callable[[Any, int], Any] = _target
    if isinstance(encoder, OneHotEncoder | OrdinalEncoder):
        read = _one_hot if isinstance(encoder, OneHotEncoder) else _ordinal
    strict = getattr(encoder, "handle_unknown", None) == "error"
    return [Coding(labels, sparse.csr_array(read(encoder, j)), strict) for j, labels in enumerate(encoder.categories_)]


def _groups(encoder: Any, column: int, n_labels: int) -> tuple[Ints, int | None]:
    """Each label's code, where the infrequent ones share the last; and that code, if there are any."""
    rare = np.zeros(n_labels, np.bool_)
    if encoder._infrequent_enabled and encoder._infrequent_indices[column] is not None:
        rare[encoder._infrequent_indices[column]] = True
    n_frequent = int((~rare).sum())
    return np.where(rare, n_frequent, np.cumsum(~rare) - 1), n_frequent if rare.any() else None


def _one_hot(encoder: Any, column: int) -> Any:
    codes, rare = _groups(encoder, column, len(encoder.categories_[column]))
    width = int(codes.max()) + 1
    to_rare = rare is not None and encoder.handle_unknown in ("infrequent_if_exist", "warn")
    codes = np.append(codes, rare if rare is not None and to_rare else -1)
    if encoder.drop_idx_ is not None and encoder.drop_idx_[column] is not None:
        dropped = codes[encoder.drop_idx_[column]]
        codes, width = np.where(codes == dropped, -1, codes - (codes > dropped)), width - 1
    return one_hot(codes, width)


def _ordinal(encoder: Any, column: int) -> Floats:
    labels = encoder.categories_[column]
    has_nan = isinstance(labels[-1], float | np.floating) and bool(np.isnan(labels[-1]))
    codes, _ = _groups(encoder, column, len(labels) - has_nan)
    unknown = encoder.unknown_value if encoder.handle_unknown == "use_encoded_value" else np.nan
    values: Floats = np.concatenate([codes, [encoder.encoded_missing_value] * has_nan, [unknown]])
    return values[:, None]


def _target(encoder: Any, column: int) -> Floats:
    means = np.atleast_1d(encoder.target_mean_)
    encodings = encoder.encodings_[column * len(means) : (column + 1) * len(means)]
    return np.vstack([np.column_stack(encodings), means])


def _labels_of(column: Number, coding: Coding, trace: Trace) -> tuple[CategoryStates, Ints]:
    """The column's states, and which of the coding's labels each is."""
    n_labels = len(coding.labels)
    # A text column's codes follow the encoded value, so that a split on that value is one cut rather than a large set.
    by_value = coding.output.shape[1] == 1
    order = np.argsort(coding.output.toarray()[:-1, 0], kind="stable") if by_value else np.arange(n_labels)
    keys = np.empty(n_labels)
    keys[order] = trace.inputs.keys(column, coding.labels[order])
    trace.arithmetic |= column.column not in trace.inputs.codes
    if coding.labels.dtype == object and column.is_raw:
        trace.inputs.objects.add(column.column)
    named, blank = _sorted_labels(keys)
    return CategoryStates(column, keys[named]), np.concatenate([named, [n_labels, blank]])


def _sorted_labels(keys: Floats) -> tuple[Ints, int]:
    """The labels other than NaN in the order of their keys, and the label that is NaN (or one past the last)."""
    order, n_named = np.argsort(keys), int((~np.isnan(keys)).sum())
    return order[:n_named], int(order[n_named]) if n_named < len(keys) else len(keys)


def _find_labels(labels: Array, values: Floats) -> Ints:
    keys = leaf_ids(labels)
    named, blank = _sorted_labels(keys)
    found: Ints = np.concatenate([named, [len(keys), blank]])[find_keys(keys[named], values)]
    return found


def _rejects(states: CategoryStates, unknown: Bools) -> Guard:
    def guard(batch: ReferenceRows) -> Bools:
        return ~unknown[states.of(batch)]

    return guard


def _check_leaves(encoder: Any, coding: Coding, label: Ints, leaves: LeafStates) -> None:
    strangers = np.setdiff1d(np.arange(len(coding.labels)), label)
    stated = not isinstance(encoder.categories, str)  # a stated range of ids may hold more than the leaves
    if len(strangers) == len(coding.labels) or (len(strangers) and not stated):
        raise Misfit(
            f"The {name_of(encoder)} was fitted on leaf {coding.labels[strangers[0]]} of tree {leaves.tree}, but that "
            "tree has no such leaf. Check that the encoder and the trees come from one training run."
        )

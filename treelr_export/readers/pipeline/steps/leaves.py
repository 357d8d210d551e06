"""Steps that turn rows into leaves: RandomTreesEmbedding, and the user's own code around an ensemble's `apply`."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from treelr_export.errors import TreeLRError
from treelr_export.inert import inert_name
from treelr_export.model.arrays import Array, Ints
from treelr_export.model.forest import Forest
from treelr_export.readers.pipeline.introspect import contents, is_library_part, is_trees, name_of, unwrap
from treelr_export.readers.pipeline.steps.encoders import encode, leaf_ids, lenient
from treelr_export.readers.pipeline.symbolic import SymbolicTable
from treelr_export.readers.pipeline.trace import Doubt, Trace


def embed(trees: Any, table: SymbolicTable, trace: Trace) -> SymbolicTable:
    """RandomTreesEmbedding, which holds an encoder of its own."""
    ids = table.after(trees, trace.leaves(trees, table))
    return replace(encode(trees.one_hot_encoder_, ids, trace, noted=False), run=ids.run)


def own_code(step: Any, table: SymbolicTable, trace: Trace, following: Any) -> SymbolicTable:
    """Read a function or transformer that holds trees as giving their leaves, through its encoder if it has one.

    Code that can run is then its own judge. Code that was not loaded needs the user's scores.
    """
    code = step.func if isinstance(step, FunctionTransformer) else step
    held = [unwrap(part) for part in parts_held(step)]
    trees, others = [part for part in held if is_trees(part)], [part for part in held if not is_trees(part)]
    if len(trees) != 1 or len(others) > 1 or not all(isinstance(other, OneHotEncoder) for other in others):
        raise TreeLRError(
            f"The step {name_of(code)} is code of your own, which cannot be turned into a graph unless it only gives "
            "the leaves of one ensemble. Replace it with scikit-learn's steps, or run it before the model."
        )
    ensemble = trace.given.fitted_on(trees[0], table.sparse)
    encoder = others[0] if others else following
    chosen = trees_read_by(encoder, ensemble.scorer.forest) if isinstance(encoder, OneHotEncoder) else None
    leaves = trace.leaves(trees[0], table)
    result = table.after(step, leaves if chosen is None else [leaves[tree] for tree in chosen], sparse=False)
    if others:
        trace.visit(encoder, result)
        result = replace(encode(encoder, result, trace), run=result.run)
    if inert_name(code) is not None:
        doubt = f"the step {name_of(code)} is code of your own, which may do more than give the leaves"
        trace.doubts.append(Doubt(doubt, code))

        def give_leaves(X: Any) -> Any:
            ids = ensemble.apply(X)[:, slice(None) if chosen is None else chosen]
            ids = as_fitted(encoder, ids) if isinstance(encoder, OneHotEncoder) else ids
            return lenient(encoder).transform(ids) if others else ids

        trace.stand_in(step, FunctionTransformer(give_leaves))
    return result


def parts_held(step: Any) -> list[Any]:
    """The fitted library parts in a function's arguments, or in an object's attributes."""
    holder = [step.func, step.kw_args] if isinstance(step, FunctionTransformer) else step
    return [part for part in contents(holder) if is_library_part(part) and is_fitted(part)]


def is_fitted(part: Any) -> bool:
    """Whether a part shows any sign of training. Objects of the user's own often keep an unfitted template too."""
    for check in ("__sklearn_is_fitted__", "is_fitted"):
        if callable(method := getattr(part, check, None)):
            return bool(method())
    return not isinstance(part, BaseEstimator) or any(name.endswith("_") for name in vars(part))


def trees_read_by(encoder: Any, forest: Forest) -> Ints | None:
    """The trees whose leaves an encoder of fewer columns holds: the first so many, or those of one class."""
    labels = getattr(encoder, "categories_", ())
    if not 0 < len(labels) < forest.n_trees:
        return None
    stride, uneven = divmod(forest.n_trees, len(labels))
    choices = [np.arange(len(labels))] + [np.arange(k, forest.n_trees, stride) for k in range(0 if uneven else stride)]
    return next((trees for trees in choices if holds_leaves(encoder, forest, trees)), None)


def holds_leaves(encoder: Any, forest: Forest, trees: Ints) -> bool:
    """Whether every label of each of the encoder's columns is a leaf of the tree beside it."""
    ids = np.split(forest.leaf_id, forest.leaf_start[1:-1])
    return len(encoder.categories_) == len(trees) and all(
        np.isin(leaf_ids(labels), ids[tree]).all() for labels, tree in zip(encoder.categories_, trees, strict=True)
    )


def as_fitted(encoder: Any, ids: Ints) -> Array:
    """Leaf ids as the encoder saw them, which may be as text."""
    label = encoder.categories_[0][0]
    return (ids.astype(np.float64) if "." in label else ids).astype(str) if isinstance(label, str) else ids

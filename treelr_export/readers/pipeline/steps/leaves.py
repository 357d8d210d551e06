"""Steps that turn rows into leaves: RandomTreesEmbedding, and user code around an ensemble's `apply`."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomTreesEmbedding
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from treelr_export.inert import inert_name
from treelr_export.model.arrays import Array, Ints
from treelr_export.model.forest import Forest
from treelr_export.readers.pipeline.introspect import (
    contents,
    is_library_part,
    is_trees,
    unsupported_step,
    unwrap,
)
from treelr_export.readers.pipeline.steps.encoders import encode, ignoring_unknown, leaf_ids
from treelr_export.readers.pipeline.symbolic import SymbolicTable
from treelr_export.readers.pipeline.trace import Trace, code_question


def embed(trees: RandomTreesEmbedding, table: SymbolicTable, trace: Trace) -> SymbolicTable:
    """RandomTreesEmbedding, which one-hot encodes its leaves with an internal encoder."""
    ids = table.after(trees, trace.leaves(trees, table))
    return replace(encode(trees.one_hot_encoder_, ids, trace, in_summary=False), run=ids.run)


def user_step(step: object, table: SymbolicTable, trace: Trace, next_step: BaseEstimator | None) -> SymbolicTable:
    """Read a user's function or transformer as the leaves of the trees it holds, one-hot if it holds an encoder.

    That is an assumption. If the code can run, it is the reference model and the parity check tests the assumption.
    If it was loaded as a placeholder, only scores from the user can.
    """
    code = step.func if isinstance(step, FunctionTransformer) else step
    parts = [unwrap(part) for part in parts_held(step)]
    trees = [part for part in parts if is_trees(part)]
    encoders = [part for part in parts if not is_trees(part)]
    if len(trees) != 1 or len(encoders) > 1 or not all(isinstance(part, OneHotEncoder) for part in encoders):
        raise unsupported_step(code)
    ensemble = trace.ensemble(trees[0], table)
    encoder = encoders[0] if encoders else next_step
    tree_indices = trees_read_by(encoder, ensemble.scorer.forest) if isinstance(encoder, OneHotEncoder) else None
    leaves = trace.leaves(trees[0], table)
    result = table.after(
        step, leaves if tree_indices is None else [leaves[tree] for tree in tree_indices], sparse=False
    )
    if encoders:
        trace.visit(encoder, result)
        result = replace(encode(encoder, result, trace), run=result.run)
    if inert_name(code) is None and not is_library_part(getattr(code, "__self__", None)):  # as `trees.apply` is
        trace.user_code.append(code)
    if inert_name(code) is not None:
        trace.findings.append(code_question(code, trace.options))

        def apply_trees(X: ArrayLike) -> Array | sparse.spmatrix:
            ids = ensemble.apply(X)[:, slice(None) if tree_indices is None else tree_indices]
            ids = in_encoder_dtype(encoder, ids) if isinstance(encoder, OneHotEncoder) else ids
            return ignoring_unknown(encoder).transform(ids) if encoders else ids

        trace.stand_in(step, FunctionTransformer(apply_trees))
    return result


def parts_held(step: object) -> list[BaseEstimator]:
    """The fitted library parts in a function's arguments, or in an object's attributes."""
    holder = [step.func, step.kw_args] if isinstance(step, FunctionTransformer) else step
    return [part for part in contents(holder) if is_library_part(part) and is_fitted(part)]


def is_fitted(part: object) -> bool:
    """Whether a part shows any sign of training. User-defined objects often keep an unfitted template too."""
    for check in ("__sklearn_is_fitted__", "is_fitted"):
        if callable(method := getattr(part, check, None)):
            return bool(method())
    return not isinstance(part, BaseEstimator) or any(name.endswith("_") for name in vars(part))


def trees_read_by(encoder: OneHotEncoder, forest: Forest) -> Ints | None:
    """For an encoder with fewer columns than there are trees, which trees it read: the first n, or one class's."""
    n_columns = len(getattr(encoder, "categories_", ()))
    if not 0 < n_columns < forest.n_trees:
        return None
    stride, remainder = divmod(forest.n_trees, n_columns)
    choices = [np.arange(n_columns)]
    if not remainder:
        choices += [np.arange(first, forest.n_trees, stride) for first in range(stride)]
    return next((trees for trees in choices if holds_leaves(encoder, forest, trees)), None)


def holds_leaves(encoder: OneHotEncoder, forest: Forest, trees: Ints) -> bool:
    """Whether every category of the encoder's column j is a leaf id of `trees[j]`."""
    ids = np.split(forest.leaf_id, forest.leaf_start[1:-1])
    return len(encoder.categories_) == len(trees) and all(
        np.isin(leaf_ids(categories), ids[tree]).all()
        for categories, tree in zip(encoder.categories_, trees, strict=True)
    )


def in_encoder_dtype(encoder: OneHotEncoder, ids: Ints) -> Array:
    """Leaf ids as the encoder saw them, which may be as text."""
    example = encoder.categories_[0][0]
    if not isinstance(example, str):
        return ids
    return ids.astype(np.float64).astype(str) if "." in example else ids.astype(str)

"""Try a model in a child process first, so that a damaged file cannot crash, hang or exhaust this one.

`run_isolated` runs a task under time and memory limits. The task loads the file and calls `check_model`, which finds
every tree model in it (`walk`), validates its indices and runs the native code that the export will run.
"""

import contextlib
import functools
import os
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array
from treelr_export.readers.files.child_process import ChildFailedError, run_isolated

if TYPE_CHECKING:
    import catboost
    import lightgbm
    import xgboost
    from sklearn.base import BaseEstimator
    from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor
    from sklearn.tree._tree import Tree

__all__ = ["ChildFailedError", "check_model", "children_of", "run_isolated", "walk"]

MAX_FEATURES = 1 << 20
_MAX_TEST_VALUES = 1 << 20  # in the matrix that a model is made to predict on
_SKIPPED_TYPES = (str, int, float, bytes, np.generic, types.NoneType, types.ModuleType)


def check_model(model: object, *, other_version: bool) -> None:
    """Raise on anything that would make a library read out of bounds. This changes `model`, so run it in the child.

    A scikit-learn model from an `other_version` may load and yet lack attributes, so it is also made to predict.
    """
    parts = list(walk(model))
    for part in parts:
        if _is_instance(part, "sklearn.tree._tree", "Tree"):
            _check_tree(part)
        elif _is_instance(part, "sklearn.ensemble._hist_gradient_boosting.predictor", "TreePredictor"):
            _check_histogram_tree(part)
        elif _is_instance(part, "scipy.sparse", "csr_matrix") or _is_instance(part, "scipy.sparse", "csr_array"):
            part.check_format(full_check=True)
        elif _is_instance(part, "xgboost", "Booster"):
            _run_xgboost(part)
        elif _is_instance(part, "lightgbm", "Booster"):
            _run_lightgbm(part)
        elif _is_instance(part, "catboost", "CatBoost") and part.is_fitted():
            _run_catboost(part)
    for part in parts:
        if type(part).__module__.startswith("sklearn.") and "n_features_in_" in getattr(part, "__dict__", ()):
            _run_sklearn(part, other_version)


def children_of(obj: object) -> Iterator[object]:
    """The objects that `obj` holds directly: its items, its attributes, or what a method or partial is bound to."""
    if isinstance(obj, np.ndarray):
        if obj.dtype == object:
            yield from np.asarray(obj).ravel().tolist()
        return
    if isinstance(obj, Mapping):
        yield from obj.values()
    elif isinstance(obj, list | tuple | set | frozenset | deque):
        yield from obj
    if isinstance(obj, types.MethodType):
        yield obj.__self__
    elif isinstance(obj, functools.partial):
        yield from (obj.func, obj.args, obj.keywords)
    elif not isinstance(obj, type):
        yield from getattr(obj, "__dict__", {}).values()
        for base in type(obj).__mro__:
            slots = vars(base).get("__slots__", ())
            yield from (getattr(obj, slot, None) for slot in slots if not slot.startswith("__"))


def walk(root: object, children: Callable[[object], Iterable[object]] = children_of) -> Iterator[Any]:
    """Each object reachable from `root`, once, depth first and in order. Strings, numbers and modules are skipped."""
    seen: dict[int, object] = {}  # holds each object, so that its id is not reused
    stack = [root]
    while stack:
        obj = stack.pop()
        if isinstance(obj, _SKIPPED_TYPES) or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        yield obj
        stack.extend(reversed(list(children(obj))))


def _is_instance(part: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: if the module is not loaded, the file held none of its objects."""
    return module in sys.modules and isinstance(part, getattr(sys.modules[module], name))


def _random_rows(n_features: int) -> Array:
    if n_features > MAX_FEATURES:
        raise TreeLRError(
            f"It claims {n_features:,} input columns, past the limit of {MAX_FEATURES:,}. If the model was trained "
            "on fewer, the file is damaged: save it again."
        )
    rng = np.random.default_rng(0)
    shape = (min(128, _MAX_TEST_VALUES // max(n_features, 1)), n_features)
    rows: Array = rng.normal(size=shape) * 10.0 ** rng.integers(-1, 5, shape)
    rows[1::8] = 0
    rows[2::8] = np.nan
    return rows


def _check_children(is_split: Array, left: Array, right: Array) -> None:
    """scikit-learn numbers a child after its parent, so this also rules out loops."""
    nodes = np.flatnonzero(is_split)
    n_nodes = len(is_split)
    if not n_nodes or any(np.any((child[nodes] <= nodes) | (child[nodes] >= n_nodes)) for child in (left, right)):
        raise ValueError("a split points outside its tree")


def _check_tree(tree: "Tree") -> None:
    if tree.node_count != tree.capacity:
        raise ValueError("a tree has the wrong number of nodes")
    is_split = tree.children_left != -1
    _check_children(is_split, tree.children_left, tree.children_right)
    if np.any(is_split & ((tree.feature < 0) | (tree.feature >= tree.n_features))):
        raise ValueError("a split reads a column that the model does not have")


def _check_histogram_tree(tree: "TreePredictor") -> None:
    nodes = tree.nodes
    is_split = nodes["is_leaf"] == 0
    _check_children(is_split, nodes["left"], nodes["right"])
    if np.any(is_split & (nodes["is_categorical"] != 0) & (nodes["bitset_idx"] >= len(tree.raw_left_cat_bitsets))):
        raise ValueError("a split names a category set that the tree does not have")


def _run_sklearn(estimator: "BaseEstimator", other_version: bool) -> None:
    trees = [estimator.tree_] if "tree_" in vars(estimator) else []
    if any(tree.n_features != estimator.n_features_in_ for tree in trees):
        raise ValueError("a tree and its model differ in their number of columns")
    if trees or not other_version:
        return
    with contextlib.suppress(ValueError, TypeError, KeyError, TreeLRError):  # such as from zeros in a text column
        for method in ("predict_proba", "predict", "transform"):
            if hasattr(estimator, method):
                getattr(estimator, method)(np.zeros((1, estimator.n_features_in_)))
                return


def _run_xgboost(booster: "xgboost.Booster") -> None:
    xgboost = sys.modules["xgboost"]
    booster.set_param({"nthread": 1})
    rows = _random_rows(booster.num_features())
    booster.save_raw("json")
    matrix = xgboost.DMatrix(rows, nthread=1)
    for pred_leaf in (False, True):
        with contextlib.suppress(xgboost.core.XGBoostError):  # the readers refuse such a model, and say why
            booster.predict(matrix, pred_leaf=pred_leaf, validate_features=False)


def _run_lightgbm(booster: "lightgbm.Booster") -> None:
    rows = _random_rows(booster.num_feature())
    booster.model_to_string(num_iteration=-1)
    for pred_leaf in (False, True):
        booster.predict(rows, pred_leaf=pred_leaf, num_threads=1)


def _run_catboost(model: "catboost.CatBoost") -> None:
    rows = _random_rows(len(model.feature_names_))
    model.get_all_params()
    with contextlib.suppress(sys.modules["catboost"].CatBoostError):  # as it does with categorical features
        sys.modules["catboost"].CatBoost.predict(model, rows, thread_count=1)
        model.calc_leaf_indexes(rows, thread_count=1)
        model.save_model(os.devnull, format="json")

"""Put a freshly loaded model through the native code that export will use, so that any crash comes early."""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array

_WALL_PER_CPU_SECOND = 12  # a busy machine must not make a good file look damaged


class ChildFailedError(Exception):
    """The child crashed or passed a limit. The message says which."""


def run_isolated(task: Callable[[], object], *, cpu_seconds: int, memory_bytes: int) -> None:
    """Run `task` in a child with its output hidden. A TreeLRError that it raises is raised here.

    On Linux the child is forked, which spares it the imports. Elsewhere `task` must be picklable, and only time is
    limited.
    """
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(task, sender, cpu_seconds, memory_bytes))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
        child.start()
    sender.close()
    try:
        if not receiver.poll(cpu_seconds * _WALL_PER_CPU_SECOND):
            raise ChildFailedError("reading it does not finish")
        error = receiver.recv()
    except EOFError:
        raise ChildFailedError("reading it crashes or hangs the library that wrote it") from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if error is not None:
        raise error


def _child(task: Callable[[], object], sender: Any, cpu_seconds: int, memory_bytes: int) -> None:
    faulthandler.disable()
    sys.stdout = sys.stderr = nowhere = open(os.devnull, "w")  # noqa: SIM115
    for stream in (1, 2):
        os.dup2(nowhere.fileno(), stream)
    if sys.platform == "linux":
        _limit(cpu_seconds, memory_bytes)

    def run() -> None:
        try:
            task()
        except TreeLRError as error:
            sender.send(type(error)(str(error)))
        else:
            sender.send(None)

    # OpenMP would wait for ever on the workers of the thread that forked. A new thread has none.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()


def _limit(cpu_seconds: int, memory_bytes: int) -> None:
    import resource

    inherited = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits = {resource.RLIMIT_CPU: cpu_seconds, resource.RLIMIT_DATA: inherited + memory_bytes, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)


MAX_FEATURES = 1 << 20
_N_CELLS = 1 << 20


def probe(model: object, *, other_version: bool) -> None:
    """Raises on what would make a library read outside its arrays. Run it in a child process: it changes `model`.

    A scikit-learn model from an `other_version` may load and yet lack attributes, so it is also made to predict.
    """
    found = list(_parts(model))
    for part in found:
        if _is(part, "sklearn.tree._tree", "Tree"):
            _check_tree(part)
        elif _is(part, "sklearn.ensemble._hist_gradient_boosting.predictor", "TreePredictor"):
            _check_histogram_tree(part)
        elif _is(part, "scipy.sparse", "csr_matrix") or _is(part, "scipy.sparse", "csr_array"):
            part.check_format(full_check=True)
        elif _is(part, "xgboost", "Booster"):
            _run_xgboost(part)
        elif _is(part, "lightgbm", "Booster"):
            _run_lightgbm(part)
        elif _is(part, "catboost", "CatBoost") and part.is_fitted():
            _run_catboost(part)
    for part in found:
        if type(part).__module__.startswith("sklearn.") and "n_features_in_" in getattr(part, "__dict__", ()):
            _run_sklearn(part, other_version)


def _is(part: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(part, getattr(sys.modules[module], name))


def _parts(model: object) -> Iterator[Any]:
    seen: dict[int, object] = {}
    waiting = [model]
    while waiting:
        part = waiting.pop()
        if isinstance(part, str | int | float | type | types.ModuleType) or id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, dict):
            waiting.extend(part.values())
        elif isinstance(part, list | tuple):
            waiting.extend(part)
        elif isinstance(part, np.ndarray):
            waiting.extend(np.asarray(part).ravel().tolist() if part.dtype == object else ())
        elif isinstance(part, functools.partial):
            waiting.extend((part.func, part.args, part.keywords))
        elif isinstance(part, types.MethodType):
            waiting.append(part.__self__)
        else:
            waiting.extend(getattr(part, "__dict__", {}).values())


def _rows(n_features: int) -> Array:
    if n_features > MAX_FEATURES:
        raise TreeLRError(
            f"It claims {n_features:,} input columns, past the limit of {MAX_FEATURES:,}. If the model was trained "
            "on fewer, the file is damaged: save it again."
        )
    rng = np.random.default_rng(0)
    shape = (min(128, _N_CELLS // max(n_features, 1)), n_features)
    rows: Array = rng.normal(size=shape) * 10.0 ** rng.integers(-1, 5, shape)
    rows[1::8], rows[2::8] = 0, np.nan
    return rows


def _check_links(is_split: Array, left: Array, right: Array) -> None:
    """scikit-learn numbers a child after its parent, so this also rules out loops."""
    nodes = np.flatnonzero(is_split)
    if not len(is_split) or any(np.any((c[nodes] <= nodes) | (c[nodes] >= len(is_split))) for c in (left, right)):
        raise ValueError("a split points outside its tree")


def _check_tree(tree: Any) -> None:
    if tree.node_count != tree.capacity:
        raise ValueError("a tree has the wrong number of nodes")
    is_split = tree.children_left != -1
    _check_links(is_split, tree.children_left, tree.children_right)
    if np.any(is_split & ((tree.feature < 0) | (tree.feature >= tree.n_features))):
        raise ValueError("a split reads a column that the model does not have")


def _check_histogram_tree(tree: Any) -> None:
    nodes = tree.nodes
    is_split = nodes["is_leaf"] == 0
    _check_links(is_split, nodes["left"], nodes["right"])
    if np.any(is_split & (nodes["is_categorical"] != 0) & (nodes["bitset_idx"] >= len(tree.raw_left_cat_bitsets))):
        raise ValueError("a split names a category set that the tree does not have")


def _run_sklearn(estimator: Any, other_version: bool) -> None:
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


def _run_xgboost(booster: Any) -> None:
    xgboost = sys.modules["xgboost"]
    booster.set_param({"nthread": 1})
    rows = _rows(booster.num_features())
    booster.save_raw("json")
    matrix = xgboost.DMatrix(rows, nthread=1)
    for leaves in (False, True):
        with contextlib.suppress(xgboost.core.XGBoostError):  # the readers refuse such a model, and say why
            booster.predict(matrix, pred_leaf=leaves, validate_features=False)


def _run_lightgbm(booster: Any) -> None:
    rows = _rows(booster.num_feature())
    booster.model_to_string(num_iteration=-1)
    for leaves in (False, True):
        booster.predict(rows, pred_leaf=leaves, num_threads=1)


def _run_catboost(model: Any) -> None:
    rows = _rows(len(model.feature_names_))
    model.get_all_params()
    with contextlib.suppress(sys.modules["catboost"].CatBoostError):  # as it does with categorical features
        sys.modules["catboost"].CatBoost.predict(model, rows, thread_count=1)
        model.calc_leaf_indexes(rows, thread_count=1)
        model.save_model(os.devnull, format="json")

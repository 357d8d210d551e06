"""Other tree engines, each on one thread at its best settings, running the same trees as ours."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pyarrow
import xgboost

from benchmarks.clock import batches
from benchmarks.shapes import SHAPES, Case
from treelr_export.model.arrays import round_down
from treelr_export.model.link import LOGISTIC
from treelr_export.predictor.engines import open_session

MOST_COMPILED_NODES = 150_000  # compiling more takes many minutes


@dataclass
class Rival:
    name: str
    scores: Callable[[Any], Any]
    prepare: Callable[[Any], Any] = lambda rows: rows  # not timed
    builtin_timer: Callable[[int, float], float] | None = None  # microseconds a call, by batch size and duration
    expected: Callable[[Any], Any] | None = None  # for a rival that runs its own trees


def rivals(case: Case, lleaves_python: str | None = None) -> Iterator[Rival]:
    """Those that can run the case."""
    forest = case.source.scorer.forest
    is_lightgbm = isinstance(case.model, lightgbm.Booster)
    plain_splits = forest.n_thresholds.max() == 1 and isinstance(case.rows, np.ndarray)
    if isinstance(case.rows, np.ndarray):
        session = open_session(case.graph(plain=True))
        yield Rival("onnxruntime", lambda rows: session.run(["probabilities"], {"X": rows})[0])
    if is_lightgbm:
        yield Rival("LightGBM", lambda rows: case.model.predict(rows, num_threads=1))
    if plain_splits and case.dtype == "float32" and forest.width == 1:
        booster = _as_xgboost(case)
        yield Rival("XGBoost", lambda rows: booster.inplace_predict(rows, validate_features=False))
        yield _ydf(case)
    if plain_splits:
        yield _onedal(case.model if is_lightgbm and case.dtype == "float64" else booster)
    yield from _lignum(case, case.folder / ("model.txt" if is_lightgbm else "model.json"))
    if lleaves_python and is_lightgbm and isinstance(case.rows, np.ndarray) and forest.n_nodes <= 40_000:
        yield _lleaves(case, lleaves_python)


def _trees(case: Case) -> Iterator[tuple[Any, Any, Any]]:
    """Each tree, its splits' columns, and the lowest float32 that goes right at each."""
    forest = case.source.scorer.forest
    column = np.array([feature.column for feature in forest.features])
    for tree in forest.trees():
        lowest_right = np.nextafter(round_down(tree.threshold, "float32"), np.float32(np.inf))
        yield tree, column[tree.feature], np.minimum(lowest_right, np.finfo("f4").max)


def _as_xgboost(case: Case) -> Any:
    scorer = case.source.scorer
    params = {"objective": "binary:logistic", "base_score": 0.5}
    if scorer.link != LOGISTIC:
        params = {"objective": "multi:softprob", "num_class": scorer.n_margins, "base_score": 0}
    seed = xgboost.DMatrix(case.rows[:50], case.y[:50])
    saved = json.loads(xgboost.train(params, seed, scorer.forest.n_trees // scorer.n_margins).save_raw("json"))
    trees = saved["learner"]["gradient_booster"]["model"]["trees"]
    for index, (slot, (tree, column, threshold)) in enumerate(zip(trees, _trees(case), strict=True)):
        order = [0]  # XGBoost wants the children of a split side by side
        for node in order:
            order += [tree.left[node], tree.right[node]] if tree.left[node] >= 0 else []
        position = np.argsort(order)
        is_leaf = tree.left[order] < 0
        count = len(order)
        left = np.where(is_leaf, -1, position[tree.left[order]])
        parents = np.r_[2**31 - 1, np.repeat(np.flatnonzero(~is_leaf), 2)]
        values = tree.values[order, 0] + (scorer.bias[index] if index < scorer.n_margins else 0)
        arrays = {
            "left_children": left,
            "right_children": np.where(is_leaf, -1, left + 1),
            "parents": parents,
            "split_indices": np.where(is_leaf, 0, column[order]),
            "split_conditions": np.where(is_leaf, values, threshold[order]),
            "default_left": (~tree.missing_right[order]).astype(int),
            "split_type": np.zeros(count, int),
            **dict.fromkeys(["base_weights", "loss_changes", "sum_hessian"], np.ones(count)),
        }
        slot |= {name: array.tolist() for name, array in arrays.items()}
        slot["tree_param"] |= {"num_nodes": str(count), "num_deleted": "0"}
    (case.folder / "model.json").write_text(json.dumps(saved))
    return xgboost.Booster({"nthread": 1}, model_file=case.folder / "model.json")


def _onedal(booster: Any) -> Rival:
    import daal4py

    daal4py.daalinit(1)
    model = daal4py.mb.convert_model(booster)
    fptype = "double" if isinstance(booster, lightgbm.Booster) else "float"
    options = {"nClasses": model.n_classes_, "fptype": fptype, "resultsToEvaluate": "computeClassProbabilities"}
    algorithm = cache(lambda _: daal4py.gbt_classification_prediction(**options))  # each serves one batch size
    return Rival("oneDAL", lambda rows: algorithm(len(rows)).compute(rows, model.daal_model_).probabilities)


def _ydf(case: Case) -> Rival:
    """Timed by YDF's own C++ benchmark, which leaves out Python and the conversion of the rows."""
    import ydf

    def columns(rows: Any) -> dict[str, Any]:
        return {f"x{index:04}": np.ascontiguousarray(column) for index, column in enumerate(rows.T)}

    scorer = case.source.scorer
    learner = ydf.GradientBoostedTreesLearner(label="y", num_trees=1, validation_ratio=0.0, num_threads=1)
    model = learner.train(columns(case.rows) | {"y": case.y}, verbose=0)
    spec = {column.name: (index, column.numerical.mean) for index, column in enumerate(model.data_spec().columns)}
    while model.num_trees():
        model.remove_tree(0)
    for tree, column, threshold in _trees(case):
        nodes: dict[int, Any] = {}
        for node in reversed(range(len(column))):
            if tree.left[node] < 0:
                nodes[node] = ydf.tree.Leaf(ydf.tree.RegressionValue(1, tree.values[node, 0]))
                continue
            attribute, mean = spec[f"x{column[node]:04}"]
            # Its fast engines need a missing value to go where the mean goes.
            missing = tree.missing_right[node] if np.isnan(case.rows[:200]).any() else mean >= threshold[node]
            condition = ydf.tree.NumericalHigherThanCondition(bool(missing), 0, attribute, float(threshold[node]))
            nodes[node] = ydf.tree.NonLeaf(None, condition, nodes[tree.right[node]], nodes[node + 1])
        model.add_tree(ydf.tree.Tree(nodes[0]))
    model.set_initial_predictions(scorer.bias.tolist())

    def builtin_timer(size: int, seconds: float) -> float:
        rows = columns(np.concatenate(batches(case.rows, size))[: max(size, 4096)])
        return model.benchmark(rows, seconds, seconds / 4, size, num_threads=1).duration_per_example * size * 1e6

    return Rival("YDF", lambda rows: model.predict(rows, num_threads=1), columns, builtin_timer)


def _lignum(case: Case, path: Path) -> Iterator[Rival]:
    import lignum

    def rival(name: str, model: Any) -> Rival:
        if isinstance(case.rows, np.ndarray):
            return Rival(name, lambda rows: model.predict(rows, False, 1), lambda rows: rows.astype(np.float64))
        # It reads a frame's categories through Arrow, and trusts their codes to be those of training.
        return Rival(name, lambda rows: model.predict(pyarrow.Table.from_pandas(rows, None, False, 1), False, 1))

    yield rival("lignum", lignum.load(str(path)))
    if case.source.scorer.forest.n_nodes <= MOST_COMPILED_NODES:
        library = case.folder / "lignum.so"
        if not library.exists():
            lignum.load(str(path)).compile(library=str(library))
        yield rival("lignum compiled", lignum.load(str(path), compiled=str(library)))


def _lleaves(case: Case, python: str) -> Rival:
    def worker(rows: Any, *arguments: object) -> Any:
        np.save(case.folder / "rows.npy", rows.astype(np.float64))
        command = [python, "-m", "benchmarks.lleaves_worker", str(case.folder), *map(str, arguments)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, stderr=sys.stderr, check=True).stdout)

    return Rival("lleaves", worker, builtin_timer=lambda size, seconds: worker(case.rows, size, seconds))


def catboost_rival(case: Case, shape: str) -> Rival:
    """CatBoost's own symmetric trees: as many, and of the depth that holds as many leaves."""
    import catboost

    n_trees, _, n_leaves = SHAPES[shape]
    model, path = catboost.CatBoostClassifier(), case.folder / "model.cbm"
    if not path.exists():
        settings = {"iterations": n_trees, "depth": (n_leaves - 1).bit_length(), "allow_writing_files": False}
        catboost.CatBoostClassifier(**settings, verbose=0).fit(case.rows, case.y).save_model(path)
    model.load_model(path)
    catboost_case = Case(case.name, model, case.rows, case.y, case.folder)

    def expected(rows: Any) -> Any:
        return open_session(catboost_case.graph(plain=True)).run(["probabilities"], {"X": rows})[0]

    return Rival(
        "CatBoost", lambda rows: model.predict_proba(rows, thread_count=1), np.asfortranarray, expected=expected
    )

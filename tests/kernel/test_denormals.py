"""A thread that reads denormal numbers as zero gets the same scores."""

import platform
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from xgboost import XGBClassifier

from treelr_export import Predictor, TreeLRClassifier, kernel_library, to_onnx, verify
from treelr_export.export.parity.edge_rows import edge_rows
from treelr_export.graph import build
from treelr_export.graph.metadata import Signature
from treelr_export.graph.partition import split_at_operator
from treelr_export.graph.tensor_form import TensorForm, TensorPlan
from treelr_export.kernel.denormals import flushes_denormals, swap_mode
from treelr_export.kernel.jit import host_isas
from treelr_export.kernel.packing import engines_of, forcing
from treelr_export.kernel.runtime import Kernel
from treelr_export.model import evaluate
from treelr_export.model.columns import Column
from treelr_export.model.forest import NO_INTERVAL, Feature, Tree, build_forest
from treelr_export.model.link import IDENTITY
from treelr_export.model.scorer import NumberTerm, Scorer
from treelr_export.predictor.engines import open_session
from treelr_export.readers.read import read_model

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


@contextmanager
def denormals_are_zero():
    saved = swap_mode(0x8040 if IS_X86 else 1 << 24)
    try:
        assert np.array([1], np.int32).view(np.float32)[0] == 0
        yield
        assert flushes_denormals(), "the caller's mode was not restored"
    finally:
        swap_mode(saved)


@contextmanager
def tensor_form_from_64_rows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "treelr_export.graph.operator.plan_tensor_form",
            lambda forest, *rest: TensorPlan(TensorForm(forest, rest[-1]), 64),
        )
        yield


def scorer_near_zero(dtype, kind):
    """Stumps that each add their own power of two, and the values on and beside their thresholds."""
    step, normal = float(np.finfo(dtype).smallest_subnormal), float(np.finfo(dtype).tiny)
    thresholds = [-np.inf, -1, -normal, -500 * step, -step, 1] + ([0, step, normal, np.inf] if kind != "<" else [])
    intervals = [NO_INTERVAL, (-np.inf, -step), (step, 1), (0, 0)]
    sets = [np.array([-step, 0]), np.array([-1, -step, 1])] if kind == "sets" else []
    trees = []
    for feature in range(len(intervals)):
        for index, threshold in enumerate(thresholds + sets):
            is_set, left = index >= len(thresholds), np.array([1, -1, -1])
            splits = np.full(3, feature), np.full(3, 0.0 if is_set else threshold), np.full(3, index % 2 == 0)
            values = np.array([[0], [0], [2.0**index]])
            trees.append(Tree(left, 2 * left, *splits, np.arange(3), values, feature, {0: threshold} if is_set else {}))
    forest = build_forest([Feature(0, interval) for interval in intervals], trees)
    terms = (NumberTerm(0, np.zeros(4), np.full(4, 0.5), (-np.inf, -step)),) if kind == "sets" else ()
    edges = np.array([-np.inf, -1, -normal, -500 * step, -step, -0.0, 0, step, normal, 1, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        X = np.concatenate([edges, *(np.nextafter(edges, edges.dtype.type(end)) for end in (-np.inf, np.inf))])
    X = X[~np.isinf(X)] if terms else X
    return Scorer((Column("x"),), forest, np.zeros(4), IDENTITY, None, dtype, terms), np.tile(X, 3)[:, None]


@pytest.mark.parametrize("kind", ["<", "mixed", "sets"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_thresholds_near_zero_route_alike_in_either_mode(dtype, kind):
    scorer, X = scorer_near_zero(dtype, kind)
    expected = evaluate.scores(scorer, X.astype(np.float64))
    with tensor_form_from_64_rows():
        proto = build.build_model(scorer, dtype=dtype, source={})
    is_normal = ~((np.abs(X) < np.finfo(dtype).tiny) & (X != 0))[:, 0]
    normal = np.tile(np.flatnonzero(is_normal), 2)
    session = open_session(proto)
    predictors = Predictor(proto), Predictor(build.build_model(scorer, dtype=dtype, source={}, plain=True))

    def check_stock(rows):
        for some in (rows, *np.array_split(rows, 4)):
            np.testing.assert_array_equal(session.run(None, {"X": X[some]})[0], expected[some])

    check_stock(np.arange(len(X)))
    tables = split_at_operator(proto, Signature.of(proto)).tables
    with denormals_are_zero():
        check_stock(normal)  # standard operators can only read a denormal input as 0
        for predictor in predictors:
            np.testing.assert_array_equal(predictor.predict(X), expected)
        for engine in engines_of(tables) if not scorer.terms else ():
            for isa in host_isas():
                np.testing.assert_array_equal(Kernel(forcing(tables, engine), dtype, isa).scores(X), expected)


def write_library_cases(folder):
    """Files and rows for `under_denormals_are_zero.py`. Returns the training libraries' scores."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(-2, 3, (1200, 2)), rng.integers(0, 6, 1200)]).astype(np.float32)
    y = (X[:, 0] < 0) * 2.0 + (X[:, 1] < 0) - (X[:, 2] % 3 == 0) + rng.normal(size=len(X)) > 0.5
    small = {"n_estimators": 5, "max_depth": 3, "n_jobs": 1}
    models = {
        "numbers": XGBClassifier(**small),
        "missing": XGBClassifier(**small, missing=0),
        "sets": XGBClassifier(**small, enable_categorical=True, feature_types=["q", "q", "c"]),
        "float64": HistGradientBoostingClassifier(max_iter=5, max_depth=3, categorical_features=[2]),
    }
    expected = {}
    for name, model in models.items():
        with tensor_form_from_64_rows():
            proto = to_onnx(model.fit(X, y), missing=getattr(model, "missing", None), plain=name == "missing")
        onnx.save(proto, folder / f"{name}.onnx")
        np.save(folder / f"{name}.npy", X.astype(Signature.of(proto).dtype))
        expected[name] = model.predict_proba(X)
    return expected


def check_library_cases(folder, *flags, env=None):
    expected = write_library_cases(folder)
    script = Path(__file__).with_name("under_denormals_are_zero.py")
    subprocess.run([sys.executable, *flags, script, folder, kernel_library()], check=True, env=env, timeout=120)
    for name, scores in expected.items():
        with np.load(folder / f"{name}.npz") as routes:
            assert len(routes) == 4
            for route in routes:
                np.testing.assert_allclose(routes[route], scores, atol=1e-6, err_msg=f"{name}: {route}")


@pytest.mark.skipif(not IS_X86, reason="onnxruntime has the option only on x86")
def test_onnxruntime_with_denormals_as_zero_agrees_with_the_training_libraries(tmp_path):
    check_library_cases(tmp_path)


def test_training_and_export_give_the_same_bytes_in_either_mode():
    X = np.random.default_rng(0).integers(-2, 3, (200, 2)).astype(np.float32)
    y = X[:, 0] < 0
    trees = XGBClassifier(n_estimators=2, max_depth=2, n_jobs=1)

    def results():
        ours = TreeLRClassifier(trees, head="l2", C=1, online_rate=0.1).fit(X, y).partial_fit(X, y)
        graphs = [to_onnx(trees.fit(X, y)), to_onnx(ours)]
        verify(trees, graphs[0])
        return [graph.SerializeToString() for graph in graphs], ours.predict_proba(X).tobytes()

    expected = results()
    with denormals_are_zero():
        assert results() == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_generated_rows_hold_no_denormal_for_another_thread_to_read_as_zero(dtype):
    X = np.random.default_rng(0).integers(-2, 3, (200, 1)).astype(np.float32)
    trees = XGBClassifier(n_estimators=2, max_depth=2, n_jobs=1).fit(X, X[:, 0] < 0)
    numbers = edge_rows(read_model(trees).scorer, dtype).numbers
    assert set(numbers[np.abs(numbers) < 1e-30].tolist()) == {-float(np.finfo(np.float32).tiny), 0}

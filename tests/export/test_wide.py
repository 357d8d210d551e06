"""Wide models: the work follows the columns in use, and a wrong column is still found."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder

from tests.export.forests import Misread, full_tree_classifier
from treelr_export import ParityError, Predictor, TreeLRError, to_onnx
from treelr_export.export import pipeline
from treelr_export.export.pipeline import GraphOptions, export_model
from treelr_export.graph.metadata import golden_entries
from treelr_export.model import evaluate
from treelr_export.model.columns import Column
from treelr_export.model.csr import SparseRows
from treelr_export.model.forest import Feature
from treelr_export.model.narrow import Narrowed
from treelr_export.model.scorer import NumberTerm
from treelr_export.readers.options import read_options

WIDTH, USED = 1500, (3, 500, 501, 900, 1499)
ONE = np.ones(1)


def reading(scorer, columns):
    return replace(scorer, forest=replace(scorer.forest, features=tuple(map(Feature, columns))))


def wide_scorer(width=WIDTH):
    return reading(replace(full_tree_classifier(), columns=tuple(Column(f"c{i}") for i in range(width))), USED)


def with_terms(scorer, if_missing=0.3):
    weights = np.random.default_rng(0).normal(size=(len(scorer.columns), 1))
    return replace(scorer, terms=tuple(NumberTerm(i, w, w * if_missing) for i, w in enumerate(weights)))


def with_term(scorer, index, **changes):
    return replace(scorer, terms=tuple(replace(t, **changes) if t.column == index else t for t in scorer.terms))


WIDE = wide_scorer()
WEIGHTED = with_terms(WIDE)
FAULTS = {
    "a split reads an unused column": (WIDE, reading(WIDE, (3, 500, 777, 900, 1499))),
    "two split columns are swapped": (WIDE, reading(WIDE, (3, 501, 500, 900, 1499))),
    "a term is lost": (replace(WIDE, terms=(NumberTerm(777, ONE / 100, 0 * ONE),)), WIDE),
    "a term is added": (WIDE, replace(WIDE, terms=(NumberTerm(777, ONE / 100, 0 * ONE),))),
    "a missing indicator is lost": (replace(WIDE, terms=(NumberTerm(777, 0 * ONE, ONE),)), WIDE),
    "one of many terms reads its neighbour": (WEIGHTED, with_term(WEIGHTED, 777, column=778)),
    "one of many weights is 5% off": (WEIGHTED, with_term(WEIGHTED, 777, weights=WEIGHTED.terms[777].weights * 1.05)),
    "one of many fill values is wrong": (WEIGHTED, with_term(WEIGHTED, 777, if_missing=ONE * 0.01)),
}


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_the_reader_is_caught(fault, compact):
    with pytest.raises(ParityError, match="zeros are not shown"):
        to_onnx(Misread(*FAULTS[fault]), compact=compact)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_the_graph_is_caught(fault, monkeypatch):
    truth, wrong = FAULTS[fault]
    build = pipeline.build_model
    monkeypatch.setattr(pipeline, "build_model", lambda _, **options: build(wrong, **options))
    with pytest.raises(ParityError, match="gives other scores"):
        to_onnx(Misread(truth))


def test_a_compact_file_of_the_wrong_columns_is_caught(monkeypatch):
    compact = pipeline.compact
    monkeypatch.setattr(pipeline, "compact", lambda scorer: (compact(scorer)[0], np.array([3, 500, 502, 900, 1499])))
    with pytest.raises(ParityError, match="gives other scores"):
        to_onnx(Misread(WIDE), compact=True)


@pytest.mark.parametrize("scorer", [WIDE, WEIGHTED, with_terms(WIDE, np.nan)], ids=["bare", "filled", "raw"])
def test_a_faithful_export_has_full_coverage_and_golden_rows_that_hold(scorer):
    export = export_model(Misread(scorer))
    assert export.parity.coverage.is_complete
    entries = golden_entries(export.proto)
    matrix = np.array([[entry["cells"][column.name] for column in scorer.columns] for entry in entries], float)
    scores = evaluate.scores(scorer, matrix)[np.arange(len(entries)), [entry["output"] for entry in entries]]
    assert len(entries) > 12 and np.allclose(scores, [entry["score"] for entry in entries], rtol=1e-6)


def test_the_narrow_scorer_and_its_weights_equal_the_model():
    rng = np.random.default_rng(0)
    scorer = with_term(with_term(WEIGHTED, 700, bounds=(0.0, 0.01)), 701, if_missing=ONE * np.nan)
    matrix = rng.choice([0, 0.1, -0.2, np.nan], (40, WIDTH), p=[0.7, 0.1, 0.1, 0.1])
    narrowed, rows = Narrowed.of(scorer), SparseRows(sparse.csr_matrix(matrix), np.empty((40, 0), object))
    assert len(narrowed.scorer.columns) < 30
    for given in (rows, rows.dense()):
        np.testing.assert_allclose(narrowed.margins(given), evaluate.margins(scorer, matrix), atol=1e-9)


def hashed(width, n_rows=400):
    """Rows with a signal in 6 columns, and one more entry each."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(n_rows, 6)) * (rng.random((n_rows, 6)) < 0.6)
    X = sparse.lil_matrix((n_rows, width))
    X[:, [0, 7, 290, 291, 400, 599]] = signal
    X[np.arange(n_rows), rng.integers(300, 350, n_rows)] = 1
    return X.tocsr(), (signal.sum(axis=1) + rng.normal(size=n_rows) > 0).astype(int)


def trees_of(library):
    if library == "lightgbm":
        return pytest.importorskip(library).LGBMClassifier(n_estimators=5, num_leaves=6, n_jobs=1, verbose=-1)
    if library == "xgboost":
        return pytest.importorskip(library).XGBClassifier(n_estimators=5, max_depth=3, n_jobs=1)
    kind = RandomForestClassifier if library == "forest" else GradientBoostingClassifier
    return kind(n_estimators=5, max_depth=3, max_features=None, random_state=0)


def fitted(library, head, X, y):
    """The model, its options, and its probabilities."""
    trees = trees_of(library).fit(X, y)
    if head is None:
        return trees, {}, trees.predict_proba(X)
    leaves = trees.predict(X, pred_leaf=True) if library == "lightgbm" else trees.apply(X).reshape(len(y), -1)
    encoder = OneHotEncoder().fit(leaves)
    features = sparse.hstack([encoder.transform(leaves), *([X] if "raw" in head else [])], format="csr")
    linear = LogisticRegression().fit(features, y)
    return (trees, encoder, linear), {"layout": head}, linear.predict_proba(features)


@pytest.mark.parametrize("head", [None, "leaves", "leaves, raw"])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "boosting"])
def test_the_library_is_given_few_dense_rows(library, head, monkeypatch):
    width = 6000
    X, y = hashed(width)
    model, options, expected = fitted(library, head, X, y)
    kind, sizes = type(model if head is None else model[0]), []
    name = "predict" if library == "lightgbm" else "apply"
    method = getattr(kind, name)

    def counted(self, X, **keywords):
        sizes.append(X.nnz if sparse.issparse(X) else X.size)
        return method(self, X, **keywords)

    monkeypatch.setattr(kind, name, counted)
    export = export_model(model, read_options(X, **options), GraphOptions(compact=True))
    parity = export.parity
    assert parity.coverage.is_complete and parity.n_given_checked == len(y)
    assert 0 < sum(sizes) < width * (parity.n_generated_rows + len(y)) / 3

    predictor = Predictor(export.proto)
    kept = predictor.signature.source["compact"]
    assert kept["n_columns"] == width and set(kept["positions"]) <= set(X.indices)
    np.testing.assert_allclose(predictor.predict_proba(X[:, kept["positions"]]), expected, atol=1e-5)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "boosting"])
def test_few_rows_are_made_dense_for_a_pipeline(library, monkeypatch):
    X, y = hashed(6000)
    model = make_pipeline(MaxAbsScaler(), trees_of(library)).fit(X, y)
    sizes, dense = [], SparseRows.dense
    monkeypatch.setattr(SparseRows, "dense", lambda rows: sizes.append(np.prod(rows.numbers.shape)) or dense(rows))
    parity = export_model(model, read_options(X), GraphOptions(compact=True)).parity
    assert parity.coverage.is_complete and sum(sizes) < 6000 * (parity.n_generated_rows + len(y)) / 4


def test_a_forest_gets_its_rows_with_nan_dense():
    X, y = hashed(600)
    parity = export_model(trees_of("forest").fit(X, y)).parity
    narrow = export_model(trees_of("forest").fit(X[:, [0, 7, 290, 291, 400, 599]], y)).parity
    assert parity.coverage.is_complete
    assert parity.n_unscored / parity.n_generated_rows < 2 * narrow.n_unscored / narrow.n_generated_rows


def test_generated_rows_do_not_grow_with_the_width():
    n_rows = [export_model(Misread(with_terms(wide_scorer(width)))).parity.n_generated_rows for width in (1500, 4500)]
    assert n_rows[1] <= n_rows[0] * 1.1


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_sparse_sample_stays_sparse(on_disk, tmp_path):
    X, y = hashed(600)
    model = trees_of("lightgbm").fit(X, y)
    dump_svmlight_file(X, y, str(tmp_path / "rows.svm"), zero_based=False)
    options = read_options(tmp_path / "rows.svm" if on_disk else X, expect=model.predict_proba(X))
    export = export_model(model, options)
    rows = options.rows_for(export.source)
    assert export.parity.n_given_checked == len(y) and abs(rows.numbers - X).max() < 1e-12


def test_a_sparse_sample_of_another_width_is_refused_while_sparse():
    with pytest.raises(TreeLRError, match=r"1500 columns, but the input has shape \(1000000, 1000000\)"):
        to_onnx(Misread(WIDE), sparse.csr_matrix((10**6, 10**6)))


def test_the_summary_suggests_compact_only_where_it_helps():
    assert "5 of the 1,500 columns are used; --compact" in str(export_model(Misread(WIDE)))
    assert "--compact" not in str(export_model(Misread(full_tree_classifier())))


def test_too_many_columns_are_refused_before_they_are_listed():
    X, y = hashed(600)
    model = trees_of("boosting").fit(X, y)
    model.n_features_in_ = 2**32
    with pytest.raises(TreeLRError, match="4,294,967,296 columns, but the limit is 5,000,000"):
        to_onnx(model)


def test_a_wide_frame_exports():
    X, y = hashed(600)
    frame = pd.DataFrame(X.toarray()).add_prefix("f")

    model = trees_of("xgboost").fit(frame, y)
    predictor = Predictor(to_onnx(model, frame, compact=True))
    assert len(predictor.signature.names) < 20
    np.testing.assert_allclose(predictor.predict_proba(frame), model.predict_proba(frame), atol=1e-6)

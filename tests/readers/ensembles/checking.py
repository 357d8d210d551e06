"""Hold a reading against its own library, on rows that probe each split where it stands in its tree."""

import warnings

import numpy as np
import pandas as pd

from treelr_export.model import evaluate
from treelr_export.model.columns import UNSEEN, Rows, decode, encode, positions
from treelr_export.readers.ensembles import read_ensemble

ZERO = float(np.float32(1e-35))
ODD = [np.nan, 0.0, -0.0, np.inf, -np.inf, 1e39, -1e39, ZERO, -ZERO, 1e-36, -1e-50, -0.5, -1.0, 3.7, 2.0**24, 2.0**31]


def as_rows(columns, X):
    table = pd.DataFrame(X)
    numeric, text = positions(columns)
    cells = table.iloc[:, text].astype(object).to_numpy()
    if text:  # through the labels, since a column with NaN would turn large integers into floats
        cells = np.column_stack([_spelled(table.iloc[:, column]) for column in text])
    return Rows(table.iloc[:, numeric].astype(float).to_numpy(), cells)


def _spelled(column):
    column = column.astype("category").cat
    return np.array([*map(str, column.categories), ""], object)[column.codes]


def probing_rows(scorer, X, limit=6000):
    """The rows of X, then copies of rows that reach each split, with its column on and beside each of its cuts."""
    forest, base = scorer.forest, encode(scorer.columns, as_rows(scorer.columns, X))
    row_at_leaf = np.zeros(forest.n_leaves, int)
    row_at_leaf[evaluate.leaves(forest, base)] = np.arange(len(base))[:, None]
    rng, probes = np.random.default_rng(0), []
    for node in np.flatnonzero(~forest.is_leaf):
        feature = forest.features[forest.feature[node]]
        if labels := scorer.columns[feature.column].categories:
            values = [np.nan, UNSEEN, *range(len(labels))]
        else:
            edges = np.array([*forest.thresholds_of(node), *feature.missing])
            with np.errstate(over="ignore"):
                near = [edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), edges.astype(np.float32)]
            values = [*np.unique(near), *ODD]
        probes += [(row_at_leaf[forest.first_leaf[node]], feature.column, value) for value in values]
    row, column, value = rng.permutation(np.array(probes).reshape(-1, 3))[:limit].T
    matrix = base[row.astype(int)]
    matrix[np.arange(len(matrix)), column.astype(int)] = value
    return decode(scorer.columns, np.vstack([base, matrix]))


def assert_exact(model, X, **options):
    """Returns the reading."""
    ensemble = read_ensemble(model, **options)
    scorer = ensemble.scorer
    rows = probing_rows(scorer, X)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("ignore", RuntimeWarning)  # the libraries' own casts overflow
        routed = rows[ensemble.can_apply(rows)]
        assert len(routed) >= len(X)
        leaves = evaluate.leaves(scorer.forest, encode(scorer.columns, routed))
        np.testing.assert_array_equal(scorer.forest.leaf_id[leaves], ensemble.apply(ensemble.native(routed)))
        if ensemble.needs_head is None:
            scored = rows[ensemble.can_predict(rows)]
            assert len(scored) >= len(X)
            assert_scores(scorer, scored, ensemble.predict(ensemble.native(scored)))
    return ensemble


def assert_scores(scorer, rows, expected):
    scores = evaluate.scores(scorer, encode(scorer.columns, rows))
    assert scores.shape == expected.shape
    np.testing.assert_allclose(scores, expected, rtol=0, atol=2e-6 * max(1, np.abs(expected).max()))


def assert_same_as_user(model, X, **options):
    """Also against the call that a user makes on their own table, which does not pass through `native`."""
    ensemble = assert_exact(model, X, **options)
    assert ensemble.needs_head is None
    expected = model.predict(X) if ensemble.scorer.classes is None else model.predict_proba(X)
    assert_scores(ensemble.scorer, as_rows(ensemble.scorer.columns, X), expected.reshape(len(X), -1))
    return ensemble

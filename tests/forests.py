"""Random forests and rows built directly, with every kind of split, for tests of the engines."""

import numpy as np

from treelr_export.model.columns import Column
from treelr_export.model.forest import Feature, Tree, build_forest
from treelr_export.model.link import IDENTITY
from treelr_export.model.scorer import Scorer

SPECIAL_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e300, -1e300, 5e-324, -5e-324]


def random_tree(rng, n_leaves, n_features, pool, *, width=1, sets=0.0, chain=False, first_output=0):
    n_nodes = 2 * n_leaves - 1
    left, right, leaves = np.full(n_nodes, -1), np.full(n_nodes, -1), [0]
    for child in range(1, n_nodes, 2):
        node = leaves.pop(-1 - rng.integers(min(2, len(leaves))) if chain else rng.integers(len(leaves)))
        left[node], right[node] = child, child + 1
        leaves += [child, child + 1]
    with_sets = [node for node in np.flatnonzero(left >= 0) if rng.random() < sets]
    return Tree(
        left=left,
        right=right,
        feature=rng.integers(n_features, size=n_nodes),
        threshold=rng.choice(pool, n_nodes),
        missing_right=rng.random(n_nodes) < 0.5,
        leaf_id=np.arange(n_nodes),
        values=rng.integers(-64, 64, (n_nodes, width)) / 256,  # sums of these are exact, so one wrong leaf shows
        first_output=first_output,
        sets={node: np.unique(rng.choice(pool, rng.integers(2, 40))) for node in with_sets},
    )


def random_scorer(
    seed, *, n_trees=20, n_leaves=30, n_columns=6, n_thresholds=50, width=1, n_runs=1, link=IDENTITY, **kinds
):
    rng = np.random.default_rng(seed)
    pool = np.concatenate([rng.normal(size=n_thresholds), [0.0, np.inf, -np.inf, -5e-324]])
    features = [Feature(column) for column in range(n_columns)]
    if seed % 2:
        features += [Feature(0, (-1e-35, 1e-35)), Feature(n_columns - 1, (-0.25, 0.5))]
    trees = [
        random_tree(rng, size, len(features), pool, width=width, first_output=width * (t % n_runs), **kinds)
        for t, size in enumerate([n_leaves, *rng.integers(1, n_leaves + 1, n_trees - 1)])
    ]
    bias = rng.integers(-8, 8, width * n_runs) / 8
    classes = tuple(range(max(2, len(bias)))) if link else None
    columns = tuple(Column(f"x{column}") for column in range(n_columns))
    return Scorer(columns, build_forest(features, trees), bias, link, classes, "float64")


def random_rows(scorer, n_rows, dtype, seed=0):
    """Values on and beside the thresholds, and special ones."""
    rng = np.random.default_rng(seed)
    with np.errstate(over="ignore"):
        thresholds = np.concatenate([scorer.forest.thresholds, [-1e-35, 1e-35, -0.25, 0.5]]).astype(dtype)
        near = np.concatenate(
            [thresholds, np.nextafter(thresholds, thresholds + 1), np.nextafter(thresholds, thresholds - 1)]
        )
        shape = n_rows, len(scorer.columns)
        return np.where(rng.random(shape) < 0.1, rng.choice(SPECIAL_VALUES, shape), rng.choice(near, shape)).astype(
            dtype
        )

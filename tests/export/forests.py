"""Hand-built models for the parity tests, which need no training library."""

import numpy as np

from treelr_export.model import evaluate
from treelr_export.model.columns import Column, encode
from treelr_export.model.forest import Feature, Tree, build_forest
from treelr_export.model.link import LOGISTIC
from treelr_export.model.scorer import Scorer
from treelr_export.readers.source import ReferenceOutput, Source


def full_tree(rng, depth, n_features, draw_thresholds):
    n_splits, nodes = 2**depth - 1, np.arange(2 ** (depth + 1) - 1)
    thresholds = [np.unique(draw_thresholds()) for _ in nodes]
    return Tree(
        left=np.where(nodes < n_splits, 2 * nodes + 1, -1),
        right=np.where(nodes < n_splits, 2 * nodes + 2, -1),
        feature=rng.integers(n_features, size=len(nodes)),
        threshold=np.array([some[0] for some in thresholds]),
        missing_right=rng.random(len(nodes)) < 0.5,
        leaf_id=nodes,
        values=rng.normal(size=(len(nodes), 1)) / 2,
        sets={node: some for node, some in enumerate(thresholds[:n_splits]) if len(some) > 1},
    )


def full_tree_classifier(seed=0, *, n_trees=8, depth=4, n_columns=5, dtype="float64"):
    """Complete trees with distinct thresholds and inexact leaf values, so a fault can be planted at a known depth."""
    rng = np.random.default_rng(seed)
    trees = [full_tree(rng, depth, n_columns, lambda: rng.normal(size=1)) for _ in range(n_trees)]
    forest = build_forest([Feature(i) for i in range(n_columns)], trees)
    return Scorer(tuple(Column(f"c{i}") for i in range(n_columns)), forest, np.zeros(1), LOGISTIC, (0, 1), dtype)


class Misread:
    """A model whose reference model computes `truth`, and which is converted to `reading`."""

    def __init__(self, truth, reading=None, *, scored=None, rounded=np.float64):
        self.truth, self.reading, self.scored, self.rounded = truth, reading or truth, scored, rounded

    def reference(self, rows):
        matrix = encode(self.truth.columns, rows)
        leaves = evaluate.leaves(self.truth.forest, matrix)
        scores = evaluate.scores(self.truth, matrix, leaves).astype(self.rounded)
        scored = self.scored(matrix) if self.scored else np.ones(len(rows), bool)
        return ReferenceOutput(scores, self.truth.forest.leaf_id[leaves], scored, scored)

    def _to_source(self):
        return Source(self.reading, self.reference, ("hand-built trees",), "the hand-built model")

"""Carry the trees' sums at about twice float32's precision, for links and weights that need it."""

import numpy as np

from treelr_export.model.forest import Forest
from treelr_export.model.link import Affine
from treelr_export.model.scorer import Scorer


def counts_votes(scorer: Scorer) -> bool:
    """Whether the probabilities are mostly counts of votes, as in a forest of fully grown trees.

    Many rows then tie exactly, with each other or with a threshold, and float32 sums would break the ties at random.
    """
    forest = scorer.forest
    averages = all(isinstance(step, Affine) or step in ("normalize", "complement") for step in scorer.link)
    if scorer.classes is None or forest.n_trees == 1 or not averages:
        return False
    return bool(np.mean(np.count_nonzero(forest.values, axis=1) <= 1) >= 0.5)


def split_values(forest: Forest) -> Forest:
    """Each margin becomes two whose sum it is.

    The first holds the values rounded to a grid so coarse that float32 adds them exactly; the second holds the rest.
    """
    largest_sum = np.maximum.reduceat(np.abs(forest.values).max(axis=1), forest.leaf_start[:-1]).sum()
    grid = 2.0 ** (int(np.frexp(largest_sum)[1]) - 23)
    coarse = np.round(forest.values / grid) * grid
    values = np.stack([coarse, forest.values - coarse], axis=2).reshape(forest.n_leaves, -1)
    return forest.with_values(values, 2 * forest.first_output)

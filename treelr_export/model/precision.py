"""Carry the trees' sums at about twice float32's precision, for links and weights that need it."""

from dataclasses import replace

import numpy as np

from treelr_export.model.arrays import Floats
from treelr_export.model.forest import Forest
from treelr_export.model.link import Affine
from treelr_export.model.scorer import NumberTerm, Scorer, Term


def widen(scorer: Scorer) -> Scorer:
    """Preserves the scores. Each margin becomes two, which the link's first step adds in float64.

    The first holds leaf values rounded to a grid so coarse that float32 sums them exactly; the second holds the rest.
    """
    pairs = Affine(np.repeat(np.eye(scorer.n_margins), 2, axis=0), np.zeros(scorer.n_margins))
    return replace(
        scorer,
        forest=split_values(scorer.forest),
        bias=_halved(scorer.bias),
        terms=tuple(_halved_term(term) for term in scorer.terms),
        link=(pairs, *scorer.link),
    )


def split_values(forest: Forest) -> Forest:
    """Each margin becomes two whose sum it is.

    The first holds the values rounded to a grid so coarse that float32 adds them exactly; the second holds the rest.
    """
    largest_sum = np.maximum.reduceat(np.abs(forest.values).max(axis=1), forest.leaf_start[:-1]).sum()
    grid = 2.0 ** (int(np.frexp(largest_sum)[1]) - 23)
    coarse = np.round(forest.values / grid) * grid
    values = np.stack([coarse, forest.values - coarse], axis=2).reshape(forest.n_leaves, -1)
    return forest.with_values(values, 2 * forest.first_output)


def _halved(weights: Floats) -> Floats:
    return np.repeat(weights / 2, 2, axis=-1)


def _halved_term(term: Term) -> Term:
    halved = replace(term, weights=_halved(term.weights), if_missing=_halved(term.if_missing))
    return halved if isinstance(halved, NumberTerm) else replace(halved, if_unseen=_halved(halved.if_unseen))

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.export.forests import full_tree, full_tree_classifier
from treelr_export.export.parity.edge_rows import EdgeRows, edge_rows
from treelr_export.model import evaluate
from treelr_export.model.columns import Column, encode
from treelr_export.model.forest import Feature, build_forest
from treelr_export.model.scorer import CategoryTerm, NumberTerm


def visits(forest, matrix):
    """Each split with each value that arrives at it, by a walk that shares nothing with the generator."""
    seen = set()
    for root in forest.tree_start[:-1]:
        node, rows = np.full(len(matrix), root), np.arange(len(matrix))
        while len(rows := rows[~forest.is_leaf[node[rows]]]):
            splits = node[rows]
            x = matrix[rows, np.array([f.column for f in forest.features])[forest.feature[splits]]]
            seen.update(zip(splits.tolist(), np.where(np.isnan(x), None, x).tolist(), strict=True))
            node[rows] = np.where(evaluate.goes_right(forest, splits, x), forest.right[splits], splits + 1)
    return seen


def tangled_scorer(seed):
    """Sets, a missing interval, a text column and many branches that no row can take."""
    rng = np.random.default_rng(seed)
    features = [Feature(0), Feature(0, (0.0, 1.0)), Feature(1), Feature(2)]
    pool = [-1.5, 0.0, 0.1, 1.0, 2.0, np.inf]
    trees = [full_tree(rng, 5, 4, lambda: rng.choice(pool, rng.choice([1, 1, 3]))) for _ in range(3)]
    columns = Column("a"), Column("b"), Column("t", ("x", "y", "z", "w"))
    return replace(full_tree_classifier(n_columns=3), columns=columns, forest=build_forest(features, trees))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", range(8))
def test_rows_reach_all_that_an_exhaustive_search_reaches(seed, dtype):
    scorer = tangled_scorer(seed)
    forest, thresholds = scorer.forest, np.array([-1.5, 0.0, 0.1, 1.0, 2.0, np.inf], dtype)
    near = [np.nextafter(thresholds, np.array(end, dtype)) for end in (-np.inf, np.inf)]
    near[0][1], near[1][1] = -(2.0**-126), 2.0**-126  # the neighbours of 0 that are not denormal in float32
    numbers = [np.nan, *np.unique(np.concatenate([thresholds, *near])).tolist()]
    everything = np.array(list(itertools.product(numbers, numbers, [np.nan, -1, 0, 1, 2, 3])))

    generator = EdgeRows(scorer, dtype)
    matrix = np.concatenate(list(generator.blocks()))
    reachable = np.unique(evaluate.leaves(forest, everything))
    assert np.array_equal(np.unique(evaluate.leaves(forest, matrix)), reachable)
    assert generator.coverage().is_complete
    assert generator.coverage().leaves == (len(reachable), len(reachable))

    def matters(split, x):
        if x is None:
            return True
        values = [-1, 0, 1, 2, 3] if forest.features[forest.feature[split]].column == 2 else numbers[1:]
        splits = [np.searchsorted(values, threshold, "right") for threshold in forest.thresholds_of(split)]
        return any(values.index(x) in (above - 1, above) for above in splits)

    assert {visit for visit in visits(forest, everything) if matters(*visit)} <= visits(forest, matrix)


def test_rows_are_the_same_every_time_and_fit_the_input_type():
    scorer = full_tree_classifier()
    first, second = edge_rows(scorer, "float32"), edge_rows(scorer, "float32")
    assert first.numbers.dtype == np.float32
    assert first.numbers.tobytes() == second.numbers.tobytes()
    assert np.isposinf(first.numbers).any(axis=0).all() and (first.numbers == 0).any(axis=0).all()


def test_one_row_serves_many_targets():
    generator = EdgeRows(full_tree_classifier(n_trees=30, depth=5, n_columns=30), "float64")
    n_rows = sum(map(len, generator.blocks()))
    coverage = generator.coverage()
    assert coverage.is_complete
    assert n_rows < (coverage.cut_sides[1] + coverage.missing_values[1]) / 2


def test_past_the_budget_the_coverage_is_measured():
    scorer = full_tree_classifier(n_trees=20, depth=8)
    generator = EdgeRows(scorer, "float64", max_rows=100)
    matrix = np.concatenate(list(generator.blocks()))
    coverage = generator.coverage()
    assert len(matrix) < 500 and not coverage.is_complete
    assert 0 < coverage.leaves[0] <= len(np.unique(evaluate.leaves(scorer.forest, matrix))) < coverage.leaves[1]


def test_every_category_is_tried_and_weighted_numbers_stay_plausible():
    scorer, one = full_tree_classifier(n_columns=2), np.ones(1)
    categories = tuple(f"user{i}" for i in range(3000))
    terms = (
        CategoryTerm(2, np.arange(3000.0), np.zeros((3000, 1)), one, one),
        NumberTerm(3, one * 1e-6, one * np.nan),  # a standardized time stamp
    )
    scorer = replace(scorer, columns=(*scorer.columns, Column("user", categories), Column("at")), terms=terms)
    scorer = replace(scorer, bias=one * -1700)
    rows = edge_rows(scorer)
    assert set(rows.text[:, 0]) == {*categories, "", "987654321"}
    assert not np.isinf(rows.numbers[:, 2]).any()
    scores = evaluate.scores(scorer, encode(scorer.columns, rows))[:, 1]
    assert np.mean((scores > 1e-3) & (scores < 1 - 1e-3)) > 0.9


def test_trees_of_one_leaf_need_no_targets():
    generator = EdgeRows(full_tree_classifier(depth=0), "float32")
    assert sum(map(len, generator.blocks())) > 0
    assert generator.coverage().leaves == (8, 8)

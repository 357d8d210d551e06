"""The evaluator is the specification of every engine, so its answers are pinned by hand."""

import math

import numpy as np
import pytest

from tests.model.trees import LEFT, RIGHT, scorer_of, stump
from treelr_export.model import evaluate
from treelr_export.model.forest import Feature
from treelr_export.model.link import LOGISTIC, ONE_VS_REST, PROBIT, SOFTMAX, Affine, Branches, Interpolate, Log
from treelr_export.model.scorer import CategoryTerm, NumberTerm

NAN, INF, TINY = math.nan, math.inf, 5e-324


def below(x):
    return math.nextafter(x, -INF)


def above(x):
    return math.nextafter(x, INF)


def assert_routes(scorer, left, right):
    rows = np.array([[x, 0.0] for x in [*left, *right]])
    assert evaluate.margins(scorer, rows)[:, 0].tolist() == [LEFT] * len(left) + [RIGHT] * len(right)


@pytest.mark.parametrize(
    "threshold, left, right",
    [
        (0.1, [-INF, below(0.1), 0.1], [above(0.1), float(np.float32(0.1)), INF]),
        (0.0, [-TINY, -0.0, 0.0], [TINY]),
        (-0.0, [-TINY, -0.0, 0.0], [TINY]),
        (-TINY, [-TINY], [-0.0, 0.0]),
        (INF, [-INF, 0.0, INF], []),
        (-INF, [-INF], [above(-INF), 0.0, INF]),
    ],
)
def test_a_value_goes_right_only_above_the_threshold(threshold, left, right):
    assert_routes(scorer_of(stump(threshold)), left, right)


@pytest.mark.parametrize("threshold", [-INF, 0.0, INF])
def test_nan_takes_the_default_direction_whatever_the_threshold(threshold):
    assert_routes(scorer_of(stump(threshold, missing_right=False)), [NAN], [])
    assert_routes(scorer_of(stump(threshold, missing_right=True)), [], [NAN])


def test_the_missing_interval_includes_both_ends_and_nothing_more():
    scorer = scorer_of(stump(5.0, missing_right=True), features=[Feature(0, (-1.0, 1.0))])
    assert_routes(scorer, [-INF, below(-1.0), above(1.0)], [NAN, -1.0, 0.0, 1.0])


def test_a_set_sends_right_the_values_above_an_odd_number_of_thresholds():
    scorer = scorer_of(stump(sets={0: np.array([1.0, 2.0, 4.0])}))
    assert_routes(scorer, [NAN, -INF, 1.0, above(2.0), 4.0], [above(1.0), 2.0, above(4.0), INF])


def test_an_empty_set_sends_only_missing_values_right():
    assert_routes(scorer_of(stump(sets={0: np.array([])}, missing_right=True)), [-INF, 1.0, INF], [NAN])


def test_each_tree_reads_its_features_column_and_adds_to_its_margin():
    trees = stump(), stump(values=(10, 20), feature=1, first_output=1)
    scorer = scorer_of(*trees, features=[Feature(1), Feature(0)], bias=(0.25, 0.5))
    rows = np.array([[0.0, 1.0], [1.0, 0.0]])
    assert evaluate.leaves(scorer.forest, rows).tolist() == [[1, 2], [0, 3]]
    assert evaluate.margins(scorer, rows).tolist() == [[2.25, 10.5], [1.25, 20.5]]


def test_a_number_term_clips_its_column_and_has_a_weight_for_missing_values():
    term = NumberTerm(1, np.array([2.0]), np.array([100.0]), missing=(0.0, 0.0), bounds=(-1.0, 3.0))
    rows = np.array([[0.0, x] for x in [-INF, 0.5, INF, NAN, -0.0]])
    margins = evaluate.margins(scorer_of(stump(), terms=(term,)), rows)
    assert (margins[:, 0] - LEFT).tolist() == [-2, 1, 6, 100, 100]


def test_a_category_term_tells_known_unseen_and_missing_values_apart():
    term = CategoryTerm(0, np.array([0.0, 7.0]), np.array([[1.0], [2.0]]), np.array([3.0]), np.array([4.0]))
    x = np.array([0.0, -0.0, 7.0, below(7.0), above(7.0), -INF, INF, NAN])
    assert evaluate.term_margins(term, x)[:, 0].tolist() == [1, 1, 2, 3, 3, 3, 3, 4]


@pytest.mark.parametrize(
    "link, margins, expected",
    [
        (LOGISTIC, [math.log(3)], [0.25, 0.75]),
        (PROBIT, [1.959963984540054], [0.025, 0.975]),
        (SOFTMAX, [1000, 1000 + math.log(3)], [0.25, 0.75]),
        (ONE_VS_REST, [0, math.log(3)], [0.4, 0.6]),
        (("normalize",), [0, 0], [0.5, 0.5]),
        (("softplus",), [0, 1000], [math.log(2), 1000]),
        (("signed_square",), [-3, 2], [-9, 4]),
        (("standardize",), [6, 4], [3]),
        ((Affine(np.array([[1.0], [10.0]]), np.array([0.5])),), [2, 3], [32.5]),
        ((Interpolate((np.array([0, 2]),) * 3, (np.array([10, 20]),) * 3),), [-1, 1, 3], [10, 15, 20]),
        ((Log(1.0, math.e**2),), [0, math.e, 100], [0, 1, 2]),
        ((Branches((1, 2), (("exp",), ("normalize",))),), [0, 1, 3], [1, 0.25, 0.75]),
    ],
)
def test_links_give_the_values_worked_out_by_hand(link, margins, expected):
    np.testing.assert_allclose(evaluate.apply_link(link, np.array([margins], float)), [expected], rtol=1e-12)

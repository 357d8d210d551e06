import numpy as np

from treelr_export.model.evaluate import term_margins
from treelr_export.model.scorer import CategoryTerm, NumberTerm


def two_margins(weights):
    return weights @ np.array([[2.0, -1.0]])


def test_mapping_a_number_term_changes_its_weights_and_nothing_else():
    term = NumberTerm(3, np.array([5.0]), np.array([7.0]), missing=(0.0, 0.0), bounds=(-1.0, 2.0)).map(two_margins)
    assert term.column == 3
    assert term_margins(term, np.array([1.0, 9.0, 0.0])).tolist() == [[10, -5], [20, -10], [14, -7]]


def test_mapping_a_category_term_reaches_the_unseen_and_missing_weights():
    term = CategoryTerm(3, np.array([8.0]), np.array([[1.0]]), np.array([2.0]), np.array([3.0])).map(two_margins)
    assert term.column == 3
    assert term_margins(term, np.array([8.0, 9.0, np.nan])).tolist() == [[2, -1], [4, -2], [6, -3]]

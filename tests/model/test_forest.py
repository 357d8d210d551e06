from dataclasses import replace

import numpy as np
import pytest

from tests.model.trees import FEATURES, scorer_of, stump
from treelr_export.errors import TreeLRError
from treelr_export.model import evaluate
from treelr_export.model.forest import Feature, build_forest, concat


def test_leaf_index_maps_each_trees_leaf_ids_to_rows_of_values():
    forest = build_forest(FEATURES, [stump(leaf_ids=(5, 2)), stump(leaf_ids=(0, 1))])
    assert forest.leaf_id_start.tolist() == [0, 6, 8]
    assert forest.leaf_index(np.array([[5, 1], [2, 0]])).tolist() == [[0, 3], [1, 2]]


def test_concat_merges_equal_features_and_pads_narrow_trees_on_the_correct_side():
    narrow = build_forest([Feature(1)], [stump(values=(1, 2)), stump(values=(10, 20), first_output=2)])
    wide = build_forest(FEATURES, [stump(values=([100, 200], [300, 400]), first_output=1)])
    forest = concat([narrow, wide], n_margins=3)
    assert forest.features == (Feature(1), Feature(0))
    scorer = replace(scorer_of(stump(), bias=(0.0, 0.0, 0.0)), forest=forest)
    assert evaluate.margins(scorer, np.array([[0.0, 1.0], [1.0, 0.0]])).tolist() == [[2, 100, 220], [1, 300, 410]]


def test_concat_keeps_sets_and_leaf_ids():
    with_set = build_forest(FEATURES, [stump(sets={0: np.array([1.0, 2.0])}, leaf_ids=(8, 7))])
    forest = concat([build_forest(FEATURES, [stump()]), with_set], n_margins=1)
    assert forest.thresholds_of(3).tolist() == [1, 2]
    assert forest.leaf_id.tolist() == [1, 2, 8, 7]


@pytest.mark.parametrize(
    "tree, message",
    [
        (replace(stump(), right=np.array([3, -1, -1])), "points outside its tree"),
        (replace(stump(), right=np.array([1, -1, -1])), "point to the same node"),
        (replace(stump(), right=np.array([2])), "differ in length"),
        (stump(feature=2), "a feature outside the model's 2"),
        (stump(np.nan), "not a number"),
        (stump(values=(0, np.inf)), "not a number"),
    ],
)
def test_a_damaged_tree_is_refused(tree, message):
    with pytest.raises(TreeLRError, match=message):
        build_forest(FEATURES, [tree])

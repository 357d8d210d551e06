from dataclasses import replace

import numpy as np

from tests.model.trees import scorer_of, stump
from treelr_export.model import evaluate
from treelr_export.model.forest import Tree
from treelr_export.model.prune import prune

ROWS = np.array([[0.0, 0.0], [1.0, 0.0], [1.0, 1.0]])


def test_a_constant_tree_moves_into_the_bias_of_its_margin():
    scorer = scorer_of(stump(values=(5, 5), first_output=1), stump(), bias=(0.25, 0.5))
    pruned = prune(scorer)
    assert pruned.forest.n_trees == 1
    assert pruned.bias.tolist() == [0.25, 5.5]
    assert scorer.bias.tolist() == [0.25, 0.5]
    assert evaluate.margins(pruned, ROWS).tolist() == [[1.25, 5.5], [2.25, 5.5], [2.25, 5.5]]


def test_one_tree_stays_when_all_are_constant():
    pruned = prune(scorer_of(stump(values=(3, 3)), stump(values=(4, 4))))
    assert pruned.forest.n_nodes == 1
    assert evaluate.margins(pruned, ROWS).tolist() == [[7], [7], [7]]


def test_a_split_stays_if_its_leaves_differ_in_any_margin():
    scorer = scorer_of(stump(values=([1, 2], [1, np.nextafter(2, 3)])), bias=(0.0, 0.0))
    assert prune(scorer) is scorer


def test_an_inner_split_goes_only_if_every_leaf_under_it_is_equal():
    tree = Tree(
        left=np.array([1, -1, 3, -1, -1]),
        right=np.array([2, -1, 4, -1, -1]),
        feature=np.array([0, 0, 1, 0, 0]),
        threshold=np.full(5, 0.5),
        missing_right=np.zeros(5, bool),
        leaf_id=np.arange(5),
        values=np.c_[[0, 1, 0, 2, 2]],
    )
    pruned = prune(scorer_of(tree))
    assert pruned.forest.n_nodes == 3
    assert evaluate.margins(pruned, ROWS).tolist() == [[1], [2], [2]]
    assert prune(scorer_of(replace(tree, values=np.c_[[0, 1, 0, 1, 2]]))).forest.n_nodes == 5

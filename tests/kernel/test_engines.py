import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.forests import random_rows, random_scorer, random_tree, symmetric_tree
from treelr_export.kernel import format as fmt
from treelr_export.kernel.jit import host_isas
from treelr_export.kernel.leaf_finder import leaf_finder
from treelr_export.kernel.packing import engines_of, forcing, pack
from treelr_export.kernel.runtime import Kernel
from treelr_export.model import evaluate
from treelr_export.model.link import LOGISTIC, SOFTMAX

SHAPES = {
    "one leaf": dict(n_trees=3, n_leaves=1),
    "stumps": dict(n_trees=40, n_leaves=2, n_columns=1),
    "small trees": dict(n_trees=300, n_leaves=16, n_columns=3),
    "every size": dict(n_trees=140, n_leaves=256, n_columns=23),
    "many thresholds": dict(n_trees=30, n_leaves=200, n_columns=2, n_thresholds=3000),
    "many features": dict(n_trees=30, n_leaves=40, n_columns=100),
    "more features than lanes hold": dict(n_trees=60, n_leaves=40, n_columns=400),
    "large trees": dict(n_trees=3, n_leaves=3000),
    "chains": dict(n_trees=3, n_leaves=1500, chain=True),
    "sets": dict(sets=0.5, n_thresholds=20),
    "large sets": dict(sets=0.5, n_thresholds=2000, n_columns=2),
    "classes": dict(width=26),
    "a class a tree": dict(n_runs=5),
    "folds": dict(n_runs=3, width=3, sets=0.1),
    "symmetric trees": dict(n_trees=90, n_leaves=255, make=symmetric_tree),
    "small symmetric trees": dict(n_trees=90, n_leaves=15, n_runs=2, width=2, make=symmetric_tree),
}
every_isa = pytest.mark.parametrize("isa", host_isas(), ids=lambda isa: isa.name)


def tables_of(scorer, dtype, **options):
    return pack(scorer.forest, scorer.bias, n_columns=len(scorer.columns), dtype=dtype, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed, shape", list(enumerate(SHAPES)))
def test_every_engine_on_every_cpu_path_gives_the_evaluators_margins_exactly(seed, shape, dtype):
    scorer = random_scorer(seed + (dtype == "float32"), **SHAPES[shape])
    rows, tables = random_rows(scorer, 700, dtype), tables_of(scorer, dtype)
    expected = evaluate.margins(scorer, rows.astype(float))
    for isa in host_isas():
        for engine in engines_of(tables):
            kernel = Kernel(forcing(tables, engine), dtype, isa)
            for n_rows in (isa.vector_bytes, len(rows)):  # the block engine routes one word in its own way
                scores = kernel.scores(rows[:n_rows])
                np.testing.assert_array_equal(scores, expected[:n_rows], err_msg=f"{engine} on {isa.name}")


def test_trees_that_repeat_a_few_tests_are_packed_as_full_symmetric_trees():
    def parents(make):
        tables = tables_of(random_scorer(0, n_trees=1, n_leaves=31, make=make), "float32")
        return (fmt.TREES.section_of(tables, "steps") & 255).tolist()

    assert parents(symmetric_tree) == [leaf & leaf - 1 for leaf in range(32)] != parents(random_tree)


@every_isa
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_score_depends_on_neither_batch_size_nor_memory_layout(isa, dtype):
    scorer = random_scorer(1)
    rows = random_rows(scorer, 1100, dtype)
    expected, kernel = evaluate.margins(scorer, rows.astype(float)), Kernel(tables_of(scorer, dtype), dtype, isa)
    for n_rows in [*range(70), 127, 128, 129, 255, 257, 511, 512, 513, 1025]:
        np.testing.assert_array_equal(kernel.try_scores(rows[:n_rows]), expected[:n_rows])
    np.testing.assert_array_equal(kernel.try_scores(np.asfortranarray(rows)), expected)
    np.testing.assert_array_equal(kernel.try_scores(rows[::-1]), expected[::-1])
    np.testing.assert_array_equal(kernel.try_scores(np.repeat(rows, 2, axis=1)[::2, ::2]), expected[::2])


@every_isa
@pytest.mark.parametrize("link, code, width", [(LOGISTIC, fmt.LOGISTIC, 1), (SOFTMAX, fmt.SOFTMAX, 3)])
def test_links_keep_their_relative_precision_in_the_tails(isa, link, code, width):
    scorer = random_scorer(0, n_trees=1, n_leaves=1, n_columns=1, width=width)
    offsets = np.random.default_rng(0).integers(-2500, 2500, (3000, width)) / 64
    offsets[:4, 0] = np.nan, 1e30, -1e30, -200
    tables = pack(scorer.forest, scorer.bias, n_columns=1 + width, dtype="float64", link=code, offsets=True)
    margins = offsets + scorer.bias + scorer.forest.values[0]
    expected = evaluate.apply_link(SOFTMAX, np.c_[0 * margins, margins] if link == LOGISTIC else margins)
    scores = Kernel(tables, "float64", isa).scores(np.c_[np.zeros(len(offsets)), offsets])
    np.testing.assert_allclose(scores, expected, rtol=1e-6, atol=1e-37)


def test_try_scores_declines_anything_but_an_array_of_the_models_dtype_and_width():
    scorer = random_scorer(0)
    kernel, rows = Kernel(tables_of(scorer, "float32"), "float32"), random_rows(scorer, 3, "float32")
    for other in (None, rows.tolist(), rows[0], rows[:, 1:], rows.astype("f8"), rows.astype(">f4"), np.ma.array(rows)):
        assert kernel.try_scores(other) is None
    filled = np.empty((3, 1), np.float32)
    kernel.fill(rows, filled)
    np.testing.assert_array_equal(kernel.try_scores(pickle.loads(pickle.dumps(rows))), filled)


def test_threads_share_one_kernel():
    scorer = random_scorer(3, n_trees=100)
    rows, kernel = random_rows(scorer, 3000, "float32"), Kernel(tables_of(scorer, "float32"), "float32")
    expected = evaluate.margins(scorer, rows.astype(float))
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda n: np.array_equal(kernel.try_scores(rows[n:]), expected[n:]), range(0, 3000, 7)))


def test_leaves_from_the_kernel_are_the_evaluators():
    scorer = random_scorer(1, n_leaves=600, sets=0.1)
    rows = random_rows(scorer, 600, "float64")
    np.testing.assert_array_equal(leaf_finder(scorer.forest, 6)(rows), evaluate.leaves(scorer.forest, rows))

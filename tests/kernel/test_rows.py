"""Look-ups, terms and links in the kernel, against the NumPy evaluator."""

import ctypes
import mmap
import sys

import numpy as np
import pyarrow as pa
import pytest

from tests.forests import category_finder, random_click_model, score_columns
from treelr_export.graph.operator import Core
from treelr_export.kernel.jit import host_isas
from treelr_export.kernel.runtime import Kernel
from treelr_export.model import evaluate
from treelr_export.model import link as links
from treelr_export.model.columns import decode
from treelr_export.model.row_plan import inputs_of, plan_rows

every_isa = pytest.mark.parametrize("isa", host_isas(), ids=lambda isa: isa.name)


def kernel_of(scorer, dtype="float32", isa=None, **options):
    plan = plan_rows(scorer, inputs_of(scorer.columns, int_ids=False))
    return Kernel(Core(plan, scorer.link, dtype, **options).tables(), dtype, isa)


@every_isa
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "width, link", [(1, links.LOGISTIC), (1, links.PROBIT), (3, links.SOFTMAX), (3, links.ONE_VS_REST), (2, ("exp",))]
)
def test_a_whole_row_scores_as_the_evaluator_does_at_any_batch_size(isa, dtype, width, link):
    scorer, matrix = random_click_model(width, width=width, link=link)
    kernel, rows, expected = (
        kernel_of(scorer, dtype, isa),
        decode(scorer.columns, matrix),
        evaluate.scores(scorer, matrix),
    )
    for n_rows in (0, 1, 7, 33, len(rows)):
        np.testing.assert_allclose(score_columns(kernel, rows[:n_rows]), expected[:n_rows], rtol=1e-5)


@every_isa
def test_a_category_never_matches_another(isa):
    """Texts that share a length, a start, an end or all but one byte, of which every other one is a category."""
    texts = {"a" * length + end for length in range(40) for end in ("", "\0", "\0\0", "b", "é")}
    texts |= {"a" * at + "b" + "a" * (length - at) for length in range(40) for at in range(length)}
    texts |= {f"{number:0{digits}}" for digits in (1, 8, 9, 17) for number in range(20_000)}
    texts = sorted(texts - {""})
    scorer = category_finder(texts[::2])
    found = score_columns(kernel_of(scorer, isa=isa), decode(scorer.columns, np.zeros((0, 1))), [[*texts, ""]])
    assert found[:, 0].tolist() == [-1 if index % 2 else index // 2 for index in range(len(texts))] + [-2]


@pytest.mark.skipif(sys.platform != "linux", reason="it calls mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_text_beside_unreadable_memory_is_read_within_its_page(at_end):
    memory, page = mmap.mmap(-1, 3 * mmap.PAGESIZE), mmap.PAGESIZE
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    memory[:] = b"x" * len(memory)
    for guard in (start, start + 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0) == 0
    scorer = category_finder(["x" * length for length in range(1, 20)])
    kernel, no_rows = kernel_of(scorer), decode(scorer.columns, np.zeros((0, 1)))
    for length in range(20):
        data = pa.foreign_buffer(start + (2 * page - length if at_end else page), length)
        column = pa.Array.from_buffers(pa.string(), 1, [None, pa.py_buffer(np.int32([0, length])), data])
        assert score_columns(kernel, no_rows, [column.__arrow_c_array__()], 1)[0, 0] == (length - 1 if length else -2)


def test_margins_follow_the_scores():
    scorer, matrix = random_click_model(0, link=links.LOGISTIC)
    found = score_columns(kernel_of(scorer, margins=True, wide=True), decode(scorer.columns, matrix))
    np.testing.assert_allclose(
        found, np.c_[evaluate.scores(scorer, matrix), evaluate.margins(scorer, matrix)], 1e-6, 1e-7
    )


def test_the_array_entry_declines_a_model_that_reads_text():
    scorer, _ = random_click_model(0)
    kernel = kernel_of(scorer)
    assert kernel.try_scores(np.zeros((1, kernel.widths["X"]), np.float32)) is None

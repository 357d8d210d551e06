import numpy as np
import pytest

from treelr_export.model.columns import Rows
from treelr_export.training.online import row_history
from treelr_export.training.online.row_history import RowHistory, row_hashes


def log(seed, n_rows, n_values=10**6, click_rate=0.1, values=None):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, n_values, n_rows) if values is None else values
    rows = Rows(values[:, None].astype(float), np.empty((n_rows, 0), object))
    return row_hashes(rows, (rng.random(n_rows) < click_rate).astype(int))


def history_of(*tables):
    history = RowHistory()
    for table in tables:
        history = history.extended(table, history.known(table))
    return history


@pytest.mark.parametrize("n_values", [1, 3, 10**6])
def test_learned_rows_are_found_however_the_tables_are_cut(n_values):
    a, b, new = (log(seed, 3000, n_values) for seed in range(3))
    history = history_of(a, b)
    for parts in (
        [a],
        [b, a],
        [a, new],
        [new, a],
        [a[:700]],
        [a[900:1700]],
        [b[2000:], new],
        [a[2500:], b[:500]],
    ):
        expected = np.concatenate([np.full(len(part), part is not new) for part in parts])
        assert np.array_equal(history.known(np.concatenate(parts)), expected)


def test_learned_rows_are_found_around_a_row_that_arrived_late():
    a = log(0, 3000)
    known = history_of(a).known(np.insert(a, 1500, log(1, 1)))
    assert np.flatnonzero(~known).tolist() == [1500]


@pytest.mark.parametrize(("n_values", "click_rate"), [(1, 0.5), (1, 0.002), (2, 0.02), (20, 0.1)])
def test_a_log_with_few_distinct_rows_is_not_taken_for_a_repeat(n_values, click_rate):
    history = history_of(*(log(seed, 4000, n_values, click_rate) for seed in range(5)))
    for seed in range(5, 15):
        assert not history.known(log(seed, 4000, n_values, click_rate)).any()


def test_the_same_ads_in_the_same_order_with_other_clicks_are_new():
    days = [log(seed, 5000, click_rate=0.003, values=np.arange(5000)) for seed in range(6)]
    assert not any(history_of(*days[:n]).known(days[n]).any() for n in range(1, 6))


def test_the_history_is_bounded_and_still_knows_older_tables(monkeypatch):
    monkeypatch.setattr(row_history, "RECENT_ROWS", 1000)
    large, small, new = log(0, 40_000), log(1, 500), log(2, 300)
    history = history_of(large, small, log(3, 2000))
    assert len(history.recent) == 1000 and history.known(small).all()
    assert np.array_equal(history.known(np.concatenate([new, large, new])), np.repeat([0, 1, 0], [300, 40_000, 300]))

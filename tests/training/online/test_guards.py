import numpy as np
import pytest
from scipy.special import expit

from treelr_export.training.metrics import measure
from treelr_export.training.online.guards import Tally
from treelr_export.training.online.head import OnlineScores


def stream(seed, *, n_rows=6000, base=-1.5, shift=0.0, slope=1.0):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=n_rows) * 0.8
    return (rng.random(n_rows) < expit(base + shift + slope * signal)).astype(int), expit(base + signal)


def tally(y, old, weights=None, block=700):
    weights, p, total = np.ones(len(y)) if weights is None else weights, np.column_stack([1 - old, old]), Tally(2)
    for start in range(0, len(y), block):
        rows = slice(start, start + block)
        total.add(y[rows], weights[rows], OnlineScores(p[rows], p[rows], p[rows]))
    return total


@pytest.mark.parametrize("n_rows", [10, 150, 1000, 20_000])
@pytest.mark.parametrize("base", [-5, -1.5, 1])
def test_ordinary_drift_is_not_refused(n_rows, base):
    for seed, (shift, slope) in enumerate([(0, 1), (-0.8, 1), (1, 1), (0, 0.5), (0.3, 2)] * 4):
        assert tally(*stream(seed, n_rows=n_rows, base=base, shift=shift, slope=slope)).fault() is None


@pytest.mark.parametrize(("start", "stop"), [(2000, 3000), (5500, 6000)])
def test_a_stall_is_located_whatever_the_blocks(start, stop):
    y, p = stream(0)
    y[start:stop], y[start - 1], y[stop : stop + 9] = 0, 1, 1
    for block in (7, 700, 6000):
        assert f"collapsed in rows {start + 1:,} to {stop:,}" in tally(y, p, block=block).fault()


def test_labels_that_do_not_belong_to_their_rows_are_refused():
    y, p = stream(0, base=0)
    assert "no better than chance" in tally(np.random.default_rng(0).permutation(y), p).fault()
    assert "ranks these rows backwards" in tally(1 - y, p).fault()


def test_down_sampling_must_be_declared_and_is_then_weighted_back():
    y, p = stream(0, n_rows=50_000, base=-3)
    kept = (y == 1) | (np.random.default_rng(0).random(len(y)) < 0.05)
    y, p, weights = y[kept], p[kept], np.where(y[kept], 1.0, 20)
    assert "--negative-rate" in tally(y, p).fault()
    declared, whole = tally(y, p, weights), measure(y, p, weights)
    actual = declared.metrics()[0]
    assert declared.fault() is None
    assert (actual.ne, actual.calibration) == pytest.approx((whole.ne, whole.calibration))

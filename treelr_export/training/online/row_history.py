"""Recognise rows that were learned before, in whatever file they come again.

One row proves nothing, since a click log repeats rows all the time. What is recognised is a *run*: consecutive rows
that equal consecutive learned rows, labels included, and that are too many to do so by chance.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pandas as pd

from treelr_export.model.arrays import Array, Bools, Ints, offsets
from treelr_export.model.columns import Rows

RECENT_ROWS = 1_000_000  # remembered one by one
SEGMENT_ROWS = 16_384  # older rows are remembered by one hash for this many
_MAX_SEGMENTS = 100_000
_MAX_TABLES = 10_000

_SEED_ROWS = (4, 32, 256, 2048)  # a run is found from a window of one of these sizes that was learned exactly once
_MIN_BITS = 40  # of information, in a run that starts and ends where a table does
_MIN_LABEL_CHANGES = 32  # in any other run; columns can repeat in a fixed order, but labels do not
_MIN_SEGMENT_LABEL_CHANGES = 6
_MIN_TABLE_ROWS = 32  # a smaller table counts as a repeat only of the very last one
_MIN_DISTINCT_ROWS = 256  # for a table to be recognised in another order
_SEARCH_ROWS = 1 << 21  # searched at once

_MULTIPLIER = 0x9E3779B97F4A7C15
_LABEL_MASK = np.uint32(0xFF)


def row_hashes(rows: Rows, y: Ints) -> Array:
    """A uint32 for each row, from the values that the model reads. The low byte is the label's. These are stored."""
    with np.errstate(over="ignore"):
        numbers = rows.numbers.astype(np.float32) + np.float32(0)
    bits = np.where(np.isnan(numbers), np.uint32(0xFFFFFFFF), numbers.view(np.uint32))
    hashes = np.ones(len(rows), np.uint64)
    for values in (*bits.T, *map(_text_hashes, rows.text.T)):
        hashes = (hashes ^ values) * np.uint64(_MULTIPLIER)
        hashes ^= hashes >> np.uint64(32)
    return np.asarray(hashes.astype(np.uint32) & ~_LABEL_MASK | y.astype(np.uint32) & _LABEL_MASK)


def _text_hashes(texts: Array) -> Array:
    """Without what saving a table again may change in a category that the model does not know, as `007` to `7.0`."""
    codes, uniques = pd.factorize(texts)
    plain = [text.lower().removesuffix(".0").lstrip("0") or text[:1] for text in uniques.tolist()]
    return np.asarray(pd.util.hash_array(np.array(plain, object), categorize=False)[codes])


class _Windows:
    """A polynomial hash of any range of rows, in constant time."""

    def __init__(self, hashes: Array) -> None:
        self.n_rows = len(hashes)
        powers, self._inverses = (
            np.cumprod(np.full(self.n_rows + 1, factor, np.uint64))
            for factor in (_MULTIPLIER, pow(_MULTIPLIER, -1, 1 << 64))
        )
        self._sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(powers[:-1] * hashes)])
        self._changes = offsets(np.diff(hashes & _LABEL_MASK, append=np.uint32(0)) != 0)

    def at(self, start: Ints, stop: Ints) -> Array:
        return np.asarray((self._sums[stop] - self._sums[start]) * self._inverses[start])

    def of_size(self, size: int) -> Array:
        return np.asarray((self._sums[size:] - self._sums[:-size]) * self._inverses[:-size])

    def label_changes(self, start: Ints, stop: Ints) -> Ints:
        return np.asarray(self._changes[np.maximum(stop - 1, start)] - self._changes[start])


@dataclass(frozen=True, eq=False)
class RowHistory:
    """Hashes of learned rows, oldest first. They take about 5 MB at most."""

    recent: Array = field(default_factory=lambda: np.zeros(0, np.uint32))  # `row_hashes`
    starts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # of each update in `recent`
    segments: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    tables: Array = field(default_factory=lambda: np.zeros(0, np.uint64))  # one hash for all the rows of an update

    def known(self, hashes: Array) -> Bools:
        """Which rows of a table have been learned."""
        tables = self.tables if len(hashes) >= _MIN_TABLE_ROWS else self.tables[-1:]
        known = np.full(len(hashes), _table_hash(hashes) in tables)
        if known.all() or not len(self.recent):
            return known
        for first in range(0, len(hashes), _SEARCH_ROWS):
            part = slice(max(first - SEGMENT_ROWS, 0), first + _SEARCH_ROWS)
            windows = _Windows(hashes[part])
            starts = np.flatnonzero(pd.Index(np.unique(self.segments)).get_indexer(windows.of_size(SEGMENT_ROWS)) >= 0)
            ranges = np.hstack([[starts, starts + SEGMENT_ROWS], self._recent_runs(hashes[part], windows)])
            opened, closed = (np.bincount(ends, minlength=windows.n_rows + 1) for ends in ranges)
            known[part] |= np.cumsum(opened - closed)[:-1] > 0
        return known

    def extended(self, hashes: Array, known: Bools) -> "RowHistory":
        """The history after an update from a table, of which the `known` rows are in it already."""
        new = hashes[~known]
        recent = np.concatenate([self.recent, new[-RECENT_ROWS:]])[-RECENT_ROWS:]
        starts = np.append(self.starts, len(self.recent)) - (len(self.recent) + len(new) - len(recent))
        segments = [self.segments]
        for stop in range(SEGMENT_ROWS, len(new) + SEGMENT_ROWS, SEGMENT_ROWS) if len(new) >= SEGMENT_ROWS else ():
            windows = _Windows(new[:stop][-SEGMENT_ROWS:])  # the last one overlaps the one before
            whole = np.array([0]), np.array([SEGMENT_ROWS])
            segments.append(windows.at(*whole)[windows.label_changes(*whole) >= _MIN_SEGMENT_LABEL_CHANGES])
        tables = np.append(self.tables, _table_hash(hashes))[-_MAX_TABLES:]
        return RowHistory(recent, starts[starts >= 0][-_MAX_TABLES:], np.concatenate(segments)[-_MAX_SEGMENTS:], tables)

    def _recent_runs(self, hashes: Array, windows: _Windows) -> Ints:
        """(2, n_runs): the start and stop of each range of `hashes` that repeats recent rows."""
        start, stop, shift = _runs(windows, _Windows(self.recent))
        # Chance can carry a run a little past the end of an update, so what lies past one is judged separately.
        bounds = np.concatenate([[-(1 << 40)], self.starts, [len(self.recent), 1 << 40]])
        first = np.where(start == 0, start, bounds[np.searchsorted(bounds, start + shift)] - shift)
        last = np.where(stop == len(hashes), stop, bounds[np.searchsorted(bounds, stop + shift, "right") - 1] - shift)
        first, last = np.clip(first, start, stop), np.clip(last, start, stop)
        counts = pd.Series(self.recent).value_counts().reindex(hashes, fill_value=1).to_numpy()
        bits = np.concatenate([[0], np.cumsum(np.log2(len(self.recent) / counts))])
        whole = np.stack([first, last])[:, bits[last] - bits[first] >= _MIN_BITS]
        parts = np.hstack([[start, first], [first, np.maximum(first, last)], [last, stop]])
        parts = parts[:, windows.label_changes(*parts) >= _MIN_LABEL_CHANGES]
        return np.hstack([whole, parts])


def copied_files(hashes: Array, starts: Sequence[int]) -> Bools:
    """Which rows are in a file that repeats an earlier one, as `a.csv.gz` does `a.csv`. Files begin at `starts`."""
    copied, seen = np.zeros(len(hashes), np.bool_), set()
    for start, stop in pairwise([*starts, len(hashes)]) if len(starts) > 1 else ():
        table = _table_hash(hashes[start:stop])
        copied[start:stop] = table in seen and len(np.unique(hashes[start:stop])) >= _MIN_TABLE_ROWS
        seen.add(table)
    return copied


def _runs(new: _Windows, old: _Windows) -> tuple[Ints, Ints, Ints]:
    """The longest ranges of new rows that equal old ones: start, stop, and what to add for the old rows' positions."""
    seeds = []
    for size in _SEED_ROWS:
        unique = pd.Series(old.of_size(size)).drop_duplicates(keep=False)
        matches = pd.Index(unique).get_indexer(new.of_size(size))
        positions = np.flatnonzero(matches >= 0)
        shifts = unique.index.to_numpy()[matches[positions]] - positions
        continues = np.zeros(len(positions), np.bool_)
        continues[1:] = (np.diff(shifts) == 0) & (np.diff(positions) <= size)
        seeds.append(np.stack([positions, shifts])[:, ~continues])
    start, shift = np.hstack(seeds)
    stop = start.copy()
    lowest, highest = np.maximum(0, -shift), np.minimum(new.n_rows, old.n_rows - shift)
    for power in reversed(range(min(new.n_rows, old.n_rows).bit_length())):
        earlier, later = np.maximum(start - (1 << power), lowest), np.minimum(stop + (1 << power), highest)
        start = np.where(new.at(earlier, start) == old.at(earlier + shift, start + shift), earlier, start)
        stop = np.where(new.at(stop, later) == old.at(stop + shift, later + shift), later, stop)
    return start, stop, shift


def _table_hash(hashes: Array) -> np.uint64:
    """The same for the rows in any order, unless they are so alike that other rows could have the same counts."""
    ordered = np.sort(hashes)
    if np.count_nonzero(ordered[1:] != ordered[:-1]) >= _MIN_DISTINCT_ROWS:
        hashes = ordered
    return np.uint64(int.from_bytes(hashlib.blake2b(hashes.astype("<u4", copy=False).data, digest_size=8).digest()))

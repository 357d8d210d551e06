"""Rows made to find a wrong export: at every leaf, on both sides of every cut, with every label and odd value."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from treelr_export.export.parity.bounds import Bounds
from treelr_export.export.parity.grid import ODD, PLAIN, beside, build_grid, interval_ends, terms_by_column
from treelr_export.export.parity.reach import find_reach
from treelr_export.export.parity.targets import MISSING_VALUE, THRESHOLD_SIDE, Block, find_targets, pack
from treelr_export.model import evaluate
from treelr_export.model.arrays import Bools, Dtype, Floats, Ints, round_down
from treelr_export.model.columns import UNSEEN, Rows, decode
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Scorer

BUDGET_CELLS = 24_000_000  # rows x (trees + columns) for leaves and cuts, and as much again for labels
MIN_BUDGET_ROWS = 6000
BLOCK_CELLS = 2_000_000
SHARE_OF_BUDGET = (0.65, 0.9, 1.0)  # what may be spent by the end of each grade
N_RANDOM_ROWS = 256
TARGETS_A_ROW = 10  # offered to the packer
PATH_CELLS = 2_000_000
NAN_SHARE = 0.1

LeafFinder = Callable[[Floats], Ints]


@dataclass(frozen=True)
class Coverage:
    """Pairs of how many the rows were seen to hit, and how many any row could."""

    leaves: tuple[int, int]
    cut_sides: tuple[int, int]
    missing_values: tuple[int, int]
    labels: tuple[int, int]

    @property
    def is_complete(self) -> bool:
        return all(hit == possible for hit, possible in vars(self).values())


def block_rows(scorer: Scorer) -> int:
    """How many rows to handle at once, so that memory does not grow with their number."""
    return max(BLOCK_CELLS // (scorer.forest.n_trees + len(scorer.columns) + scorer.n_margins), 64)


def as_rows(scorer: Scorer, matrix: Floats, dtype: Dtype) -> Rows:
    rows = decode(scorer.columns, matrix)
    return Rows(np.ascontiguousarray(rows.numbers, dtype), rows.text)


def edge_rows(scorer: Scorer, dtype: Dtype | None = None, *, max_rows: int | None = None) -> Rows:
    """All the rows of an `EdgeRows` at once."""
    dtype = dtype or scorer.dtype
    return as_rows(scorer, np.concatenate(list(EdgeRows(scorer, dtype, max_rows=max_rows).blocks())), dtype)


class EdgeRows:
    """The same rows for the same model, every time. Read `blocks()` once, and then `coverage()`."""

    def __init__(
        self, scorer: Scorer, dtype: Dtype, *, find_leaves: LeafFinder | None = None, max_rows: int | None = None
    ) -> None:
        forest = scorer.forest
        self.scorer, self.dtype = scorer, dtype
        self.max_rows = max_rows or max(BUDGET_CELLS // (forest.n_trees + len(scorer.columns)), MIN_BUDGET_ROWS)
        self.grid = build_grid(scorer, dtype)
        self.find_leaves = find_leaves or partial(evaluate.leaves, forest)
        self._rng = np.random.default_rng(0)
        self.reach = find_reach(forest, self.grid, self._rng)
        self.targets = find_targets(forest, self.grid, self.reach, self._rng)
        self._hit = np.zeros(len(self.targets.node), np.bool_)
        self._pending = np.arange(len(self._hit))
        self._leaf_hit = np.zeros(forest.n_leaves, np.bool_)
        self._n_labels = (0, 0)

    @cached_property
    def bounds(self) -> Bounds:
        ordinary = self.grid.values[self.grid.draw(N_RANDOM_ROWS, np.random.default_rng(1))]
        return Bounds.of(self.scorer, self.scores(ordinary))

    def scores(self, matrix: Floats) -> Floats:
        return evaluate.scores(self.scorer, matrix, self.find_leaves(matrix))

    def blocks(self) -> Iterator[Floats]:
        """Matrices as a model reads them, of values that `dtype` holds. The first is of ordinary rows."""
        yield self._measure(self.grid.draw(N_RANDOM_ROWS, self._rng))[0]
        yield from self._odd_values()
        yield from self._labels()
        spent = 0
        for grade, share in enumerate(SHARE_OF_BUDGET):
            while (left := int(share * self.max_rows) - spent) > 0 and len(wanted := self._next_targets(grade)):
                # Small blocks come first, because they hit many of the easy targets by chance.
                n_rows = min(left, block_rows(self.scorer), 512 + spent, len(wanted), len(wanted) // 4 + 32)
                matrix = self._aim_at(wanted[: n_rows * TARGETS_A_ROW], n_rows, grade)
                spent += len(matrix)
                yield matrix

    def coverage(self) -> Coverage:
        def count(which: Bools) -> tuple[int, int]:
            return int(self._hit[which].sum()), int(which.sum())

        leaves = int(self._leaf_hit.sum()), int(self.reach.reachable[self.scorer.forest.is_leaf].sum())
        kind = self.targets.kind
        return Coverage(leaves, count(kind == THRESHOLD_SIDE), count(kind == MISSING_VALUE), self._n_labels)

    def _next_targets(self, grade: int) -> Ints:
        """Leaves that no row has reached come first."""
        forest, pending = self.scorer.forest, self._pending[self.targets.grade[self._pending] == grade]
        node = self.targets.node[pending]
        urgent = forest.is_leaf[node] & ~self._leaf_hit[forest.first_leaf[node]]
        return np.concatenate([pending[urgent], pending[~urgent]])

    def _aim_at(self, wanted: Ints, n_rows: int, grade: int) -> Floats:
        grid, targets, rng = self.grid, self.targets, self._rng
        wanted = wanted[np.cumsum(self.scorer.forest.depth[targets.node[wanted]]) <= PATH_CELLS]
        n_rows = min(n_rows, len(wanted))
        row_of, (first, stop) = pack(grid, self.reach, targets.node[wanted], targets.position[wanted], n_rows, rng)

        cells, bound = grid.draw(n_rows, rng), stop < self.reach.span
        if grade != PLAIN:
            nan = grid.start[:-1]
            cells = np.where((rng.random(cells.shape) < NAN_SHARE) & (grid.grade[nan] == ODD), nan, cells)
        # A box ends at the cuts on its paths, so its corners hit more targets.
        cells[bound] = grid.by_grade[np.where(rng.random(bound.sum()) < 0.5, first[bound], stop[bound] - 1)]

        placed = wanted[row_of >= 0]
        self._pending = np.setdiff1d(self._pending, placed, assume_unique=True)
        matrix, block = self._measure(cells)
        self._hit[placed] = block.hits(row_of[row_of >= 0], targets.node[placed], targets.position[placed])
        return matrix

    def _measure(self, cells: Ints) -> tuple[Floats, Block]:
        matrix = self.grid.values[cells]
        block = Block(self.scorer.forest, self.reach, cells, self.find_leaves(matrix).astype(np.int64))
        self._leaf_hit[block.leaves] = True
        hit = block.hits_by_chance(self.targets.node[self._pending], self.targets.position[self._pending])
        self._hit[self._pending[hit]] = True
        self._pending = self._pending[~hit]
        return matrix, block

    def _ordinary(self, n_rows: int) -> Iterator[tuple[Ints, Floats]]:
        """Blocks of random rows to write into, each with the numbers of its rows."""
        size = block_rows(self.scorer)
        for start in range(0, n_rows, size):
            numbers = np.arange(start, min(start + size, n_rows))
            yield numbers, self.grid.values[self.grid.draw(len(numbers), self._rng)]

    def _odd_values(self) -> Iterator[Floats]:
        """Rows that are all zero or all missing, then each odd value of each column in an ordinary row."""
        is_text = np.array([column.is_text for column in self.scorer.columns])
        yield np.stack([np.where(is_text, UNSEEN, 0.0), np.full(len(is_text), np.nan)])
        odd = _odd_values_by_column(self.scorer, self.dtype)
        columns, values = np.repeat(np.arange(len(odd)), [len(some) for some in odd]), np.concatenate(odd)
        for numbers, matrix in self._ordinary(len(values)):
            matrix[np.arange(len(matrix)), columns[numbers]] = values[numbers]
            yield matrix

    def _labels(self) -> Iterator[Floats]:
        """The labels of all columns side by side, so the largest vocabulary sets the number of rows."""
        labels = {}
        for index, terms in enumerate(terms_by_column(self.scorer)):
            held = [term.categories for term in terms if isinstance(term, CategoryTerm)]
            known = np.unique(np.concatenate([np.arange(len(self.scorer.columns[index].categories or ())), *held]))
            if len(known := known[round_down(known, self.dtype) == known]):
                labels[index] = self._rng.permutation(known)
        sizes = [len(known) for known in labels.values()]
        n_rows = min(max(sizes, default=0), self.max_rows)
        for numbers, matrix in self._ordinary(n_rows):
            for index, known in labels.items():
                matrix[:, index] = known[numbers % len(known)]
            yield matrix
        self._n_labels = sum(min(size, n_rows) for size in sizes), sum(sizes)


def _odd_values_by_column(scorer: Scorer, dtype: Dtype) -> list[Floats]:
    largest = float(np.finfo(np.float32).max)
    odd: list[list[float]] = [[np.nan, 0.0, -0.0, -1.0] for _ in scorer.columns]
    for feature in scorer.forest.features:
        odd[feature.column].extend(interval_ends(feature.missing, dtype))
    for values, terms in zip(odd, terms_by_column(scorer), strict=True):
        if not any(isinstance(term, NumberTerm) for term in terms):
            values.extend([-np.inf, np.inf, largest])
        for term in terms:
            if isinstance(term, NumberTerm):
                bounds = np.array([bound for bound in term.bounds if abs(bound) < largest])
                values.extend([*interval_ends(term.missing, dtype), *beside(bounds, dtype).ravel()])
                values.extend(round_down(np.concatenate([bounds - 1, bounds + 1]), dtype))
            elif len(term.categories):
                values.extend(beside(term.categories[-1] + np.array([0.0, 1.0]), dtype).ravel())
    return [np.array([np.nan, UNSEEN] if c.is_text else values) for c, values in zip(scorer.columns, odd, strict=True)]

"""Rows that expose a wrong export: every leaf, both sides of every threshold, every category, special values."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from treelr_export.export.parity.bounds import Bounds
from treelr_export.export.parity.grid import ORDINARY, UNUSUAL, beside, build_grid, interval_ends, terms_by_column
from treelr_export.export.parity.reach import find_reach
from treelr_export.export.parity.report import Coverage
from treelr_export.export.parity.targets import MISSING_VALUE, THRESHOLD_SIDE, RoutedRows, find_targets, pack
from treelr_export.model import evaluate
from treelr_export.model.arrays import Bools, Dtype, Floats, Ints, round_down
from treelr_export.model.columns import UNSEEN, Rows, decode
from treelr_export.model.scorer import CategoryTerm, NumberTerm, Scorer

BUDGET_VALUES = 24_000_000  # rows x (trees + columns) for leaves and thresholds, and the same for categories
MIN_BUDGET_ROWS = 6000
BLOCK_VALUES = 2_000_000
BUDGET_FRACTIONS = (0.65, 0.9, 1.0)  # cumulative, for the targets of each rarity
N_RANDOM_ROWS = 256
TARGETS_PER_ROW = 10  # offered to the packer
MAX_PATH_NODES = 2_000_000  # on the paths of the targets that are packed at once
NAN_FRACTION = 0.1
MAX_SPECIAL_COLUMNS = 128

LeafFinder = Callable[[Floats], Ints]


def block_rows(scorer: Scorer) -> int:
    """How many rows to handle at once, so that memory does not grow with their number."""
    return max(BLOCK_VALUES // (scorer.forest.n_trees + len(scorer.columns) + scorer.n_margins), 64)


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
        self.scorer = scorer
        self.dtype = dtype
        self.max_rows = max_rows or max(BUDGET_VALUES // (forest.n_trees + len(scorer.columns)), MIN_BUDGET_ROWS)
        self.grid = build_grid(scorer, dtype)
        self.find_leaves = find_leaves or partial(evaluate.leaves, forest)
        self._rng = np.random.default_rng(0)
        self.reach = find_reach(forest, self.grid, self._rng)
        self.targets = find_targets(forest, self.grid, self.reach, self._rng)
        self._hit = np.zeros(len(self.targets.node), np.bool_)
        self._pending = np.arange(len(self._hit))
        self._leaf_hit = np.zeros(forest.n_leaves, np.bool_)
        self._category_coverage = (0, 0)

    @cached_property
    def bounds(self) -> Bounds:
        ordinary = self.grid.values[self.grid.draw(N_RANDOM_ROWS, np.random.default_rng(1))]
        return Bounds.of(self.scorer, self.scores(ordinary))

    def ordinary_rows(self, n_rows: int) -> Rows:
        return as_rows(self.scorer, self.grid.values[self.grid.draw(n_rows, np.random.default_rng(1))], self.dtype)

    def scores(self, matrix: Floats) -> Floats:
        return evaluate.scores(self.scorer, matrix, self.find_leaves(matrix))

    def blocks(self) -> Iterator[Floats]:
        """Encoded matrices of values that `dtype` can represent. The first holds ordinary rows."""
        yield self._record_hits(self.grid.draw(N_RANDOM_ROWS, self._rng))[0]
        yield from self._special_value_rows()
        yield from self._category_rows()
        spent = 0
        for rarity, fraction in enumerate(BUDGET_FRACTIONS):
            while (left := int(fraction * self.max_rows) - spent) > 0:
                wanted = self._next_targets(rarity)
                if not len(wanted):
                    break
                # Small blocks come first, because they hit many of the easy targets by chance.
                n_rows = min(left, block_rows(self.scorer), 512 + spent, len(wanted), len(wanted) // 4 + 32)
                matrix = self._rows_for(wanted[: n_rows * TARGETS_PER_ROW], n_rows, rarity)
                spent += len(matrix)
                yield matrix

    def coverage(self) -> Coverage:
        def count(mask: Bools) -> tuple[int, int]:
            return int(self._hit[mask].sum()), int(mask.sum())

        leaves = int(self._leaf_hit.sum()), int(self.reach.reachable[self.scorer.forest.is_leaf].sum())
        kind = self.targets.kind
        return Coverage(leaves, count(kind == THRESHOLD_SIDE), count(kind == MISSING_VALUE), self._category_coverage)

    def _next_targets(self, rarity: int) -> Ints:
        """The pending targets of one rarity, starting with those at leaves that no row has reached."""
        forest = self.scorer.forest
        pending = self._pending[self.targets.rarity[self._pending] == rarity]
        node = self.targets.node[pending]
        urgent = forest.is_leaf[node] & ~self._leaf_hit[forest.first_leaf[node]]
        return np.concatenate([pending[urgent], pending[~urgent]])

    def _rows_for(self, wanted: Ints, n_rows: int, rarity: int) -> Floats:
        grid, targets, rng = self.grid, self.targets, self._rng
        wanted = wanted[np.cumsum(self.scorer.forest.depth[targets.node[wanted]]) <= MAX_PATH_NODES]
        n_rows = min(n_rows, len(wanted))
        row_of, (first, stop) = pack(grid, self.reach, targets.node[wanted], targets.position[wanted], n_rows, rng)

        positions = grid.draw(n_rows, rng)
        constrained = stop < self.reach.span
        if rarity != ORDINARY:
            nan = grid.start[:-1]
            positions = np.where(
                (rng.random(positions.shape) < NAN_FRACTION) & (grid.rarity[nan] == UNUSUAL), nan, positions
            )
        # A box ends at the thresholds on its paths, so its corners hit more targets.
        positions[constrained] = grid.by_rarity[
            np.where(rng.random(constrained.sum()) < 0.5, first[constrained], stop[constrained] - 1)
        ]

        packed = wanted[row_of >= 0]
        self._pending = np.setdiff1d(self._pending, packed, assume_unique=True)
        matrix, routed = self._record_hits(positions)
        self._hit[packed] = routed.hits(row_of[row_of >= 0], targets.node[packed], targets.position[packed])
        return matrix

    def _record_hits(self, positions: Ints) -> tuple[Floats, RoutedRows]:
        matrix = self.grid.values[positions]
        routed = RoutedRows(self.scorer.forest, self.reach, positions, self.find_leaves(matrix).astype(np.int64))
        self._leaf_hit[routed.leaves] = True
        hit = routed.hits_by_chance(self.targets.node[self._pending], self.targets.position[self._pending])
        self._hit[self._pending[hit]] = True
        self._pending = self._pending[~hit]
        return matrix, routed

    def _ordinary_blocks(self, n_rows: int) -> Iterator[tuple[Ints, Floats]]:
        """Blocks of random rows to write into, each with the indices of its rows."""
        size = block_rows(self.scorer)
        for start in range(0, n_rows, size):
            indices = np.arange(start, min(start + size, n_rows))
            yield indices, self.grid.values[self.grid.draw(len(indices), self._rng)]

    def _special_value_rows(self) -> Iterator[Floats]:
        """Rows that are all zero or all missing, then each special value of each column in an ordinary row.

        Past `MAX_SPECIAL_COLUMNS`, several columns share a row, so that the rows do not grow with their number.
        """
        is_text = np.array([column.is_text for column in self.scorer.columns])
        yield np.stack([np.where(is_text, UNSEEN, 0.0), np.full(len(is_text), np.nan)])
        special = _special_values_by_column(self.scorer, self.dtype)
        columns = np.repeat(np.arange(len(special)), [len(values) for values in special])
        values = np.concatenate(special)
        nth = np.concatenate([np.arange(len(some)) for some in special])
        row = np.unique(columns % MAX_SPECIAL_COLUMNS * len(values) + nth, return_inverse=True)[1]
        for indices, matrix in self._ordinary_blocks(row.max() + 1):
            inside = (indices[0] <= row) & (row <= indices[-1])
            matrix[row[inside] - indices[0], columns[inside]] = values[inside]
            yield matrix

    def _category_rows(self) -> Iterator[Floats]:
        """Every category of every column. Columns vary together, so the largest vocabulary sets the number of rows."""
        categories = {}
        for index, terms in enumerate(terms_by_column(self.scorer)):
            in_terms = [term.categories for term in terms if isinstance(term, CategoryTerm)]
            known = np.unique(np.concatenate([np.arange(len(self.scorer.columns[index].categories or ())), *in_terms]))
            known = known[round_down(known, self.dtype) == known]
            if len(known):
                categories[index] = self._rng.permutation(known)
        sizes = [len(known) for known in categories.values()]
        n_rows = min(max(sizes, default=0), self.max_rows)
        for indices, matrix in self._ordinary_blocks(n_rows):
            for index, known in categories.items():
                matrix[:, index] = known[indices % len(known)]
            yield matrix
        self._category_coverage = sum(min(size, n_rows) for size in sizes), sum(sizes)


def _special_values_by_column(scorer: Scorer, dtype: Dtype) -> list[Floats]:
    largest = float(np.finfo(np.float32).max)
    special: list[list[float]] = [[np.nan, 0.0, -0.0, -1.0] for _ in scorer.columns]
    for feature in scorer.forest.features:
        special[feature.column].extend(interval_ends(feature.missing, dtype))
    for values, terms in zip(special, terms_by_column(scorer), strict=True):
        if not any(isinstance(term, NumberTerm) for term in terms):
            values.extend([-np.inf, np.inf, largest])
        for term in terms:
            if isinstance(term, NumberTerm):
                bounds = np.array([bound for bound in term.bounds if abs(bound) < largest])
                values.extend([*interval_ends(term.missing, dtype), *beside(bounds, dtype).ravel()])
                values.extend(round_down(np.concatenate([bounds - 1, bounds + 1]), dtype))
            elif len(term.categories):
                values.extend(beside(term.categories[-1] + np.array([0.0, 1.0]), dtype).ravel())
    return [
        np.array([np.nan, UNSEEN] if column.is_text else values)
        for column, values in zip(scorer.columns, special, strict=True)
    ]

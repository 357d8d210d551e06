"""A forest's distinct tests as tensors of bits, 64 rows to a word, in standard operators that never branch.

    rank each value among its feature's thresholds, by a binary search on all features and rows at once
    pack eight rows' ranks into a word, and transpose eight words into eight bit planes
    rank > k, from tables of `>= 0` to `>= 15` for the upper and the lower four bits

Of a block of `n` rows, row `(8 * i + j) * n / 64 + w` is bit `8 * i + j` of word `w`.
"""

from dataclasses import dataclass

import numpy as np

from treelr_export.graph.nodes import Graph, ints
from treelr_export.graph.tree_operator import set_results
from treelr_export.kernel.format import BAND_THRESHOLDS, MISSING_RANK
from treelr_export.model.arrays import Array, Dtype, Ints
from treelr_export.model.forest import NO_INTERVAL, Forest
from treelr_export.model.splits import Tests

WORD_ROWS = 64
_BYTE_SHIFTS = 8 * np.arange(8, dtype=np.uint64)
_KEEP = {4: np.uint64(0x0F0F0F0F0F0F0F0F), 2: np.uint64(0x3333333333333333), 1: np.uint64(0x5555555555555555)}


def transpose_bits(g: Graph, x: str, n_items: int, n_planes: int = 8) -> str:
    """uint64 (8, n_items, n_words): bit j of each byte of result k is bit k of that byte of x[j].

    If x has only four planes, the other four count as zero.
    """
    for distance in (4, 2, 1) if n_planes == 8 else (2, 1):
        low, high = g.split(g.Reshape(x, ints(n_planes, 1, -1)), [n_planes // 2] * 2, axis=0)
        moved = g.BitwiseAnd(
            g.BitwiseXor(g.BitShift(low, np.uint64(distance), direction="RIGHT"), high), _KEEP[distance]
        )
        low = g.BitwiseXor(low, g.BitShift(moved, np.uint64(distance), direction="LEFT"))
        x = g.join([low, g.BitwiseXor(high, moved)], axis=1)  # which turns the next pairs into the two halves
    if n_planes == 4:
        x = g.BitwiseAnd(g.join([x, g.BitShift(x, np.uint64(4), direction="RIGHT")], axis=0), _KEEP[4])
    return g.Reshape(x, ints(8, n_items, -1))


def planes_of(g: Graph, numbers: str, n_items: int) -> str:
    """Integers below 256, (n_items, n_rows), as bit planes: uint64 (8, n_items, n_words)."""
    words = g.MatMul(np.uint64(1) << _BYTE_SHIFTS[None], g.Reshape(g.cast(numbers, np.uint64), ints(n_items, 8, -1)))
    return transpose_bits(g, g.Transpose(g.Reshape(words, ints(n_items, 8, -1)), perm=[1, 0, 2]), n_items)


def numbers_of(g: Graph, planes: str, n_items: int, n_planes: int) -> str:
    """The inverse of `planes_of`, as int32, from four planes or eight."""
    words = g.Reshape(g.Transpose(transpose_bits(g, planes, n_items, n_planes), perm=[1, 0, 2]), ints(n_items, 1, -1))
    shifted = g.BitShift(words, _BYTE_SHIFTS[:, None], direction="RIGHT")
    return g.Reshape(g.cast(g.cast(shifted, np.uint8), np.int32), ints(n_items, -1))  # Cast drops the upper bits


@dataclass(frozen=True, eq=False)
class Masks:
    """For each distinct test of a forest, a bit mask of the rows that pass it."""

    forest: Forest
    tests: Tests
    dtype: Dtype
    bands: list[Ints]  # each holds up to BAND_THRESHOLDS threshold tests of one feature; the longest is first

    @classmethod
    def of(cls, forest: Forest, tests: Tests, dtype: Dtype) -> "Masks":
        bands = [band for feature in range(len(forest.features)) for band in tests.bands_of(feature, BAND_THRESHOLDS)]
        return cls(forest, tests, dtype, sorted(bands, key=len, reverse=True))

    @property
    def n_levels(self) -> Ints:
        return np.array([len(band).bit_length() for band in self.bands], np.int64)

    def add_to(self, g: Graph, x: str, n_columns: int) -> str:
        """int64, (n_tests, n_words): the rows that pass each test."""
        parts = [self._threshold_masks(g, planes_of(g, self._ranks(g, x), len(self.bands)))] if self.bands else []
        if self.tests.set_thresholds:
            results, position, n_bytes = set_results(g, x, n_columns, self.forest, self.tests, self.dtype, packed=True)
            planes = g.Flatten(planes_of(g, g.Transpose(results), n_bytes), axis=2)
            parts.append(g.Gather(planes, (position % 8 * n_bytes + position // 8).astype(np.int32)))
        return g.cast(g.join(parts, axis=0), np.int64)

    def _ranks(self, g: Graph, x: str) -> str:
        """int32, (n_bands, n_rows). Bands drop out of the search as their thresholds run out."""
        features = [self.forest.features[self.tests.feature[band[0]]] for band in self.bands]
        n_levels = self.n_levels
        columns = values = g.Gather(g.Transpose(x), ints(*(feature.column for feature in features)))
        thresholds = np.full((len(self.bands), 256), np.inf, self.dtype)
        for row, band in zip(thresholds, self.bands, strict=True):
            row[: len(band)] = self.tests.threshold[band]

        rank, n_active = "", len(self.bands)
        finished: list[str] = []
        for level in range(n_levels[0]):
            n_left = int((n_levels > level).sum())
            if n_left < n_active:
                rank, done = g.split(rank, [n_left, n_active - n_left], axis=0)
                values, n_active = g.Slice(values, ints(0), ints(n_left)), n_left
                finished.insert(0, done)
            middles = ((2 * np.arange(2**level) + 1) << (n_levels[:n_active, None] - level - 1)) - 1
            table: Array = np.take_along_axis(thresholds[:n_active], middles, axis=1)
            exceeds = g.cast(g.exceeds(values, table, index=rank), np.int32)
            rank = g.Add(g.Add(rank, rank), exceeds) if level else exceeds

        if all(feature.missing == NO_INTERVAL for feature in features):
            present = g.Equal(columns, columns)
        else:
            present = g.is_present(
                columns, np.array([feature.missing_in(self.dtype) for feature in features])[..., None]
            )
        return g.Max(g.join([rank, *finished], axis=0), g.Mul(g.cast(g.Not(present), np.int32), np.int32(MISSING_RANK)))

    def _threshold_masks(self, g: Graph, planes: str) -> str:
        """rank >= 16 * h + l  is  high >= h and (high >= h + 1 or low >= l)."""
        n_bands, comparisons = len(self.bands), ""  # ladder[k] holds low >= k and high >= k
        for bit in range(4):
            plane = g.Gather(planes, ints(bit, bit + 4)[None])
            halves = (
                [g.BitwiseOr(plane, comparisons), g.BitwiseAnd(plane, comparisons)]
                if bit
                else [g.BitwiseOr(plane, g.BitwiseNot(plane)), plane]
            )
            comparisons = g.join(halves, axis=0)
        last = g.Gather(comparisons, np.int64(15))
        present = g.BitwiseNot(g.BitwiseAnd(*g.split(last, [1, 1], axis=0)))
        table = g.Flatten(
            g.join([comparisons, g.BitwiseAnd(g.Gather(comparisons, ints(1), axis=1), present)], axis=1), axis=3
        )

        band, min_rank = np.zeros((2, self.tests.n_threshold_tests), np.int64)
        for index, tests in enumerate(self.bands):
            band[tests], min_rank[tests] = index, np.arange(len(tests)) + 1
        high, low = min_rank // 16, min_rank % 16

        def bits_at_least(step: Ints, kind: Array | int) -> str:
            """Masks of `bits >= step`: for the lower bits (kind 0), the upper (1), or the upper if not missing (2)."""
            return g.Gather(table, ((step * 3 + kind) * n_bands + band).astype(np.int32))

        above = bits_at_least(np.where(high < 15, high + 1, low), np.where(high < 15, 1, 0))
        at_least = bits_at_least(high, 2 - self.tests.missing_right[: len(band)])
        return g.BitwiseAnd(at_least, g.BitwiseOr(above, bits_at_least(low, 0)))

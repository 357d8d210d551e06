"""The forest's distinct tests, grouped into bands of cuts."""

from dataclasses import dataclass

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.model.arrays import Array, Dtype, Ints
from treelr_export.model.forest import Feature, Forest
from treelr_export.model.splits import Tests, distinct_tests


@dataclass(frozen=True, eq=False)
class Binning:
    """The sections that binning reads, and for each node where its test's result lands. A leaf's test never passes."""

    sections: dict[str, Array]
    n_rank_bytes: int
    n_set_groups: int
    mask: Ints  # (n_nodes,); for the block engine
    byte: Ints  # (n_nodes,); the row engines test `row[byte] & bits > cut`
    bits: Ints
    cut: Ints


class _Bands:
    """The bands so far, with the pools that they point into."""

    def __init__(self, dtype: Dtype) -> None:
        self.dtype = dtype
        self.records: list[Array] = []
        self.cuts: list[Array] = []
        self.sets: list[Array] = []
        self.n_cuts = self.n_sets = 0
        self.n_masks = 2
        self.n_bytes = 1  # byte 0 takes the ranks that no node reads

    def add(self, feature: Feature, cuts: Array, **fields: int) -> None:
        n_levels = len(cuts).bit_length()
        padded = np.concatenate([cuts, np.full(256 - len(cuts), np.inf)]).astype(self.dtype)
        heap = np.full(max(16, 2**n_levels), np.inf, self.dtype)
        for level in range(n_levels):
            gap = 2 ** (n_levels - level)
            heap[2**level : 2 ** (level + 1)] = padded[gap // 2 - 1 : 2**n_levels : gap]
        self.cuts.append(np.concatenate([heap, padded[15::16], padded[: len(cuts) // 16 * 16 + 16]]))
        record = np.zeros(1, fmt.BAND)
        fields |= {"column": feature.column, "n_levels": n_levels, "first_cut": self.n_cuts, "n_cuts": len(cuts)}
        for name, value in fields.items():
            record[name] = value
        record["missing_low"], record["missing_high"] = feature.missing_in(self.dtype)
        self.records.append(record)
        self.n_cuts += len(self.cuts[-1])

    def new_byte(self, needed: bool) -> int:
        self.n_bytes += needed
        return self.n_bytes - 1 if needed else 0


def pack_bands(forest: Forest, dtype: Dtype) -> Binning:
    tests, bands = distinct_tests(forest, dtype), _Bands(dtype)
    mask, byte, bits, cut = np.zeros((4, tests.n_tests + 1), np.int64)  # the last entry serves the leaves
    cut[-1] = 255
    n_set_groups = 0
    for index in sorted(range(len(forest.features)), key=lambda index: forest.features[index].column):
        feature, thresholds, sets = forest.features[index], tests.thresholds_of(index), tests.sets_of(index)
        for start in range(0, len(thresholds), fmt.BAND_CUTS):
            own = thresholds[start : start + fmt.BAND_CUTS]
            right = tests.missing_right[own]
            byte_left, byte_right = bands.new_byte(not right.all()), bands.new_byte(bool(right.any()))
            place = {"first_mask": bands.n_masks, "n_tests": len(own), "byte_left": byte_left, "byte_right": byte_right}
            bands.add(feature, tests.threshold[own], **place)
            cut[own], byte[own], bits[own] = np.arange(len(own)), np.where(right, byte_right, byte_left), 255
            mask[own] = bands.n_masks + cut[own]
            bands.n_masks += len(own)
        if len(sets):
            mask[sets] = 8 * n_set_groups + np.arange(len(sets))
            _add_sets(bands, feature, tests, sets, n_set_groups)
            n_set_groups += -(-len(sets) // 8)

    missing_left = np.zeros(bands.n_masks, np.uint32)
    missing_left[mask[: tests.n_thresholds]] = np.where(tests.missing_right[: tests.n_thresholds], 0, 2**32 - 1)
    of_sets = slice(tests.n_thresholds, tests.n_tests)
    byte[of_sets], bits[of_sets] = bands.n_bytes + mask[of_sets] // 8, 1 << mask[of_sets] % 8
    mask[of_sets] += bands.n_masks + 16  # threshold tests are written 16 at a time
    sections = {
        "bands": np.concatenate([np.zeros(0, fmt.BAND), *bands.records]),
        "cuts": np.concatenate([np.zeros(0, dtype), *bands.cuts]).view(np.uint32),
        "sets": np.concatenate([np.zeros(0, fmt.SET), *bands.sets]),
        "missing_left": missing_left,
    }
    return Binning(sections, bands.n_bytes, n_set_groups, *(field[tests.of_node] for field in (mask, byte, bits, cut)))


def _add_sets(bands: _Bands, feature: Feature, tests: Tests, sets: Ints, first_group: int) -> None:
    """Bands for one feature's set tests. Crossing a cut flips a test, so each band adds the flips below its rank."""
    cuts, test, place = tests.flips(sets)
    missing = np.flatnonzero(tests.missing_right[sets])
    band = np.concatenate([place // fmt.BAND_CUTS, np.zeros(len(missing), np.int64)])
    rank = np.concatenate([place % fmt.BAND_CUTS + 1, np.full(len(missing), fmt.MISSING_RANK)])
    test = np.concatenate([test, missing])
    used, row = np.unique(band * len(sets) + test // 8, return_inverse=True)
    records = np.zeros(len(used), fmt.SET)
    records["group"] = first_group + used % len(sets)
    np.bitwise_xor.at(records["bits"], (row, rank), (1 << test % 8).astype(np.uint8))
    records["bits"][:, :-1] = np.bitwise_xor.accumulate(records["bits"][:, :-1], axis=1)
    ends = np.searchsorted(used // len(sets), np.arange(-(-len(cuts) // fmt.BAND_CUTS) + 1))
    for index, count in enumerate(np.diff(ends).tolist()):
        own = cuts[index * fmt.BAND_CUTS :][: fmt.BAND_CUTS]
        bands.add(feature, own, first_set=bands.n_sets, n_sets=count)
        bands.n_sets += count
    bands.sets.append(records)

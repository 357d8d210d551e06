"""The forest's distinct tests as the block engine runs them: in bands of cuts, each test giving one mask."""

from functools import cache

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.model.arrays import Array, Dtype, Ints
from treelr_export.model.forest import Feature, Forest
from treelr_export.model.splits import Tests


@cache
def _reversed_bits(n_bits: int) -> Ints:
    return np.array([int(f"{number:0{n_bits}b}"[::-1], 2) for number in range(2**n_bits)])


class _Bands:
    """The bands so far, with the pools that they point into."""

    def __init__(self, dtype: Dtype) -> None:
        self.dtype = dtype
        self.records: list[Array] = []
        self.thresholds: list[Array] = []
        self.sets: list[Array] = []
        self.set_groups: list[Array] = []
        self.n_thresholds = self.n_sets = 0

    def add(self, feature: Feature, thresholds: Array, **fields: int) -> None:
        n_levels = len(thresholds).bit_length()
        padded = np.concatenate([thresholds, np.full(256 - len(thresholds), np.inf)])
        levels = np.full(max(16, 2**n_levels), np.inf, self.dtype)
        for level in range(n_levels):
            gap = 2 ** (n_levels - level)
            levels[2**level : 2 ** (level + 1)] = padded[gap // 2 - 1 :: gap][_reversed_bits(level)]
        self.records.append(
            fmt.reading(fmt.BAND, feature, self.dtype, n_levels=n_levels, first_cut=self.n_thresholds, **fields)
        )
        self.thresholds.append(levels)
        self.n_thresholds += len(levels)

    def add_sets(self, feature: Feature, thresholds: Array, passed: Array, first_group: int) -> None:
        """Each band's tables hold what changes from its first cut on; the first band's also take missing values."""
        for start in range(0, len(thresholds), fmt.BAND_THRESHOLDS):
            changes = passed[:-1][start : start + fmt.BAND_THRESHOLDS + 1] ^ passed[start]
            records = np.zeros(passed.shape[1], fmt.SET)
            records["bits"][:, _reversed_bits((len(changes) - 1).bit_length())[: len(changes)]] = changes.T
            records["bits"][:, fmt.MISSING_RANK] = 0 if start else passed[-1]
            changed = np.flatnonzero(records["bits"].any(axis=1))
            self.sets.append(records[changed])
            self.set_groups.append(first_group + changed)
            self.add(
                feature, thresholds[start:][: fmt.BAND_THRESHOLDS], first_set=self.n_sets, n_sets=len(self.sets[-1])
            )
            self.n_sets += len(self.sets[-1])


def pack_bands(forest: Forest, tests: Tests, dtype: Dtype) -> tuple[dict[str, Array], int, Ints]:
    """The sections, the number of groups of eight set tests, and each node's mask."""
    bands, mask, n_masks, n_groups = _Bands(dtype), np.zeros(tests.n_tests + 1, np.int64), fmt.ONES + 1, 0
    for index in sorted(range(len(forest.features)), key=lambda index: forest.features[index].column):
        feature, sets = forest.features[index], tests.sets_of(index)
        for own in tests.bands_of(index, fmt.BAND_THRESHOLDS):
            bands.add(feature, tests.threshold[own], first_mask=n_masks, n_tests=len(own))
            mask[own] = n_masks + np.arange(len(own))
            n_masks += len(own)
        if len(sets):
            thresholds, passed = tests.set_table(index)
            bands.add_sets(feature, thresholds, passed, n_groups)
            mask[sets] = 8 * n_groups + np.arange(len(sets))
            n_groups += passed.shape[1]

    missing_left = np.zeros(n_masks, np.uint32)
    missing_left[mask[: tests.n_threshold_tests]] = np.where(
        tests.missing_right[: tests.n_threshold_tests], 0, 2**32 - 1
    )
    mask[tests.n_threshold_tests : tests.n_tests] += n_masks + fmt.MASK_OVERRUN
    sections = {
        "bands": np.concatenate([np.zeros(0, fmt.BAND), *bands.records]),
        "cuts": np.concatenate([np.zeros(0, dtype), *bands.thresholds]).view(np.uint32),
        "sets": np.concatenate([np.zeros(0, fmt.SET), *bands.sets]),
        "set_groups": np.concatenate([np.zeros(0), *bands.set_groups]),
        "missing_left": missing_left,
    }
    return sections, n_groups, mask[tests.of_node]

"""The block engine's tables and its cost.

The distinct tests are grouped into bands, and each test gives one mask. The trees become one step for each leaf, in
pieces of at most 256 steps.

Every leaf but a tree's first is the leftmost under the right side of exactly one split. That split is its step's
test, and the leftmost leaf under the split itself is its parent. A leaf is a *candidate* for a row that passes its
test and for which its parent is one. The row's leaf is its rightmost candidate.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.kernel.blocks.symmetric import Pieces, symmetric_pieces
from treelr_export.kernel.isa import AVX2, AVX512, CPU_CACHE_BYTES, NEON, PORTABLE, Isa
from treelr_export.model.arrays import Array, Bools, Dtype, Ints, offsets, ranges
from treelr_export.model.forest import Feature, Forest
from treelr_export.model.splits import Tests

_MIN_WEIGHTED_LEAVES = 32  # a tree so deep that a piece holds the weights of fewer leaves is left to the walk
# Nanoseconds for each word of rows: per band, per set table, per weight, and per tree and output.
_COSTS_NS = {
    AVX512: (35, 2.5, 0.011, 1.4),
    AVX2: (20, 8, 0.047, 0.9),
    NEON: (20, 8, 0.047, 0.9),
    PORTABLE: (20, 8, 0.002, 3.3),
}


def pack_blocks(forest: Forest, tests: Tests, dtype: Dtype) -> fmt.Packed:
    sections, n_mask_groups, mask_of_node = _pack_bands(forest, tests, dtype)
    pieces, n_routed = _pack_pieces(forest, mask_of_node)
    return fmt.Packed({"n_mask_groups": n_mask_groups, "n_routed_steps": n_routed}, sections | pieces)


def blocks_ns(header: Mapping[str, int], isa: Isa, n_rows: Array) -> Array:
    """The estimated time for one block, at each of these numbers of rows."""
    band_ns, set_ns, weight_ns, output_ns = _COSTS_NS[isa]
    n_masks = header["n_missing_left"]
    uncached_fraction = max(0.0, 1 - CPU_CACHE_BYTES / (n_masks * isa.vector_bytes))
    n_words = -(-n_rows // isa.vector_bytes)
    step_ns = np.where(n_words == 1, 0.55 if isa is AVX512 else 0.37, 0.8) + uncached_fraction * isa.vector_bytes / 32
    fixed_ns = 0.75 * n_masks + header["n_routed_steps"] * step_ns
    word_ns = header["n_bands"] * band_ns + header["n_sets"] * set_ns + header["n_weights"] * weight_ns
    word_ns += header["n_trees"] * header["width"] * output_ns
    total_ns: Array = fixed_ns + n_words * word_ns
    return total_ns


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
            spacing = 2 ** (n_levels - level)
            levels[2**level : 2 ** (level + 1)] = padded[spacing // 2 - 1 :: spacing][_reversed_bits(level)]
        self.records.append(
            fmt.column_record(
                fmt.BAND, feature, self.dtype, n_levels=n_levels, first_threshold=self.n_thresholds, **fields
            )
        )
        self.thresholds.append(levels)
        self.n_thresholds += len(levels)

    def add_sets(self, feature: Feature, thresholds: Array, passed: Array, first_group: int) -> None:
        """A band's tables hold what changes from its first threshold on. The first band also takes missing values."""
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


def _pack_bands(forest: Forest, tests: Tests, dtype: Dtype) -> tuple[dict[str, Array], int, Ints]:
    """The sections, the number of groups of eight set tests, and each node's mask."""
    bands = _Bands(dtype)
    mask = np.zeros(tests.n_tests + 1, np.int64)
    n_masks = fmt.ONES + 1
    n_groups = 0
    for index in sorted(range(len(forest.features)), key=lambda index: forest.features[index].column):
        feature, sets = forest.features[index], tests.sets_of(index)
        for band in tests.bands_of(index, fmt.BAND_THRESHOLDS):
            bands.add(feature, tests.threshold[band], first_mask=n_masks, n_tests=len(band))
            mask[band] = n_masks + np.arange(len(band))
            n_masks += len(band)
        if len(sets):
            thresholds, passed = tests.set_table(index)
            bands.add_sets(feature, thresholds, passed, n_groups)
            mask[sets] = 8 * n_groups + np.arange(len(sets))
            n_groups += passed.shape[1]

    missing_left = np.zeros(n_masks, np.uint32)
    threshold_tests = slice(tests.n_threshold_tests)
    missing_left[mask[threshold_tests]] = np.where(tests.missing_right[threshold_tests], 0, 2**32 - 1)
    mask[tests.n_threshold_tests : tests.n_tests] += n_masks + fmt.MASK_OVERRUN
    sections = {
        "bands": np.concatenate([np.zeros(0, fmt.BAND), *bands.records]),
        "thresholds": np.concatenate([np.zeros(0, dtype), *bands.thresholds]).view(np.uint32),
        "sets": np.concatenate([np.zeros(0, fmt.SET), *bands.sets]),
        "set_groups": np.concatenate([np.zeros(0), *bands.set_groups]),
        "missing_left": missing_left,
    }
    return sections, n_groups, mask[tests.of_node]


def _pack_pieces(forest: Forest, mask_of_node: Ints) -> tuple[dict[str, Array], int]:
    """The sections for the trees, or none if a tree is too deep or the tests are too many. Also returns the number of
    steps that are not those of symmetric trees."""
    if mask_of_node[~forest.is_leaf].max(initial=0) >= fmt.MAX_MASKS:
        return {}, 0
    symmetric = symmetric_pieces(forest, mask_of_node)
    others = _other_pieces(forest, mask_of_node, np.setdiff1d(np.arange(forest.n_trees), symmetric.trees))
    if others is None:
        return {}, 0
    trees, counts, piece_steps, leaves = map(np.concatenate, zip(others, symmetric, strict=True))
    is_symmetric = np.arange(len(trees)) >= len(others.trees)
    groups, group, member = _group(counts, forest.first_output[trees], is_symmetric)
    n_pieces, n_steps, size = (groups[name].astype(np.int64) for name in ("n_pieces", "n_steps", "size"))
    step_start = offsets(n_pieces * n_steps)
    weight_start = offsets(n_pieces * size * forest.width)
    steps = np.zeros(step_start[-1], fmt.STEP)
    steps[ranges(step_start[group] + member * n_steps[group], counts)] = piece_steps

    weights, is_weighted = np.zeros(weight_start[-1], np.float32), leaves >= 0
    indices = ranges(weight_start[group] + member * size[group], counts)[is_weighted]
    stride = np.repeat((n_pieces * size)[group], counts)[is_weighted]
    for output in range(forest.width):
        weights[indices + output * stride] = forest.values[leaves[is_weighted], output]
    return {"groups": groups, "steps": steps, "weights": weights}, len(others.steps)


def _other_pieces(forest: Forest, mask_of_node: Ints, trees: Ints) -> Pieces | None:
    splits = np.flatnonzero(~forest.is_leaf)
    right_leaf = forest.first_leaf[forest.right[splits]]
    parent = np.full(forest.n_leaves, -1)
    mask = np.full(forest.n_leaves, fmt.ONES)
    parent[right_leaf] = forest.first_leaf[splits]
    mask[right_leaf] = mask_of_node[splits]
    pieces = _split_into_pieces(forest, parent, trees)
    if not pieces:
        return None if pieces is None else Pieces(*np.zeros((4, 0), np.int64))
    leaves = np.concatenate([members for members, _, _ in pieces])
    counts = np.array([len(members) for members, _, _ in pieces])
    piece = np.repeat(np.arange(len(pieces)), counts)
    first, stop = np.array([bounds for _, *bounds in pieces]).T
    keys, start = piece * forest.n_leaves + leaves, offsets(counts)[:-1]
    parent_position = np.searchsorted(keys, piece * forest.n_leaves + parent[leaves]) - start[piece]
    parent_position[parent[leaves] < 0] = 0  # the first leaf is a candidate for every row
    weighted = np.where((first[piece] <= leaves) & (leaves < stop[piece]), leaves, -1)
    return Pieces(forest.tree_of_leaf[first], counts, mask[leaves] << 8 | parent_position, weighted)


def _split_into_pieces(forest: Forest, parent: Ints, trees: Ints) -> list[tuple[Ints, int, int]] | None:
    """For each piece, its leaves in order, and the range of those whose weights it adds.

    Its other leaves have weight 0. Those before the range are the parents that it needs, and those after it catch
    the rows that belong to a later piece.
    """
    right_turns = np.zeros(forest.n_nodes, np.int64)
    end = forest.first_leaf[1:].copy()
    for splits in forest.levels:
        right_turns[splits + 1] = right_turns[splits]
        right_turns[forest.right[splits]] = right_turns[splits] + 1
    after = np.zeros(forest.n_leaves, np.int64)  # for each leaf, the first leaf past the split that it tests
    for splits in reversed(forest.levels):
        end[splits] = after[forest.first_leaf[forest.right[splits]]] = end[forest.right[splits]]
    n_before = right_turns[forest.is_leaf]
    n_after = (forest.depth - right_turns)[forest.is_leaf]

    pieces = []
    for first, last in zip(forest.leaf_start[trees].tolist(), forest.leaf_start[trees + 1].tolist(), strict=True):
        while first < last:
            stops = np.arange(first + 1, min(last, first + fmt.PIECE_LEAVES) + 1)
            n_steps = n_before[first] + (stops - first) + n_after[stops - 1]
            stop = int(stops[n_steps <= fmt.PIECE_LEAVES].max(initial=0))
            if stop < min(last, first + _MIN_WEIGHTED_LEAVES):
                return None
            earlier, later = [first], [stop]
            while parent[earlier[-1]] >= 0:
                earlier.append(parent[earlier[-1]])
            while later[-1] < last:
                later.append(after[later[-1]])
            pieces.append((np.array([*earlier[:0:-1], *range(first, stop), *later[:-1]]), first, stop))
            first = stop
    return pieces


def _group(counts: Ints, first_output: Ints, is_symmetric: Bools) -> tuple[Array, Ints, Ints]:
    """Groups of pieces alike in size, outputs and symmetry; then each piece's group, and its position in it."""
    n_steps = -(-counts // 4) * 4
    groups: list[list[int]] = []
    group, member = np.zeros((2, len(counts)), np.int64)
    for piece in np.lexsort((-n_steps, is_symmetric, first_output)).tolist():
        kind = [max(8, 1 << (int(counts[piece]) - 1).bit_length()), int(first_output[piece]), is_symmetric[piece]]
        if not groups or groups[-1][2:] != kind or groups[-1][0] == fmt.GROUP_PIECES:
            groups.append([0, int(n_steps[piece]), *kind])
        group[piece], member[piece] = len(groups) - 1, groups[-1][0]
        groups[-1][0] += 1
    return np.array([tuple(fields[:-1]) for fields in groups], fmt.GROUP), group, member

"""Trees as the two row engines read them.

A tree's leaves are numbered by *slot*: 0 for its first, and k for the leftmost under the right side of its k-th split
in pre-order. A row starts in slot 0, and split k moves it from the split's own slot to slot k if it passes the test.
"""

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.model.arrays import Array, Dtype, offsets
from treelr_export.model.forest import NO_INTERVAL, Forest
from treelr_export.model.splits import Tests


class RowPacker:
    def __init__(self, forest: Forest, tests: Tests, dtype: Dtype) -> None:
        self.forest, self.tests, self.dtype = forest, tests, dtype
        n_leaves = np.diff(forest.leaf_start)
        order = np.lexsort((n_leaves, forest.first_output))
        self.place, self.n_leaves = np.argsort(order), n_leaves[order]  # trees of like size share their lanes
        self.splits = np.flatnonzero(~forest.is_leaf)
        self.tree = forest.tree_of_node[self.splits]
        self.step = np.arange(len(self.splits)) - offsets(n_leaves - 1)[self.tree]
        self.slot = np.zeros(forest.n_leaves, np.int64)
        self.slot[forest.first_leaf[forest.right[self.splits]]] = self.step + 1
        self.first_row = offsets(self.n_leaves)[:-1]
        self.row = self.first_row[self.place][forest.tree_of_leaf] + self.slot

    def values(self) -> dict[str, Array]:
        values = np.zeros((self.forest.n_leaves, self.forest.width), np.float32)
        values[self.row] = self.forest.values
        first_output, counts = np.unique(self.forest.first_output, return_counts=True)
        runs = np.zeros(len(counts), fmt.RUN)
        runs["n_trees"], runs["first_output"] = counts, first_output
        return {"runs": runs, "values": values}

    def lanes(self) -> tuple[dict[str, Array], int]:
        """The sections and the number of bytes in a row; none, unless every slot and place in the row fits a byte."""
        tests, forest = self.tests, self.forest
        if tests.set_thresholds or self.n_leaves.max() > 256:
            return {}, 0
        byte, cut = np.zeros((2, tests.n_tests), np.int64)
        bands, thresholds, n_thresholds, n_bytes = [np.zeros(0, fmt.LANE_BAND)], [np.zeros(0, self.dtype)], 0, 1
        for index, feature in enumerate(forest.features):
            for own in tests.bands_of(index, fmt.BAND_THRESHOLDS):
                right = tests.missing_right[own]
                byte[own], cut[own] = n_bytes + (right & ~right.all()), np.arange(len(own))
                places = {
                    "byte_left": int(byte[own][~right].max(initial=0)),
                    "byte_right": int(byte[own][right].max(initial=0)),
                }
                bands.append(
                    fmt.reading(
                        fmt.LANE_BAND, feature, self.dtype, first_cut=n_thresholds, last=len(own) // 16 * 16, **places
                    )
                )
                padded = np.concatenate([tests.threshold[own], np.full(256 - len(own), np.inf, self.dtype)])
                thresholds += [padded[15::16], padded[: len(own) // 16 * 16 + 16]]
                n_thresholds, n_bytes = n_thresholds + 16 + len(thresholds[-1]), int(byte[own].max()) + 1
                if n_bytes > 256:
                    return {}, 0

        padding, test = -forest.n_trees % fmt.LANES, tests.of_node[self.splits]
        counts = np.pad(self.n_leaves - 1, (0, padding)).reshape(-1, fmt.LANES).max(axis=1)
        steps = np.zeros(counts.sum(), fmt.LANE_STEP)
        steps["cut"] = 255
        at = offsets(counts)[self.place[self.tree] // fmt.LANES] + self.step, self.place[self.tree] % fmt.LANES
        steps["byte"][at], steps["cut"][at] = byte[test], cut[test]
        steps["slot"][at] = self.slot[forest.first_leaf[self.splits]]
        sections = {"lane_bands": np.concatenate(bands), "lane_cuts": np.concatenate(thresholds).view(np.uint32)}
        return sections | {
            "lane_counts": counts,
            "lane_steps": steps,
            "lane_slots": np.pad(self.first_row, (0, padding)),
        }, n_bytes

    def walk(self, n_columns: int) -> tuple[dict[str, Array], int]:
        """The sections, and how many of the columns are copied whole rather than picked."""
        tests, forest, n_threshold_tests = self.tests, self.forest, self.tests.n_threshold_tests
        used = np.unique(tests.feature[:n_threshold_tests]).tolist()
        n_copied = n_columns if 8 * len(used) >= n_columns else 0
        picked = [index for index in used if not n_copied or forest.features[index].missing != NO_INTERVAL]
        value = np.array([feature.column for feature in forest.features], np.int64)
        value[picked] = n_copied + np.arange(len(picked))
        picks = [fmt.reading(fmt.PICK, forest.features[index], self.dtype) for index in picked]
        key_bytes = fmt.key_bytes(n_copied + len(picked))

        byte, shift = np.zeros((2, tests.n_tests), np.int64)
        byte[:n_threshold_tests] = (8 * value[tests.feature] + key_bytes * tests.missing_right)[:n_threshold_tests]
        lookups, thresholds, rows, n_thresholds, n_words, end = (
            [],
            [np.zeros(0)],
            [np.zeros(0, np.uint8)],
            0,
            0,
            2 * key_bytes,
        )
        for index in np.unique(tests.feature[n_threshold_tests:]).tolist():
            sets, (own, passed) = tests.sets_of(index), tests.set_table(index)
            width = -(-len(sets) // 64)
            place = {"first_cut": n_thresholds, "n_cuts": len(own), "first_word": n_words, "n_words": width}
            lookups.append(fmt.reading(fmt.LOOKUP, forest.features[index], self.dtype, **place))
            thresholds.append(own)
            rows.append(np.pad(passed, ((0, 0), (0, 8 * width - passed.shape[1]))).ravel())
            byte[sets], shift[sets] = end + np.arange(len(sets)) // 64 * 8, 63 - np.arange(len(sets)) % 64
            n_thresholds, n_words, end = n_thresholds + len(own), n_words + width * len(passed), end + 8 * width

        bits = tests.threshold.astype(np.float64).view(np.uint64)
        key = np.full(tests.n_tests, 2**63 - 1, np.uint64)
        key[:n_threshold_tests] = np.where(tests.threshold < 0, ~bits, bits | np.uint64(2**63))
        sections = {
            "picks": np.concatenate([np.zeros(0, fmt.PICK), *picks]),
            "lookups": np.concatenate([np.zeros(0, fmt.LOOKUP), *lookups]),
            "lookup_cuts": np.concatenate(thresholds),
            "lookup_words": np.concatenate(rows).view("<u8"),
        }
        return sections | {"nodes": self._nodes(key, byte << 6 | shift)}, n_copied

    def _nodes(self, key: Array, where: Array) -> Array:
        """The roots, then the two children of each split side by side."""
        forest, splits = self.forest, self.splits
        children, at = forest.n_trees + 2 * np.arange(len(splits)), np.zeros(forest.n_nodes, np.int64)
        at[forest.tree_start[:-1]], at[splits + 1], at[forest.right[splits]] = self.place, children, children + 1
        nodes, test = np.zeros(forest.n_nodes, fmt.NODE), self.tests.of_node[splits]
        nodes["next"] = np.arange(len(nodes))
        nodes["key"][at[forest.is_leaf]] = self.row.astype(np.uint64) | np.uint64(fmt.MISSING_KEY)
        for name, values in (("next", children), ("key", key[test]), ("where", where[test])):
            nodes[name][at[splits]] = values
        return nodes

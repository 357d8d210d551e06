"""Which engine takes how many rows. The choice reads only the model, so the same model gives the same tables.

The costs are nanoseconds, fitted to 35 models on an AMD Zen 5 and within a quarter for nearly all. Only their ratios
matter. NEON has not been timed, and borrows those of AVX2.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.kernel.isa import AVX2, AVX512, ISAS, NEON, PORTABLE, Isa
from treelr_export.model.arrays import Array
from treelr_export.model.forest import Forest


@dataclass(frozen=True)
class _Costs:
    band: float  # the block engine's, for each word of rows
    set_table: float
    weight: float
    tree_output: float
    lane_band: float  # the lanes', for each row
    lane_step: float
    lane_lookup: float  # more for each step and each 16 bytes of the row


_AVX2_COSTS = _Costs(20, 8, 0.047, 0.9, lane_band=2.6, lane_step=1.0, lane_lookup=1.1)
_COSTS = {
    AVX512: _Costs(35, 2.5, 0.011, 1.4, lane_band=1.8, lane_step=0.8, lane_lookup=0.08),
    AVX2: _AVX2_COSTS,
    NEON: _AVX2_COSTS,
    PORTABLE: _Costs(20, 8, 0.002, 3.3, lane_band=6, lane_step=40, lane_lookup=0.5),
}
_CACHE_BYTES = 2**20


def choose_engines(forest: Forest, fields: Mapping[str, int], sections: Mapping[str, Array]) -> dict[str, list[int]]:
    """The header's `blocks_from` and `use_lanes`."""
    counts = {name: np.size(sections.get(name, ())) for name in fmt.SECTIONS}
    add_values = 0.24 * forest.n_trees * (1 + forest.width // 2 / 4)
    walk = forest.even_steps + 0.4 * forest.n_trees * forest.depth[forest.is_leaf].mean()
    walk *= np.clip(counts["nodes"] * fmt.NODE.itemsize / (3 * _CACHE_BYTES), 1, 5)  # for cache misses
    walk += 0.7 * fields["n_copied"] + 60 * counts["lookups"] + add_values * (forest.width > 1)
    blocks_from, use_lanes = [], []
    for isa in ISAS:
        costs, lookups = _COSTS[isa], 1 << max(fields["n_lane_bytes"] - 1 >> 4, 0).bit_length()
        lanes = counts["lane_bands"] * costs.lane_band + add_values
        lanes += counts["lane_steps"] * (costs.lane_step + lookups * costs.lane_lookup)
        use_lanes.append(int(counts["lane_counts"] > 0 and lanes < walk))
        n_rows = np.arange(1, isa.block_rows + 1)
        losing = n_rows[_block_ns(forest, counts, isa, n_rows) > n_rows * (lanes if use_lanes[-1] else walk)]
        blocks_from.append(int(losing.max(initial=0)) + 1 if counts["groups"] else fmt.NEVER)
    return {"blocks_from": blocks_from, "use_lanes": use_lanes}


def _block_ns(forest: Forest, counts: Mapping[str, int], isa: Isa, n_rows: Array) -> Array:
    costs, n_masks = _COSTS[isa], counts["missing_left"]
    uncached = max(0.0, 1 - _CACHE_BYTES / (n_masks * isa.vector_bytes))
    fixed = 0.75 * n_masks + counts["steps"] * (0.8 + uncached * isa.vector_bytes / 32)
    a_word = counts["bands"] * costs.band + counts["sets"] * costs.set_table + counts["weights"] * costs.weight
    total: Array = fixed + -(-n_rows // isa.vector_bytes) * (a_word + forest.n_trees * forest.width * costs.tree_output)
    return total

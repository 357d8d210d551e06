"""Pack a whole model into the kernel's tables, and choose which engine takes how many rows.

The choice reads only the model, so the same model gives the same tables. Each engine estimates its cost in
nanoseconds, fitted to 35 models on an AMD Zen 5 and within a quarter for nearly all. Only the ratios matter. NEON has
not been timed, and uses the costs of AVX2.
"""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.kernel import format as fmt
from treelr_export.kernel.blocks.pack import blocks_ns, pack_blocks
from treelr_export.kernel.isa import AVX2, ISAS
from treelr_export.kernel.lanes import lanes_ns, pack_lanes
from treelr_export.kernel.slots import Slots, pack_values
from treelr_export.kernel.walk import pack_walk, walk_ns
from treelr_export.model.arrays import Array, Dtype, Floats
from treelr_export.model.forest import Forest
from treelr_export.model.splits import distinct_tests

TreeEngine: TypeAlias = Literal["blocks", "lanes", "walk"]


def pack(
    forest: Forest, bias: Floats, *, n_columns: int, dtype: Dtype, link: int = fmt.IDENTITY, offsets: bool = False
) -> Array:
    """The tables, as uint8. With `offsets`, the last of the `n_columns` are added to the margins, one to each."""
    tests = distinct_tests(forest, dtype)
    slots = Slots(forest)
    fields = {
        "magic": fmt.MAGIC[1],
        "item_size": np.dtype(dtype).itemsize,
        "link": link,
        "n_columns": n_columns,
        "n_offsets": len(bias) if offsets else 0,
        "width": forest.width,
        "n_trees": forest.n_trees,
    }
    sections: dict[str, Array] = {"bias": bias}
    for packed in (
        pack_blocks(forest, tests, dtype),
        pack_values(slots),
        pack_lanes(slots, tests, dtype),
        pack_walk(slots, tests, dtype, n_columns),
    ):
        fields |= packed.fields
        sections |= packed.sections
    header = fields | {f"n_{name}": np.size(sections.get(name, ())) for name in fmt.SECTIONS}
    _check_limits(header)
    del fields["n_routed_steps"]  # only the choice of engines reads it
    return fmt.TREES.serialize(fields | _choose_engines(header, forest), sections)


def _check_limits(header: Mapping[str, int]) -> None:
    n_row_bytes = 2 * fmt.key_bytes(header["n_copied"] + header["n_picks"]) + 8 * header["n_row_words"]
    if header["n_bias"] > fmt.MAX_MARGINS or n_row_bytes > fmt.MAX_ROW_BYTES:
        raise TreeLRError(
            f"The model is past the kernel's limits of {fmt.MAX_MARGINS:,} outputs and 4 million features in use. "
            "Export it with --plain, for onnxruntime's own operators."
        )


def _choose_engines(header: Mapping[str, int], forest: Forest) -> dict[str, list[int]]:
    """The header's `blocks_from` and `use_lanes`, for each instruction set."""
    walk_row_ns = walk_ns(header, forest)
    blocks_from, use_lanes = [], []
    for isa in ISAS:
        lanes_row_ns = lanes_ns(header, isa) if header["n_lane_counts"] else np.inf
        use_lanes.append(int(lanes_row_ns < walk_row_ns))
        if isa is AVX2:  # its costs are those of one row, and four side by side take less
            lanes_row_ns *= 0.72
        n_rows = np.arange(1, isa.block_rows + 1)
        blocks_are_slower = blocks_ns(header, isa, n_rows) > n_rows * min(lanes_row_ns, walk_row_ns)
        blocks_from.append(int(n_rows[blocks_are_slower].max(initial=0)) + 1 if header["n_groups"] else fmt.NEVER)
    return {"blocks_from": blocks_from, "use_lanes": use_lanes}


def engines_of(tables: Array) -> list[TreeEngine]:
    """The engines that can run these tables."""
    header = fmt.TREES.header_of(tables)
    can_run: dict[TreeEngine, bool] = {
        "blocks": header["n_groups"] > 0,
        "lanes": header["n_lane_counts"] > 0,
        "walk": True,
    }
    return [engine for engine in can_run if can_run[engine]]


def forcing(tables: Array, engine: TreeEngine) -> Array:
    """A copy of the tables that runs one engine at every batch size, so that parity can check each."""
    forced = tables.copy()
    header = fmt.TREES.header_of(forced)
    header["blocks_from"] = 1 if engine == "blocks" else fmt.NEVER
    header["use_lanes"] = engine == "lanes"
    return forced

"""Pack a whole model, and choose its engines."""

from typing import Literal, TypeAlias

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.kernel import format as fmt
from treelr_export.kernel.pack.bands import pack_bands
from treelr_export.kernel.pack.costs import choose_engines
from treelr_export.kernel.pack.pieces import pack_pieces
from treelr_export.kernel.pack.rows import RowPacker
from treelr_export.model.arrays import Array, Dtype, Floats
from treelr_export.model.forest import Forest
from treelr_export.model.splits import distinct_tests

Engine: TypeAlias = Literal["blocks", "lanes", "walk"]


def pack(
    forest: Forest, bias: Floats, *, n_columns: int, dtype: Dtype, link: int = fmt.IDENTITY, offsets: bool = False
) -> Array:
    """The tables, as uint8. With `offsets`, the last of the `n_columns` are added to the margins, one to each."""
    tests = distinct_tests(forest, dtype)
    bands, n_mask_groups, masks = pack_bands(forest, tests, dtype)
    rows = RowPacker(forest, tests, dtype)
    (lanes, n_lane_bytes), (walk, n_copied) = rows.lanes(), rows.walk(n_columns)
    n_row_words = int(walk["lookups"]["n_words"].sum())
    if (
        len(bias) > fmt.MAX_MARGINS
        or 2 * fmt.key_bytes(n_copied + len(walk["picks"])) + 8 * n_row_words > fmt.MAX_ROW_BYTES
    ):
        raise TreeLRError(
            f"The model is past the kernel's limits of {fmt.MAX_MARGINS:,} outputs and 4 million features in use. "
            "Export it with --plain, for onnxruntime's own operators."
        )
    sections = {"bias": bias} | bands | pack_pieces(forest, masks) | rows.values() | lanes | walk
    fields = {
        "item_size": np.dtype(dtype).itemsize,
        "link": link,
        "n_columns": n_columns,
        "n_offsets": len(bias) if offsets else 0,
        "width": forest.width,
        "n_trees": forest.n_trees,
        "n_mask_groups": n_mask_groups,
        "n_lane_bytes": n_lane_bytes,
        "n_copied": n_copied,
        "n_row_words": n_row_words,
    }
    return fmt.serialize(fields | choose_engines(forest, fields, sections), sections)


def engines_of(tables: Array) -> list[Engine]:
    header = fmt.header_of(tables)
    held: dict[Engine, bool] = {"blocks": header["n_groups"] > 0, "lanes": header["n_lane_counts"] > 0, "walk": True}
    return [engine for engine, present in held.items() if present]


def forcing(tables: Array, engine: Engine) -> Array:
    """A copy of the tables that runs one engine at every batch size, so that parity can check each."""
    forced = tables.copy()
    header = fmt.header_of(forced)
    header["blocks_from"], header["use_lanes"] = 1 if engine == "blocks" else fmt.NEVER, engine == "lanes"
    return forced

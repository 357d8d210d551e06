"""Pack a whole model, and choose its engines."""

from typing import Literal, TypeAlias

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.kernel import format as fmt
from treelr_export.kernel.pack.bands import pack_bands
from treelr_export.kernel.pack.costs import choose_engines
from treelr_export.kernel.pack.pieces import pack_pieces
from treelr_export.kernel.pack.slots import pack_slots
from treelr_export.model.arrays import Array, Dtype, Floats
from treelr_export.model.forest import Forest

Engine: TypeAlias = Literal["blocks", "lanes", "walk"]


def pack(
    forest: Forest, bias: Floats, *, n_columns: int, dtype: Dtype, link: int = fmt.IDENTITY, offsets: bool = False
) -> Array:
    """The tables, as uint8. With `offsets`, the last of the `n_columns` are added to the margins, one to each."""
    binning = pack_bands(forest, dtype)
    if len(bias) > fmt.MAX_MARGINS or binning.n_rank_bytes + binning.n_set_groups > fmt.MAX_ROW_BYTES:
        raise TreeLRError(
            f"The model is past the kernel's limits of {fmt.MAX_MARGINS:,} outputs, about 32,000 features in use and "
            "500,000 distinct category sets. Export it with --plain, for onnxruntime's own operators."
        )
    sections = {"bias": bias} | binning.sections | pack_pieces(forest, binning.mask) | pack_slots(forest, binning)
    fields = {
        "item_size": np.dtype(dtype).itemsize,
        "link": link,
        "n_columns": n_columns,
        "n_offsets": len(bias) if offsets else 0,
        "width": forest.width,
        "n_trees": forest.n_trees,
        "n_set_groups": binning.n_set_groups,
        "n_rank_bytes": binning.n_rank_bytes,
    }
    return fmt.serialize(fields | choose_engines(forest, binning, sections), sections)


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

"""Check tables that came from a file. Once they pass, no row can make an engine leave its memory or loop for ever."""

from functools import reduce
from operator import and_

from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.blocks.masks import check_bands
from treelr_export.kernel.blocks.route import check_groups
from treelr_export.kernel.builder import I64, PTR, Builder, Value
from treelr_export.kernel.isa import ISAS
from treelr_export.kernel.lanes import check_lanes
from treelr_export.kernel.stage import Require, Tables
from treelr_export.kernel.walk import check_keys, check_walk


def emit_validate(module: ir.Module) -> Builder:
    """`validate(tables, n_bytes, item_size)` gives null, or a message that names the damaged part.

    Fields hold 32 bits and the arithmetic has 64, so a sum or one product of fields cannot overflow.
    """
    b = Builder(module, "validate", [PTR, I64, I64], PTR)
    tables, n_bytes = Tables(b.args[0]), b.args[1]

    def require(part: str, *conditions: Value) -> None:
        with b.when(~reduce(and_, conditions)):
            b.ret(b.constant(f"The kernel tables in this model are damaged ({part}). Export the model again."))

    require("size", n_bytes >= fmt.HEADER.itemsize + fmt.SLACK, n_bytes <= fmt.MAX_BYTES)
    require("format", tables["magic"].equals(fmt.MAGIC), tables["item_size"].equals(b.args[2]))
    end = b.value(fmt.HEADER.itemsize)
    for name, dtype in fmt.SECTIONS.items():  # in order and apart, so that rearranging one changes no other
        require("sections", tables[f"at_{name}"] >= end)
        end = tables[f"at_{name}"] + tables[f"n_{name}"] * dtype.itemsize
    require("sections", end + fmt.SLACK <= n_bytes)
    for check in (_check_header, check_bands, check_groups, check_keys, check_walk, check_lanes):
        check(b, tables, require)
    b.ret(0)
    return b


def _check_header(b: Builder, tables: Tables, require: Require) -> None:
    n_margins = tables["n_bias"]
    require(
        "header",
        n_margins - 1 < fmt.MAX_MARGINS,
        tables["width"] - 1 < n_margins,
        tables["link"] <= fmt.SOFTMAX,
        tables["link"].differs(fmt.LOGISTIC) | n_margins.equals(1),
        tables["n_offsets"].equals(0) | tables["n_offsets"].equals(n_margins),
        tables["n_offsets"] <= tables["n_columns"],
        tables["n_copied"] <= tables["n_columns"],
        tables["n_mask_groups"] <= tables["n_row_words"] * 8,
        tables["n_row_words"] <= tables["n_lookup_words"],
        tables.n_row_bytes <= fmt.MAX_ROW_BYTES,
        tables["n_missing_left"] > fmt.ONES,
        *(tables.for_isa("use_lanes", isa).equals(0) | (tables["n_lane_counts"] > 0) for isa in ISAS),
        *(tables.for_isa("blocks_from", isa).equals(fmt.NEVER) | (tables["n_groups"] > 0) for isa in ISAS),
    )

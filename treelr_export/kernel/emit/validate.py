"""Check tables that came from a file. Once they pass, no row can make an engine leave its memory or loop for ever."""

from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import I64, PTR, Builder, Value
from treelr_export.kernel.emit.state import Tables
from treelr_export.kernel.isa import ISAS

Require = Callable[..., None]


def emit_validate(module: Any) -> Builder:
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
    for check in (_check_header, _check_bands, _check_blocks, _check_readers, _check_walk, _check_lanes):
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


def _check_bands(b: Builder, tables: Tables, require: Require) -> None:
    n_sets = b.variable(0)
    with b.loop(0, tables["n_bands"]) as index:
        band = tables.record("bands", index)
        require("bands", band["n_levels"] - 1 < 8)
        n_stored = b.maximum(1 << band["n_levels"], 16)
        n_sets.value += band["n_sets"]
        require(
            "bands",
            band["column"] < tables["n_columns"],
            (band["first_cut"] + n_stored) * tables["item_size"] <= tables["n_cuts"] * 4,
            band["n_tests"] <= fmt.BAND_THRESHOLDS,
            band["first_mask"] + band["n_tests"] <= tables["n_missing_left"],
            band["first_set"] + band["n_sets"] <= tables["n_sets"],
            n_sets.value <= tables["n_sets"],
        )
    require("sets", tables["n_sets"].equals(tables["n_set_groups"]))
    with b.loop(0, tables["n_sets"]) as index:
        require("sets", tables.section("set_groups").get("u4", index) < tables["n_mask_groups"])


def _check_blocks(b: Builder, tables: Tables, require: Require) -> None:
    n_steps, n_weights = b.variable(0), b.variable(0)
    with b.loop(0, tables["n_groups"]) as index:
        group = tables.record("groups", index)
        size, first = group["size"], n_steps.value
        require(
            "groups",
            group["n_pieces"] - 1 < fmt.GROUP_PIECES,
            (size >= 8) & (size <= fmt.PIECE_LEAVES) & (size & size - 1).equals(0),
            (group["n_steps"] - 1 < size) & (group["n_steps"] % 4).equals(0),
            group["first_output"] + tables["width"] <= tables["n_bias"],
        )
        n_steps.value += group["n_pieces"] * group["n_steps"]
        n_weights.value += group["n_pieces"] * size * tables["width"]
        require("groups", n_steps.value <= tables["n_steps"], n_weights.value <= tables["n_weights"])
        with b.loop(0, group["n_pieces"]) as piece, b.loop(0, group["n_steps"]) as leaf:
            step = tables.section("steps").get(fmt.STEP, first + piece * group["n_steps"] + leaf)
            require("steps", step & 255 < b.maximum(leaf, 1), step >> 8 < tables.n_masks)


def _check_walk(b: Builder, tables: Tables, require: Require) -> None:
    n_trees, n_nodes = b.variable(0), tables["n_nodes"]
    with b.loop(0, tables["n_runs"]) as index:
        run = tables.record("runs", index)
        require("runs", run["n_trees"] > 0, run["first_output"] + tables["width"] <= tables["n_bias"])
        n_trees.value += run["n_trees"]
    require("nodes", n_trees.value.equals(tables["n_trees"]), n_trees.value <= n_nodes)
    with b.loop(0, n_nodes) as index:
        node = tables.record("nodes", index)
        for is_leaf in b.branches(node["next"].equals(index)):
            if is_leaf:
                has_values = (node["key"] - fmt.MISSING_KEY + 1) * tables["width"] <= tables["n_values"]
                require("nodes", node["where"].equals(0), node["key"] >= fmt.MISSING_KEY, has_values)
            else:
                in_row = (node["where"] >> 6) + 8 <= tables.n_row_bytes
                require("nodes", node["next"] > index, node["next"] + 1 < n_nodes, in_row)


def _check_readers(b: Builder, tables: Tables, require: Require) -> None:
    with b.loop(0, tables["n_picks"]) as index:
        require("picks", tables.record("picks", index)["column"] < tables["n_columns"])
    n_words = b.variable(0)
    with b.loop(0, tables["n_lookups"]) as index:
        lookup = tables.record("lookups", index)
        n_words.value += lookup["n_words"]
        require(
            "lookups",
            lookup["column"] < tables["n_columns"],
            lookup["n_cuts"] > 0,
            lookup["first_cut"] + lookup["n_cuts"] <= tables["n_lookup_cuts"],
            n_words.value <= tables["n_row_words"],
            lookup["first_word"] + (lookup["n_cuts"] + 2) * lookup["n_words"] <= tables["n_lookup_words"],
        )


def _check_lanes(b: Builder, tables: Tables, require: Require) -> None:
    n_groups, n_steps = tables["n_lane_counts"], b.variable(0)
    with b.when(n_groups > 0):
        filled = n_groups.equals((tables["n_trees"] + (fmt.LANES - 1)) // fmt.LANES)
        require("lanes", filled, tables["n_lane_slots"].equals(n_groups * fmt.LANES))
    with b.loop(0, tables["n_lane_bands"]) as index:
        band = tables.record("lane_bands", index)
        require(
            "lanes",
            band["column"] < tables["n_columns"],
            (band["first_cut"] + band["last"] + 32) * tables["item_size"] <= tables["n_lane_cuts"] * 4,
            (band["byte_left"] | band["byte_right"]) < 256,
        )
    with b.loop(0, n_groups) as group:
        count = tables.section("lane_counts").get("u4", group)
        require("lanes", count < 256, n_steps.value + count <= tables["n_lane_steps"])
        with b.loop(0, fmt.LANES) as lane:
            last = b.variable(0)  # the highest slot that a row can reach
            with b.loop(0, count) as step:
                cut = tables.record("lane_steps", n_steps.value + step).address("cut").get("u1", lane)
                last.value = b.select(cut < 255, step + 1, last.value)
            slot = tables.section("lane_slots").get("u4", group * fmt.LANES + lane) + last.value
            require("lanes", (slot + 1) * tables["width"] <= tables["n_values"])
        n_steps.value += count

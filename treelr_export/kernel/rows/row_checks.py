"""Check row tables that came from a file, so that no row can take the kernel outside its memory."""

from functools import reduce
from operator import or_

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import I64, Builder, Record, Value
from treelr_export.kernel.rows.row_format import MAX_CATEGORIES, MAX_REGISTERS, STEP_KINDS
from treelr_export.kernel.stage import Require, RowTables, Tables


def check_row_tables(b: Builder, trees: Tables, rows: RowTables, require: Require) -> None:
    n_margins, has_steps = rows["n_bias"], rows["n_steps"] > 0
    trees_fit_steps = trees["n_offsets"].equals(0) & (
        trees["n_bias"].equals(n_margins) | trees["n_bias"].equals(2 * n_margins)
    )
    require(
        "rows",
        rows["n_registers"] <= MAX_REGISTERS,
        n_margins <= rows["n_registers"],
        ~has_steps | (trees_fit_steps & (rows["n_scores"] - 1 < rows["n_registers"])),
        has_steps | (n_margins.equals(trees["n_offsets"]) & rows["n_scores"].equals(0)),
        rows["n_term_weights"] >= rows["n_terms"] * n_margins * 2,
        rows.reads_x_itself | (trees["n_columns"] <= rows["n_columns"] + n_margins + 1),
        ~rows.reads_x_itself | (rows["n_columns"] | trees["n_offsets"]).equals(0),
        rows["only_copies"].equals(0) | (rows["width_X"].equals(trees["n_columns"]) & trees["n_offsets"].equals(0)),
    )
    with b.loop(1, b.maximum(rows["n_text_ends"], 1)) as index:
        start, end = (rows.section("text_ends").get("u4", at) for at in (index - 1, index))
        require("categories", start <= end, end <= rows["n_text"])
    n_stored, n_terms = b.variable(0), b.variable(0)
    with b.loop(0, rows["n_columns"]) as index:
        column = rows.record("columns", index)
        _check_column(b, trees, rows, column, require)
        n_stored.value += column["n_categories"]
        n_terms.value += column["n_terms"]
        require("columns", n_stored.value <= rows["n_text_ends"] + rows["n_keys"], n_terms.value <= rows["n_terms"])
    n_written = b.variable(n_margins)
    with b.loop(0, rows["n_steps"]) as index:
        _check_step(b, rows, step := rows.record("steps", index), require)
        n_written.value += step["n_outputs"]
    require("link", n_written.value.equals(rows["n_registers"]))


def _check_column(b: Builder, trees: Tables, rows: RowTables, column: Record, require: Require) -> None:
    n_categories, source = column["n_categories"], column["input"]
    has_text, has_keys, has_weights = (column[f"first_{name}"].differs(fmt.NEVER) for name in ("end", "key", "weight"))
    require("columns", source <= 2, n_categories <= MAX_CATEGORIES)
    require(
        "columns",
        column["position"] < rows.header.address("width_X").get("u4", source),
        column["tree_column"].equals(fmt.NEVER) | (column["tree_column"] < trees["n_columns"]),
        (source > 0).equals(has_text),
        (source < 2) | has_keys,
        has_text | has_keys | ~has_weights,
        ~has_text | (column["first_end"] + n_categories < rows["n_text_ends"]),
        ~has_keys | (column["first_key"] + n_categories <= rows["n_keys"]),
        ~has_weights | (column["first_weight"] + (n_categories + 2) * rows["n_bias"] <= rows["n_weights"]),
        column["first_term"] + column["n_terms"] <= rows["n_terms"],
    )


def _check_step(b: Builder, rows: RowTables, step: Record, require: Require) -> None:
    n_inputs, n_outputs, n_parameters = step["n_inputs"], step["n_outputs"], step["n_parameters"]

    def is_kind(*names: str) -> Value:
        return reduce(or_, (step["kind"].equals(STEP_KINDS.index(name)) for name in names))

    require(
        "link",
        step["kind"] < len(STEP_KINDS),
        n_inputs > 0,
        step["first_input"] + n_inputs <= step["first_output"],
        step["first_output"] + n_outputs <= rows["n_registers"],
        step["first_parameter"] + n_parameters <= rows["n_parameters"],
        is_kind("affine")
        | (n_outputs + is_kind("standardize").to(I64)).equals(n_inputs + is_kind("complement").to(I64)),
        ~is_kind("standardize") | n_inputs.equals(2),
        ~is_kind("affine") | (n_parameters >= (n_inputs + 1) * n_outputs),
        ~is_kind("interpolate", "log") | (n_parameters >= 2 + is_kind("interpolate").to(I64)),
    )

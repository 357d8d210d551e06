"""Golden rows: generated rows and their scores, kept in the file so that a service can check how it feeds the model.

    {"version": 1, "rows": [{"set": {"age": 31.5, "site": null}, "output": 1, "score": 0.02, "tolerance": 6e-06}, ...]}

`set` holds the values that differ from the previous row, by column name, with null for a missing value.

A few ordinary rows come first. The rest are pairs that differ in one value and in their scores, so a service that
alters that value gets one of the two wrong. A pair holds the neighbours on either side of a threshold (which also
detects lost precision), a missing value and zero, or an unseen category and the one with the highest code point.
A wide model has pairs for only some of its columns, since each pair costs a whole row.
"""

import json
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from treelr_export._format import listing
from treelr_export.export.parity.check_plan import Plan
from treelr_export.export.parity.checker import MAX_VALUES_SHOWN, RoundingError
from treelr_export.export.parity.edge_rows import EdgeRows, block_rows
from treelr_export.export.parity.grid import ORDINARY, terms_by_column
from treelr_export.export.parity.targets import THRESHOLD_SIDE, pack
from treelr_export.export.parity.wide_rows import EngineCall
from treelr_export.graph.metadata import GOLDEN_VERSION, N_ORDINARY_ROWS, read_golden
from treelr_export.model.arrays import Bools, Floats, Ints, offsets, round_down
from treelr_export.model.columns import UNSEEN, Column, Rows, decode, positions
from treelr_export.model.compact import used_columns
from treelr_export.model.scorer import CategoryTerm

TOLERANCE_FACTOR = 3  # times the parity bound
ORDER, MISSING, SPELLING = range(3)  # what a pair tests
MAX_MISSING_PAIRS = 8
PAIRED_VALUES = 1 << 20  # columns that have pairs x all columns
MIN_PAIRED_COLUMNS = 32
MIN_SEPARATION = 1.5  # of a pair's scores, in units of their summed tolerances


@dataclass(frozen=True, eq=False)
class Golden:
    matrix: Floats  # every generated row, encoded
    rows: Rows  # those with a finite score, which are the ones stored
    text: str  # the JSON for the file's metadata

    def check(self, plan: Plan, engines: Mapping[str, EngineCall]) -> None:
        """Score the rows as a service will. Parity does not imply this, as the scores are the NumPy reference's."""
        entries = read_golden(self.text)
        for name, outputs in plan.inputs(engines, self.rows).items():
            for entry, scores in zip(entries, outputs.get("probabilities", outputs.get("prediction", ())), strict=True):
                if not abs(float(scores[entry["output"]]) - entry["score"]) <= entry["tolerance"]:
                    raise RoundingError(
                        f"Parity failed: {name} gives {scores[entry['output']]:.8g} for a golden row that should score "
                        f"{entry['score']}:\n  {listing(list(map(str, entry['cells'].items())), MAX_VALUES_SHOWN)}"
                    )


@dataclass(frozen=True)
class RowPair:
    """Two copies of a row that differ in one column."""

    row: int
    column: int
    values: tuple[float, float]
    kind: int  # ORDER, MISSING or SPELLING


def make_golden(plan: Plan, columns: Sequence[Column]) -> Golden:
    """`columns` are the file's."""
    rng, edges = np.random.default_rng(2), plan.edges
    ordinary = edges.grid.values[edges.grid.draw(N_ORDINARY_ROWS, rng)]
    rows, pairs = _candidates(edges, ordinary[-1], _paired_columns(edges, len(columns)), rng)
    chosen, outputs = _most_sensitive(edges, rows, pairs)
    matrix = np.concatenate([ordinary, _matrix(rows, chosen)])
    scores = edges.scores(matrix)
    if scores.shape[1] == 2:
        ordinary_outputs = np.ones(N_ORDINARY_ROWS, np.int64)
    else:
        ordinary_outputs = scores[:N_ORDINARY_ROWS].argmax(axis=1)
    output = np.concatenate([ordinary_outputs, np.repeat(outputs, 2)])
    score = scores[np.arange(len(matrix)), output]
    tolerance = _tolerance(edges, scores)[np.arange(len(matrix)), output]

    entries: list[dict[str, object]] = []
    previous: dict[str, float | str | None] = {}
    in_file = {column.name for column in columns}
    zeros = dict.fromkeys(sorted(in_file - {column.name for column in edges.scorer.columns}), 0)
    for index, record in enumerate(_records(edges.scorer.columns, matrix, in_file)):
        if np.isfinite(score[index]):
            changed = {name: value for name, value in record.items() if name not in previous or previous[name] != value}
            expected = {"score": float(f"{score[index]:.8g}"), "tolerance": float(f"{tolerance[index]:.2g}")}
            entries.append({"set": changed if entries else changed | zeros, "output": int(output[index]), **expected})
            previous = record
    text = json.dumps({"version": GOLDEN_VERSION, "rows": entries}, separators=(",", ":"), allow_nan=False)
    return Golden(matrix, plan.rows(matrix[np.isfinite(score)]), text)


def _tolerance(edges: EdgeRows, scores: Floats) -> Floats:
    return TOLERANCE_FACTOR * edges.bounds.around(scores, 1e-9)


def _paired_columns(edges: EdgeRows, n_columns: int) -> Bools:
    """Every column, or as many as the width allows, evenly spaced among those in use."""
    scorer = edges.scorer
    used = used_columns(scorer)
    n_paired = min(max(PAIRED_VALUES // n_columns, MIN_PAIRED_COLUMNS), len(used))
    return np.isin(np.arange(len(scorer.columns)), used[np.linspace(0, len(used) - 1, n_paired).round().astype(int)])


def _candidates(edges: EdgeRows, base: Floats, paired: Bools, rng: np.random.Generator) -> tuple[Floats, list[RowPair]]:
    """`base` and copies of it that reach some thresholds of each column, and the pairs to try in those rows."""
    grid, targets, columns = edges.grid, edges.targets, edges.scorer.columns
    chosen = _shallow_thresholds(edges, min(max(2000 // len(columns), 2), 8))
    chosen = chosen[paired[edges.reach.column[targets.node[chosen]]]]
    rows = np.tile(base, (len(chosen) + 1, 1))
    sites: list[tuple[int, int, tuple[float, float]]] = []
    if len(chosen):
        node, position = targets.node[chosen], targets.position[chosen]
        row_of, (first, stop) = pack(grid, edges.reach, node, position, len(chosen), rng)
        constrained = stop < edges.reach.span
        rows[1:][constrained] = grid.values[grid.by_rarity[first[constrained]]]
        for row, column, at in zip(row_of + 1, edges.reach.column[node], position, strict=True):
            near = grid.values[at - 1 : min(at + 2, grid.start[column + 1])]
            sites += [(row, column, (grid.values[at], other)) for other in near[::2] if np.isfinite(other)]
    sites += [(0, column, values) for column, values in _term_extremes(edges) if paired[column]]

    # The category with the highest code point is the likeliest to be damaged by a wrong encoding.
    exotic = {
        index: column.codes[max(column.categories, key=max)]
        for index, column in enumerate(columns)
        if column.categories
    }
    pairs = [RowPair(row, column, values, ORDER) for row, column, values in sites]
    for row, column in dict.fromkeys(site[:2] for site in sites):
        pairs.append(RowPair(row, column, (np.nan, UNSEEN if columns[column].is_text else 0.0), MISSING))
        if column in exotic:
            pairs.append(RowPair(row, column, (exotic[column], UNSEEN), SPELLING))
    return rows, pairs


def _shallow_thresholds(edges: EdgeRows, n_each: int) -> Ints:
    """For each column, the targets at its thresholds that ordinary rows reach most easily."""
    targets, column = edges.targets, edges.reach.column
    usable = np.flatnonzero((targets.kind == THRESHOLD_SIDE) & np.isfinite(edges.grid.values[targets.position]))
    usable = usable[edges.reach.rarity[targets.node[usable]] == ORDINARY]
    node = targets.node[usable]
    depth = edges.scorer.forest.depth[node]
    usable = usable[np.argsort(column[node] * (depth.max(initial=0) + 1) + depth, kind="stable")]
    columns = column[targets.node[usable]]
    shallow: Ints = usable[np.arange(len(usable)) - offsets(np.bincount(columns))[columns] < n_each]
    return shallow


def _term_extremes(edges: EdgeRows) -> Iterator[tuple[int, tuple[float, float]]]:
    """For each term, its column and the two values whose contributions differ most."""
    grid = edges.grid
    for column, terms in enumerate(terms_by_column(edges.scorer)):
        for term in terms:
            if isinstance(term, CategoryTerm) and len(term.categories) > 1:
                ends = round_down(term.categories[np.argsort(term.weights[:, -1], kind="stable")[[0, -1]]], edges.dtype)
            else:
                ends = grid.values[grid.by_rarity[grid.ranks[ORDINARY, grid.start[column : column + 2]] - [0, 1]]]
            yield column, (float(ends[0]), float(ends[1]))


def _matrix(rows: Floats, pairs: Sequence[RowPair]) -> Floats:
    matrix = rows[np.repeat([pair.row for pair in pairs], 2).astype(np.int64)]
    for index, pair in enumerate(pairs):
        matrix[2 * index : 2 * index + 2, pair.column] = pair.values
    return matrix


def _most_sensitive(edges: EdgeRows, rows: Floats, pairs: list[RowPair]) -> tuple[list[RowPair], Ints]:
    """For each column and kind, the pair whose scores differ most, and the output in which they do."""
    best: dict[tuple[int, int], tuple[float, RowPair, int]] = {}
    size = block_rows(edges.scorer) // 2
    for start in range(0, len(pairs), size):
        block = pairs[start : start + size]
        scores = edges.scores(_matrix(rows, block))
        tolerance = _tolerance(edges, scores)
        with np.errstate(invalid="ignore"):
            separations = np.nan_to_num(
                np.abs(scores[::2] - scores[1::2]) / (tolerance[::2] + tolerance[1::2]), posinf=0
            )
        if edges.scorer.classes is not None and separations.shape[1] == 2:
            separations[:, 0] = 0  # computed as `1 - p`, so it is less precise
        for pair, separation in zip(block, separations, strict=True):
            if separation.max() > best.get((pair.kind, pair.column), (MIN_SEPARATION,))[0]:
                best[pair.kind, pair.column] = float(separation.max()), pair, int(separation.argmax())
    surplus = sorted(key for key in best if key[0] == MISSING)[MAX_MISSING_PAIRS:]
    kept = [best[key] for key in sorted(best.keys() - surplus)]
    return [pair for _, pair, _ in kept], np.array([output for *_, output in kept], np.int64)


def _records(
    columns: Sequence[Column], matrix: Floats, wanted: Container[str]
) -> Iterator[dict[str, float | str | None]]:
    rows = decode(columns, matrix)
    numeric, text = positions(columns)
    names = [columns[index].name for index in numeric + text]
    numbers = np.where(np.isnan(rows.numbers), None, rows.numbers.astype(object))  # type: ignore[call-overload]
    for values, categories in zip(numbers.tolist(), rows.text, strict=True):
        cells = zip(names, [*values, *(category or None for category in categories)], strict=True)
        yield {name: value for name, value in cells if name in wanted}

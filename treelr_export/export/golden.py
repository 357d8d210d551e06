"""Golden rows: generated rows and their scores, kept in the file so that a service can check how it feeds the model.

    {"version": 1, "rows": [{"set": {"age": 31.5, "site": null}, "output": 1, "score": 0.02, "tolerance": 6e-06}, ...]}

`set` holds the cells that differ from the row before, by column name, with null for a missing value.

A few ordinary rows come first. The rest are pairs that differ in one cell and in their scores, so that a service that
does not deliver that cell as it is gets one of the two wrong: neighbouring values across a cut (which also shows lost
precision), missing against zero, and a column's most exotic label against an unseen one.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treelr_export.export.parity.checker import Engine, RoundingError
from treelr_export.export.parity.edge_rows import EdgeRows, as_rows, block_rows
from treelr_export.export.parity.grid import PLAIN, terms_by_column
from treelr_export.export.parity.targets import THRESHOLD_SIDE, pack
from treelr_export.graph.metadata import GOLDEN_VERSION, N_ORDINARY_ROWS, read_golden
from treelr_export.model.arrays import Floats, Ints, offsets, round_down
from treelr_export.model.columns import UNSEEN, Column, Rows, decode, positions
from treelr_export.model.scorer import CategoryTerm

SLACK = 3  # times the parity bound
ORDER, MISSING, SPELLING = range(3)  # what a pair tests
MAX_MISSING_PAIRS = 8


@dataclass(frozen=True, eq=False)
class Golden:
    matrix: Floats
    rows: Rows
    text: str

    def check(self, engines: Mapping[str, Engine]) -> None:
        """As a service will. Parity does not imply it, since these scores are the evaluator's, not the library's."""
        entries = read_golden(self.text)
        for name, engine in engines.items():
            outputs = engine(self.rows)
            for entry, scores in zip(entries, outputs.get("probabilities", outputs.get("prediction", ())), strict=True):
                if not abs(float(scores[entry["output"]]) - entry["score"]) <= entry["tolerance"]:
                    raise RoundingError(
                        f"Parity failed: {name} gives {scores[entry['output']]:.8g} for a golden row that should score "
                        f"{entry['score']}:\n  {entry['cells']}"
                    )


@dataclass(frozen=True)
class Pair:
    row: int
    column: int
    values: tuple[float, float]
    tests: int


def make_golden(edges: EdgeRows) -> Golden:
    rng = np.random.default_rng(2)
    ordinary = edges.grid.values[edges.grid.draw(N_ORDINARY_ROWS, rng)]
    rows, pairs = _candidates(edges, ordinary[-1], rng)
    chosen, outputs = _most_telling(edges, rows, pairs)
    matrix = np.concatenate([ordinary, _matrix(rows, chosen)])
    scores = edges.scores(matrix)
    first = scores[:N_ORDINARY_ROWS]
    output = np.concatenate([first.argmax(axis=1) | (first.shape[1] == 2), np.repeat(outputs, 2)])
    score, tolerance = (values[np.arange(len(matrix)), output] for values in (scores, _tolerance(edges, scores)))

    entries, before = [], dict[str, Any]()
    for index, cells in enumerate(_records(edges.scorer.columns, matrix)):
        if np.isfinite(score[index]):
            changed = {name: cell for name, cell in cells.items() if name not in before or before[name] != cell}
            expected = {"score": float(f"{score[index]:.8g}"), "tolerance": float(f"{tolerance[index]:.2g}")}
            entries.append({"set": changed, "output": int(output[index]), **expected})
            before = cells
    text = json.dumps({"version": GOLDEN_VERSION, "rows": entries}, separators=(",", ":"), allow_nan=False)
    return Golden(matrix, as_rows(edges.scorer, matrix[np.isfinite(score)], edges.dtype), text)


def _tolerance(edges: EdgeRows, scores: Floats) -> Floats:
    return SLACK * edges.bounds.around(scores, 1e-9)


def _candidates(edges: EdgeRows, base: Floats, rng: np.random.Generator) -> tuple[Floats, list[Pair]]:
    """`base`, and copies of it that are steered to some cuts of each column; then the pairs to try in those rows."""
    grid, targets, columns = edges.grid, edges.targets, edges.scorer.columns
    chosen = _shallow_cuts(edges, min(max(2000 // len(columns), 2), 8))
    rows = np.tile(base, (len(chosen) + 1, 1))
    sites: list[tuple[int, int, tuple[float, float]]] = []
    if len(chosen):
        node, position = targets.node[chosen], targets.position[chosen]
        row_of, (first, stop) = pack(grid, edges.reach, node, position, len(chosen), rng)
        rows[1:][stop < edges.reach.span] = grid.values[grid.by_grade[first[stop < edges.reach.span]]]
        for row, column, at in zip(row_of + 1, edges.reach.column[node], position, strict=True):
            near = grid.values[at - 1 : min(at + 2, grid.start[column + 1])]
            sites += [(row, column, (grid.values[at], other)) for other in near[::2] if np.isfinite(other)]
    sites += [(0, column, values) for column, values in _term_extremes(edges)]

    exotic = {i: c.codes[max(c.categories, key=max)] for i, c in enumerate(columns) if c.categories}
    pairs = [Pair(row, column, values, ORDER) for row, column, values in sites]
    for row, column in dict.fromkeys(site[:2] for site in sites):
        pairs.append(Pair(row, column, (np.nan, UNSEEN if columns[column].is_text else 0.0), MISSING))
        if column in exotic:
            pairs.append(Pair(row, column, (exotic[column], UNSEEN), SPELLING))
    return rows, pairs


def _shallow_cuts(edges: EdgeRows, n_each: int) -> Ints:
    """For each column, the targets at its cuts that ordinary rows reach most easily."""
    targets, column = edges.targets, edges.reach.column
    usable = np.flatnonzero((targets.kind == THRESHOLD_SIDE) & np.isfinite(edges.grid.values[targets.position]))
    usable = usable[edges.reach.grade[targets.node[usable]] == PLAIN]
    node = targets.node[usable]
    depth = edges.scorer.forest.depth[node]
    usable = usable[np.argsort(column[node] * (depth.max(initial=0) + 1) + depth, kind="stable")]
    columns = column[targets.node[usable]]
    shallow: Ints = usable[np.arange(len(usable)) - offsets(np.bincount(columns))[columns] < n_each]
    return shallow


def _term_extremes(edges: EdgeRows) -> Iterator[tuple[int, tuple[float, float]]]:
    grid = edges.grid
    for column, terms in enumerate(terms_by_column(edges.scorer)):
        for term in terms:
            if isinstance(term, CategoryTerm) and len(term.categories) > 1:
                ends = round_down(term.categories[np.argsort(term.weights[:, -1], kind="stable")[[0, -1]]], edges.dtype)
            else:
                ends = grid.values[grid.by_grade[grid.ranks[PLAIN, grid.start[column : column + 2]] - [0, 1]]]
            yield column, (float(ends[0]), float(ends[1]))


def _matrix(rows: Floats, pairs: Sequence[Pair]) -> Floats:
    matrix = rows[np.repeat([pair.row for pair in pairs], 2).astype(np.int64)]
    for index, pair in enumerate(pairs):
        matrix[2 * index : 2 * index + 2, pair.column] = pair.values
    return matrix


def _most_telling(edges: EdgeRows, rows: Floats, pairs: list[Pair]) -> tuple[list[Pair], Ints]:
    """For each column and test the pair whose scores lie furthest apart, and the output in which they do."""
    best: dict[tuple[int, int], tuple[float, Pair, int]] = {}
    size = block_rows(edges.scorer) // 2
    for start in range(0, len(pairs), size):
        some = pairs[start : start + size]
        scores = edges.scores(_matrix(rows, some))
        tolerance = _tolerance(edges, scores)
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(scores[::2] - scores[1::2]) / (tolerance[::2] + tolerance[1::2]), posinf=0)
        if edges.scorer.classes is not None and gaps.shape[1] == 2:
            gaps[:, 0] = 0  # as `1 - p`, it is the less precise
        for pair, gap in zip(some, gaps, strict=True):
            if gap.max() > best.get((pair.tests, pair.column), (1.5,))[0]:
                best[pair.tests, pair.column] = float(gap.max()), pair, int(gap.argmax())
    surplus = sorted(key for key in best if key[0] == MISSING)[MAX_MISSING_PAIRS:]
    kept = [best[key] for key in sorted(best.keys() - surplus)]
    return [pair for _, pair, _ in kept], np.array([output for *_, output in kept], np.int64)


def _records(columns: Sequence[Column], matrix: Floats) -> Iterator[dict[str, Any]]:
    rows, (numeric, text) = decode(columns, matrix), positions(columns)
    names = [columns[index].name for index in numeric + text]
    numbers = np.where(np.isnan(rows.numbers), None, rows.numbers.astype(object))  # type: ignore[call-overload]
    for cells, labels in zip(numbers.tolist(), rows.text, strict=True):
        yield dict(zip(names, [*cells, *(label or None for label in labels)], strict=True))

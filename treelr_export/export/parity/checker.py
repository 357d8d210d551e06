"""Run rows through the user's library and through every engine, and stop at the first block that disagrees."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from treelr_export._format import listing
from treelr_export.errors import ParityError, TreeLRError
from treelr_export.export.parity.bounds import ABSOLUTE, RELATIVE, Bounds, distance, margin_bounds
from treelr_export.export.parity.edge_rows import EdgeRows, LeafFinder, as_rows, block_rows
from treelr_export.export.parity.report import Parity
from treelr_export.model import evaluate
from treelr_export.model.arrays import Array, Bools, Dtype, Floats, Ints
from treelr_export.model.columns import Rows, encode, positions
from treelr_export.readers.source import ReferenceOutput, Source

Engine = Callable[[Rows], Mapping[str, Array]]
MAX_CELLS_SHOWN = 40


class RoundingError(ParityError):
    """The graph misses the bound, but float64 arithmetic on the same model would not."""


@dataclass(frozen=True, eq=False)
class Batch:
    rows: Rows  # in the graph's input type
    numbers: Ints | None  # where they stand among the user's rows, from 0; None if they are generated
    matrix: Floats
    output: ReferenceOutput
    leaves: Ints


class Comparison:
    """Feed it blocks with `check`, and read the totals."""

    def __init__(
        self, source: Source, engines: Mapping[str, Engine], dtype: Dtype, bounds: Bounds, find_leaves: LeafFinder
    ) -> None:
        self.source, self.scorer, self.engines = source, source.scorer, engines
        self.dtype, self.bounds, self.find_leaves = dtype, bounds, find_leaves
        self.n_scored = self.n_unscored = self.n_leaves_compared = 0
        self.worst_error = self.worst_relative_error = 0.0

    def check(self, rows: Rows, numbers: Ints | None = None) -> None:
        with np.errstate(all="ignore"):
            batch = self._judge(Rows(np.ascontiguousarray(rows.numbers, self.dtype), rows.text), numbers)
            output = batch.output
            if output.leaves is not None:
                self._check_leaves(batch, output.leaves)
                self.n_leaves_compared += int(output.routed.sum())
            expected, unscored = output.scores.astype(np.float64), ~output.scored
            expected[unscored] = evaluate.scores(self.scorer, batch.matrix[unscored], batch.leaves[unscored])
            scored = output.scored & np.isfinite(expected).all(axis=1)
            self.n_scored += int(scored.sum())
            self.n_unscored += int((~scored).sum())
            for name, engine in self.engines.items():
                self._check_outputs(batch, name, engine(batch.rows), expected, scored)

    def _judge(self, rows: Rows, numbers: Ints | None) -> Batch:
        widest = np.promote_types(self.dtype, self.scorer.dtype)
        output = self.source.reference(Rows(rows.numbers.astype(widest), rows.text))
        matrix = encode(self.scorer.columns, rows)
        leaves = self.find_leaves(matrix)
        # The quick leaf finder is trusted only where the library checks it.
        unchecked = ~output.scored if output.leaves is None else ~output.routed
        leaves[unchecked] = evaluate.leaves(self.scorer.forest, matrix[unchecked])
        return Batch(rows, numbers, matrix, output, leaves)

    def _check_outputs(
        self, batch: Batch, engine: str, outputs: Mapping[str, Array], expected: Floats, scored: Bools
    ) -> None:
        scores = outputs["prediction" if self.scorer.classes is None else "probabilities"]
        if scores.shape != expected.shape:
            raise ParityError(
                f"Parity failed: {engine} gives {scores.shape[1]} scores a row, and Python {expected.shape[1]}."
            )
        if "leaves" in outputs:
            self._check_leaf_output(batch, engine, outputs["leaves"])
        self._check_scores(batch, engine, scores, expected, scored)
        if "label" in outputs:
            self._check_labels(batch, engine, outputs["label"], expected)
        if "margin" in outputs:
            self._check_margins(batch, engine, outputs["margin"])

    def _check_leaves(self, batch: Batch, theirs: Array) -> None:
        ours = self.scorer.forest.leaf_id[batch.leaves]
        differs = (ours != theirs) & batch.output.routed[:, None]
        if differs.any():
            row = int(differs.sum(axis=1).argmax())
            tree = int(differs[row].argmax())
            found = f"in tree {tree} it reaches leaf {ours[row, tree]}, and in Python leaf {theirs[row, tree]}"
            raise ParityError(self._failure(batch, "the trees reach other leaves", differs.any(axis=1), row, found))

    def _check_leaf_output(self, batch: Batch, engine: str, leaves: Array) -> None:
        expected = self.scorer.forest.leaf_id[batch.leaves]
        if leaves.shape != expected.shape:
            raise ParityError(f"Parity failed: {engine} has {leaves.shape[1]} trees, and Python {expected.shape[1]}.")
        if (wrong := (leaves != expected).any(axis=1)).any():
            row = int(wrong.argmax())
            tree = int((leaves[row] != expected[row]).argmax())
            found = f"in tree {tree} it gives leaf {leaves[row, tree]}, where {expected[row, tree]} is right"
            raise ParityError(self._failure(batch, f"{engine} gives other leaves", wrong, row, found))

    def _check_scores(self, batch: Batch, engine: str, scores: Array, expected: Floats, scored: Bools) -> None:
        error, bound = distance(scores, expected), self.bounds.around(expected)
        strict = error <= bound
        if len(doubtful := np.flatnonzero(~strict.all(axis=1))):
            self._look_closer(batch, engine, scores, expected, doubtful)

        self.worst_error = max(self.worst_error, float(error[scored].max(initial=0)))
        if self.bounds.scale is None:
            relative = np.where(strict & (error <= RELATIVE * expected), error / expected, 0)
        else:
            relative = error / bound * ABSOLUTE
        self.worst_relative_error = max(self.worst_relative_error, float(np.nanmax(relative[scored], initial=0)))

    def _look_closer(self, batch: Batch, engine: str, scores: Array, expected: Floats, rows: Ints) -> None:
        """Fail unless the library's own rounding explains why these rows miss the relative bound."""
        exact = evaluate.scores(self.scorer, batch.matrix[rows], batch.leaves[rows])
        scores, expected = scores[rows], expected[rows]
        noise = self.bounds.library_noise(expected.astype(batch.output.scores.dtype), exact)
        bound = self.bounds.around(expected, noise)
        excess = np.nan_to_num(distance(scores, expected) / bound, nan=np.inf)
        if excess.max() <= 1:
            return
        worst, output = map(int, np.unravel_index(excess.argmax(), excess.shape))
        row, classes = int(rows[worst]), self.scorer.classes
        reference = "Python" if batch.output.scored[row] else "the plain evaluator (Python raises on this row)"
        found = (
            f"{'the prediction' if classes is None else f'the probability of {classes[output]!r}'} is "
            f"{scores[worst, output]:.9g}, and {reference} gives {expected[worst, output]:.9g}; "
            f"they may differ by {bound[worst, output]:.2g}"
        )
        message = self._failure(batch, f"{engine} gives other scores", excess.max(axis=1) > 1, row, found)
        if (distance(exact, expected) <= bound).all():
            raise RoundingError(message)
        if self.bounds.interpolates and self.scorer.dtype == "float32":
            message += (
                "\nFloat64 arithmetic misses Python's score too. A steep step of an isotonic curve magnifies XGBoost's "
                "own float32 rounding, which no graph can repeat. For such a model, calibrate with method='sigmoid'."
            )
        raise ParityError(message)

    def _check_labels(self, batch: Batch, engine: str, labels: Array, expected: Floats) -> None:
        classes = np.array(self.scorer.classes, object)
        classes = classes.astype(str) if labels.dtype.kind in "OU" else classes.astype(labels.dtype)
        ranked = np.sort(expected, axis=1)
        clear = ranked[:, -1] - ranked[:, -min(2, len(classes))] > 2 * ABSOLUTE
        best = classes[expected.argmax(axis=1)]
        if (wrong := clear & (labels != best)).any():
            row = int(wrong.argmax())
            found = f"the label is {labels[row]}, and the most probable class is {best[row]}"
            raise ParityError(self._failure(batch, f"{engine} gives other labels", wrong, row, found))

    def _check_margins(self, batch: Batch, engine: str, margins: Array) -> None:
        """No library's margin is comparable in general, so the evaluator judges, by what would move a probability."""
        expected = evaluate.margins(self.scorer, batch.matrix, batch.leaves)
        if margins.shape != expected.shape:
            raise ParityError(f"Parity failed: {engine} has {margins.shape[1]} margins, not {expected.shape[1]}.")
        excess = (distance(margins, expected) / margin_bounds(expected)).max(axis=1)
        if (wrong := ~(excess <= 1)).any():
            row = int(excess.argmax())
            found = f"the margin is {listing(margins[row].tolist())}, and should be {listing(expected[row].tolist())}"
            raise RoundingError(self._failure(batch, f"{engine} gives other margins", wrong, row, found))

    def _failure(self, batch: Batch, what: str, wrong: Bools, row: int, found: str) -> str:
        columns, (numeric, text) = self.scorer.columns, positions(self.scorer.columns)
        values = [*batch.rows.numbers[row].tolist(), *batch.rows.text[row]]
        cells = [f"{columns[i].name}={value!r}" for i, value in sorted(zip(numeric + text, values, strict=True))]
        whose = "generated rows" if batch.numbers is None else "of your rows"
        which = "" if batch.numbers is None else f" (row {batch.numbers[row] + 1:,} of your data)"
        return (
            f"Parity failed against {self.source.checked_against}: {what} on {int(wrong.sum()):,} of a block of "
            f"{len(batch.rows):,} {whose}.\nOn the worst row{which}, {found}:\n  {listing(cells, MAX_CELLS_SHOWN)}"
        )


Progress = Callable[[str], None]


def check_parity(
    source: Source,
    engines: Mapping[str, Engine],
    edges: EdgeRows,
    *,
    given: Rows | None = None,
    extra: Iterable[Floats] = (),
    progress: Progress,
) -> Parity:
    """Raise ParityError, or say what was shown. `extra` holds more generated matrices."""
    comparison = Comparison(source, engines, edges.dtype, edges.bounds, edges.find_leaves)
    size, n_given = block_rows(source.scorer), 0 if given is None else len(given)
    n_checked, n_generated = min(n_given, edges.max_rows), 0
    if given is not None:
        chosen = np.linspace(0, n_given - 1, n_checked).round().astype(np.int64)
        for start in range(0, n_checked, size):
            progress(f"Checking parity: {start:,} of your rows")
            comparison.check(given[chosen[start : start + size]], chosen[start : start + size])
    for matrix in _joined(chain(extra, edges.blocks()), size):
        progress(f"Checking parity: {n_generated:,} generated rows")
        comparison.check(as_rows(source.scorer, matrix, edges.dtype))
        n_generated += len(matrix)
    if not comparison.n_scored:
        raise TreeLRError(
            f"Parity cannot be shown: the Python model gave a score for none of the {comparison.n_unscored:,} rows "
            "that were tried. Pass rows that it does score, such as some of its training rows, with --data."
        )
    return Parity(
        checked_against=source.checked_against,
        engines=tuple(engines),
        n_given_rows=n_given,
        n_given_checked=n_checked,
        n_generated_rows=n_generated,
        n_unscored=comparison.n_unscored,
        n_leaves_compared=comparison.n_leaves_compared,
        worst_error=comparison.worst_error,
        worst_relative_error=comparison.worst_relative_error,
        coverage=edges.coverage(),
    )


def _joined(matrices: Iterable[Floats], size: int) -> Iterator[Floats]:
    """Blocks of at most `size` rows and few of them, since a call to a library can cost as much as many rows."""
    waiting: list[Floats] = []
    for matrix in matrices:
        waiting.append(matrix)
        while sum(map(len, waiting)) > size:
            joined = np.concatenate(waiting)
            yield joined[:size]
            waiting = [joined[size:]]
    yield np.concatenate(waiting)

"""The whole parity check of one graph: the user's rows first, then the generated ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Floats
from treelr_export.model.columns import Rows
from treelr_export.parity.comparison import Comparison, Engine
from treelr_export.parity.edge_rows import EdgeRows, as_rows, block_rows
from treelr_export.parity.report import Parity
from treelr_export.readers.source import Source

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
        judged_by=source.judged_by,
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

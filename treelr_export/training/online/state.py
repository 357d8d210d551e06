"""All that a learner remembers between updates: plain arrays, lists and dicts, as they are pickled."""

from dataclasses import dataclass, field, fields
from itertools import repeat
from typing import Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.training.online.base import Distinct
from treelr_export.training.online.learners import LEARNERS, N_LANES

FORMAT_VERSION = 1
INTERCEPT = 0  # the first cell


@dataclass(eq=False)
class Vocabulary:
    """The labels of one ID column, each with a *cell*: one weight for each margin."""

    column: int
    missing: int  # the cell of a missing value
    other: int  # the cell of any label that has none of its own
    cells: dict[str | float, int] = field(default_factory=dict)


@dataclass(eq=False)
class LearnerState:
    """The tables have a row for each leaf value of the base model, then `n_margins` rows for each cell."""

    learner: str
    rate: float | None
    max_labels: int
    n_margins: int
    n_leaf_values: int
    vocabularies: list[Vocabulary]
    weights: Array  # float32, (n_coordinates, N_LANES)
    history: Array  # the same
    held_weights: Array  # the same; `weights` as of the last checkpoint
    last_seen: Ints  # (room for cells,); the last row that reached each
    n_cells: int
    free_cells: list[int] = field(default_factory=list)
    n_rows: int = 0
    next_checkpoint: int = 0
    shares: Floats = field(default_factory=lambda: np.eye(N_LANES)[0])  # of each lane, by `evidence`
    evidence: Floats = field(default_factory=lambda: np.zeros((N_LANES + 2, N_LANES)))  # see `blend`
    pending: list[Array] = field(default_factory=list)  # the rows that are not yet in `evidence`
    learned_files: list[str] = field(default_factory=list)  # SHA-256 of the latest files, to notice a repeat
    version: int = FORMAT_VERSION

    @classmethod
    def start(
        cls, learner: str, rate: float | None, max_labels: int, n_margins: int, n_leaf_values: int, ids: list[int]
    ) -> "LearnerState":
        vocabularies = [Vocabulary(column, 1 + 2 * place, 2 + 2 * place) for place, column in enumerate(ids)]
        n_cells = 1 + 2 * len(ids)
        weights, history, held = (
            np.zeros((n_leaf_values + n_cells * n_margins, N_LANES), np.float32) for _ in range(3)
        )
        last_seen = np.zeros(n_cells, np.int64)
        return cls(
            learner,
            rate,
            max_labels,
            n_margins,
            n_leaf_values,
            vocabularies,
            weights,
            history,
            held,
            last_seen,
            n_cells,
        )

    @property
    def tables(self) -> tuple[Array, Array, Array]:
        return self.weights, self.history, self.held_weights

    def check(self) -> None:
        """Refuse a state that would send the compiled loop outside its tables."""
        check_version(vars(self).get("version"))
        if set(vars(self)) != {own.name for own in fields(self)} or not self._is_whole():
            raise TreeLRError("The learner's saved state is damaged. Update an earlier copy of the model.")

    def _is_whole(self) -> bool:
        shape = (self.n_leaf_values + len(self.last_seen) * self.n_margins, N_LANES)
        cells = [INTERCEPT, *self.free_cells]
        for vocabulary in self.vocabularies:
            cells += [vocabulary.missing, vocabulary.other, *vocabulary.cells.values()]
        return (
            self.learner in LEARNERS
            and all(table.shape == shape for table in self.tables)
            and min(cells) >= 0
            and max(cells) < self.n_cells <= len(self.last_seen)
        )

    def coordinates(self, cells: Ints) -> Ints:
        """(..., n_margins): the rows of the tables that belong to these cells."""
        return self.n_leaf_values + cells[..., None] * self.n_margins + np.arange(self.n_margins)

    def cells_of(self, vocabulary: Vocabulary, distinct: Distinct) -> Ints:
        """The cell of each of the next rows' values. New labels get one, in order of arrival, while there is room."""
        labels, known = distinct.values, vocabulary.cells
        found = np.array([*map(known.get, labels, repeat(-1)), vocabulary.missing], np.int64)
        for place in np.flatnonzero(found < 0).tolist():
            label = labels[place]
            if label == "":
                found[place] = vocabulary.missing
            elif len(known) >= self.max_labels or label in (np.inf, -np.inf):
                found[place] = vocabulary.other
            else:
                found[place] = known[label] = self._new_cell()
        cells: Ints = found[distinct.places]
        np.maximum.at(self.last_seen, cells, np.arange(self.n_rows, self.n_rows + len(cells)))
        return cells

    def forget_stale_labels(self) -> None:
        """Make room in each full vocabulary: the quarter of its labels that has gone longest unseen is forgotten."""
        for vocabulary in self.vocabularies:
            if len(vocabulary.cells) < self.max_labels:
                continue
            labels, cells = list(vocabulary.cells), np.array(list(vocabulary.cells.values()), np.int64)
            n_kept = self.max_labels - self.max_labels // 4
            stale = np.argsort(self.last_seen[cells])[: len(cells) - n_kept]
            for place in stale.tolist():
                self.free_cells.append(vocabulary.cells.pop(labels[place]))
            for table in self.tables:
                table[self.coordinates(cells[stale])] = 0

    def _new_cell(self) -> int:
        if self.free_cells:
            return self.free_cells.pop()
        if self.n_cells == len(self.last_seen):
            more = max(self.n_cells // 2, 256)
            self.last_seen = np.pad(self.last_seen, (0, more))
            self.weights, self.history, self.held_weights = (
                np.pad(table, ((0, more * self.n_margins), (0, 0))) for table in self.tables
            )
        self.n_cells += 1
        return self.n_cells - 1


def check_version(version: Any) -> None:
    if version != FORMAT_VERSION:
        raise TreeLRError(
            f"The updated model has format version {version}, but this treelr-export reads version {FORMAT_VERSION}. "
            "Use the release that wrote it, or a later one."
        )

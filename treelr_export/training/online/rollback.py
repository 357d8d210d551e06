"""Undo the learning of a few rows, at a cost that does not grow with the model."""

from collections.abc import Iterable

from treelr_export.model.arrays import Array, Ints
from treelr_export.training.online.state import LearnerState, Vocabulary, category_digest


class Rollback:
    """The state's fields as they are now. Whatever is then changed in place must be saved first."""

    def __init__(self, state: LearnerState) -> None:
        self._state = state
        self._fields = vars(state) | {"free_weight_indices": list(state.free_weight_indices)}
        self._rows: list[tuple[Array, Ints, Array]] = []
        self._categories: list[tuple[Vocabulary, str | float, int, int | None]] = []

    def save_rows(self, indices: Ints, *tables: Array) -> None:
        self._rows += [(table, indices, table[indices]) for table in tables]

    def save_categories(self, vocabulary: Vocabulary, categories: Iterable[str | float]) -> None:
        for category in categories:
            if category not in vocabulary.weight_indices:
                digest = category_digest(category)
                self._categories.append((vocabulary, category, digest, vocabulary.seen_once.get(digest)))

    def restore(self) -> None:
        for table, indices, values in reversed(self._rows):
            table[indices] = values
        for vocabulary, category, digest, weight_index in reversed(self._categories):
            vocabulary.weight_indices.pop(category, None)
            vocabulary.seen_once.pop(digest, None)
            if weight_index is not None:
                vocabulary.seen_once[digest] = weight_index
        vars(self._state).update(self._fields)

"""What the user gives beside the model, to settle what the model does not record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treelr_export.model.columns import Column, Rows


@dataclass(frozen=True, eq=False)
class Sample:
    """The user's rows. They are read on demand, since a model's columns are known only once it has been read."""

    rows: Callable[[Sequence[Column], bool], Rows]  # every row, with these columns; by name if the flag is set
    sparse: bool = False
    names: tuple[str, ...] | None = None  # the table's header
    float32: bool = False  # every column is float32, so scikit-learn's steps compute in float32

"""From a table and a few options to features and a target, with a line on how each column was read."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import date
from decimal import Decimal
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treelr_export._format import listing
from treelr_export.data.column_names import find_columns, listed, numbered
from treelr_export.data.tables import open_table
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Ints
from treelr_export.training.estimators import TreeLRClassifier, TreeLRRegressor
from treelr_export.training.features import MIN_LABEL_ROWS, as_frame, holds_text, time_order
from treelr_export.training.leaks import find_leaks
from treelr_export.training.problem import Task, TrainingError, divide
from treelr_export.training.target import Kind, Outcome, read_target

MIN_ROWS = 10
TEST_SHARE = 0.2
MAX_TEST_ROWS = 100_000
_DATE = r"\s*(\d{4}[-/]\d{1,2}[-/]\d{1,2}|\d{1,2}[./-]\d{1,2}[./-]\d{4})([ T,]|$)"
_NAMES_A_ROW = re.compile(r"(?i:^|unnamed: 0|.*index.*|(.*[ _.-])?(id|key))|.*[a-z](Id|ID|Number)")


@dataclass(frozen=True)
class TableOptions:
    target: str
    ids: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # features that are not to be taken for leaks, dates or row numbers
    positive: str | None = None
    time: str | None = None
    task: Kind | None = None

    def resolved(self, names: tuple[str, ...]) -> "TableOptions":
        """With each column in the table's own spelling. Lists may be written with commas."""

        def find(option: str, wanted: tuple[str, ...]) -> tuple[str, ...]:
            several = option not in ("target", "time")
            parts = [part for name in wanted for part in (name.split(",") if several and name not in names else [name])]
            parts = [names[-1] if part == "-1" and part not in names else part for part in parts]
            try:
                return tuple(dict.fromkeys(names[place] for place in find_columns(parts, names)))
            except TreeLRError as error:
                hint = " The file has no header, so its columns are numbered from 0." * (names == numbered(len(names)))
                raise TrainingError(f"--{option}: {error}{hint}") from None

        roles = {"target": (self.target,), "time": () if self.time is None else (self.time,), "drop": self.drop}
        found = {option: find(option, wanted) for option, wanted in (roles | {"ids": self.ids}).items()}
        for (first, some), (second, others) in combinations(found.items(), 2):
            if both := set(some) & set(others):
                raise TrainingError(f"Column {listed(sorted(both))} is in --{first} and --{second}. Choose one.")
        target, time = found["target"][0], next(iter(found["time"]), None)
        return replace(
            self, target=target, time=time, drop=found["drop"], ids=found["ids"], keep=find("keep", self.keep)
        )


@dataclass(frozen=True)
class Reading:
    column: str
    role: str  # target, time, number, text, ID, or left out
    detail: str

    def to_dict(self) -> dict[str, str]:
        return asdict(self)


@dataclass(frozen=True, eq=False)
class Prepared:
    X: Any  # a pandas frame of the features, and the time column if there is one
    y: Array  # class indices, or float64 values
    task: Task
    classes: Array | None  # the label of each class index
    target: str
    ids: tuple[str, ...]
    time: str | None
    readings: tuple[Reading, ...]

    @property
    def positive(self) -> Any:
        return self.classes.tolist()[1] if self.classes is not None and self.task == "binary" else None

    def split(self, seed: int = 0) -> tuple[Ints, Ints]:
        """Positions of the training rows and the test rows: the latest, or else a stratified sample."""
        share = min(TEST_SHARE, MAX_TEST_ROWS / len(self.y))
        if self.time is None:
            train, test = divide(self.y, share, seed)
        else:
            order = time_order(self.X[self.time], self.time)
            train, test = (order[part] for part in divide(self.y, share, None))
        if self.classes is not None and len(lost := np.setdiff1d(self.y[test], self.y[train])):
            if self.time is not None:
                raise TrainingError(
                    f"Class {self.classes.tolist()[lost[0]]!r} of the target {self.target!r} is only in the latest "
                    "rows, which are held out for testing. Add earlier rows of it, or leave out --time."
                )
            lonely = np.isin(self.y[test], lost)
            return np.union1d(train, test[lonely]), test[~lonely]
        return train, test

    def estimator(self, **parameters: Any) -> Any:
        """An unfitted estimator for this table."""
        family = TreeLRRegressor if self.classes is None else TreeLRClassifier
        return family(ids=list(self.ids) or None, time=self.time).set_params(**parameters)


def read_prepared(
    path: str | os.PathLike[str],
    options: TableOptions,
    *,
    header: bool | None = None,
    progress: Callable[[float], None] | None = None,
) -> Prepared:
    """Read a CSV or Parquet file. Dropped columns are not parsed, so they may hold anything."""
    named = [options.target, *filter(None, [options.time])]
    file = open_table(path, header=header, hints=[name for name in named if not name.lstrip("-").isdigit()])
    options = options.resolved(file.names)
    times, labels = [] if options.time is None else [options.time], dict.fromkeys(options.ids, ())
    return prepare(file.read(text=options.drop, labels=labels, times=times, progress=progress), options)


def prepare(table: pa.Table, options: TableOptions) -> Prepared:
    names = tuple(table.schema.names)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise TrainingError(f"The table has several columns named {listed(repeated)}. Rename or remove all but one.")
    options = options.resolved(names)
    used = [name for name in names if name not in options.drop]
    tidy = [table[name] if name == options.target else _tidy(table[name], name in options.ids) for name in used]
    frame: Any = as_frame(pa.table(tidy, names=used))
    titled = frame[options.target].notna()
    frame = (frame if titled.all() else frame[titled]).reset_index(drop=True)
    if len(frame) < MIN_ROWS:
        raise TrainingError(
            f"The target {options.target!r} has a value in {len(frame)} rows, but training needs {MIN_ROWS} or more."
        )
    outcome = read_target(frame[options.target], options.target, kind=options.task, positive=options.positive)
    readings = {name: Reading(name, "left out", "by --drop") for name in options.drop}
    readings[options.target] = _target_reading(options.target, outcome, table.num_rows - len(frame))
    if (time := options.time) is not None:
        first, last = frame[time].iloc[time_order(frame[time], time)[[0, -1]]]
        readings[time] = Reading(time, "time", f"{first} to {last}; orders the rows, and is not a feature")
    others = [name for name in names if name not in readings]
    readings |= {name: _reading(frame[name], name, options) for name in others}
    features = [name for name in others if readings[name].role != "left out"]
    suspects = [name for name in others if name in features or readings[name].detail.startswith("dates")]
    _refuse_leaks(frame[[name for name in suspects if name not in options.keep]], outcome, options.target)
    if not features:
        why = "".join(f" {name!r}: {readings[name].detail}." for name in others[:5])
        raise TrainingError(f"The table has no column to learn {options.target!r} from.{why} Add a feature.")
    ids = tuple(name for name in features if name in options.ids)
    X = frame[[name for name in names if name in features or name == time]]
    ordered = tuple(readings[name] for name in names)
    return Prepared(X, outcome.y, outcome.task, outcome.classes, options.target, ids, time, ordered)


def _tidy(cells: Any, is_id: bool) -> Any:
    """Text as pandas would hand it to the model later: the ID 7.0 as 7, and TRUE and FALSE as numbers."""
    if cells.type != pa.string():
        return cells
    if is_id:
        return pc.replace_substring_regex(cells, r"^(-?\d{1,15})[.,]0+$", r"\1")
    if pc.all(pc.match_substring_regex(pc.unique(cells), "(?i)^(true|false)$")).as_py():
        return pc.equal(pc.utf8_lower(cells), "true").cast(pa.float64())
    return cells


def _refuse_leaks(frame: Any, outcome: Outcome, target: str) -> None:
    if leaks := find_leaks(frame, outcome):
        columns = shlex.quote(",".join(leaks))
        raise TrainingError(
            f"Column {listed(leaks)} gives the target {target!r} away: alone, it predicts nearly every row. Such a "
            f"leak is usually recorded after the outcome. Leave it out with --drop {columns}, or pass "
            f"--keep {columns} if it is known at the time of scoring."
        )


def _target_reading(name: str, outcome: Outcome, n_skipped: int) -> Reading:
    if outcome.classes is None:
        detail = f"regression on numbers from {outcome.y.min():g} to {outcome.y.max():g}"
    elif outcome.task == "binary":
        negative, positive = outcome.classes.tolist()
        detail = f"positive is {positive!r} ({outcome.y.mean():.2%} of rows), against {negative!r}"
    else:
        detail = f"{len(outcome.classes)} classes: {listing(outcome.classes.tolist())}"
    return Reading(name, "target", detail + f"; rows without one are skipped: {n_skipped:,}" * bool(n_skipped))


def _reading(cells: Any, name: str, options: TableOptions) -> Reading:
    present = cells.dropna()
    gaps = f", {1 - len(present) / len(cells):.1%} missing" * (len(present) < len(cells))
    if len(present) and not isinstance(present.iloc[0], str | int | float | Decimal | np.number | np.bool_):
        dated = isinstance(present.iloc[0], date)
        return Reading(name, "left out", _DATES if dated else "neither numbers nor text")
    counts = present.value_counts(sort=False)
    counts, is_text = counts[counts > 0], name in options.ids or holds_text(cells)
    if name not in options.keep and (reason := _useless(present, name, len(counts), len(cells), name in options.ids)):
        return Reading(name, "left out", reason)
    if not is_text:
        return Reading(
            name, "number", f"{float(present.min()):g} to {float(present.max()):g}{gaps}" if len(present) else ""
        )
    n_rare = int((counts < MIN_LABEL_ROWS).sum())
    detail = f"{len(counts):,} labels" + f" ({n_rare:,} rare ones pooled)" * bool(n_rare) + gaps
    return Reading(name, "ID" if name in options.ids else "text", detail)


_DATES = "dates; name it in --time, or give the hour and weekday as columns"


def _useless(present: Any, name: str, n_distinct: int, n_rows: int, is_id: bool) -> str | None:
    if not n_distinct:
        return "empty"
    if n_distinct == 1 and len(present) == n_rows:
        return "the same in every row"
    is_text = holds_text(present)
    if is_text and not is_id and present.iloc[:1000].astype("str").str.match(_DATE).all():
        return _DATES
    if n_distinct < n_rows:
        return None
    if is_text or is_id:
        return "a different label in every row"
    if present.dtype.kind in "iu":
        counts_up = n_rows >= 100 and present.max() - present.min() == n_rows - 1 and present.is_monotonic_increasing
        if counts_up or _NAMES_A_ROW.fullmatch(name):
            return "numbers the rows"
    return None

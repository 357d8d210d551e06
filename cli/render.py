"""What every command shows: results, tables and progress. Users' text is never read as markup."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Annotated, Any, Protocol

from cyclopts import Parameter

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Json = Annotated[Flag, Parameter(name="--json", help="Print the report as JSON.")]


class ReportError(Exception):
    """Standard output cannot be written, as on a full disk."""


class Result(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def show(result: Result, as_json: bool) -> None:
    """Print a result's text form, or its `to_dict()`."""
    if as_json:
        print_json(result.to_dict())
    else:
        print_text(str(result))


def print_json(value: Any) -> None:
    print_text(json.dumps(_strict(value), indent=2, allow_nan=False, default=str))


def print_text(text: str) -> None:
    try:
        print(_printable(text), flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ReportError(error.strerror) from error


def note(text: str) -> None:
    """A message for the person at the terminal, kept out of the report."""
    with suppress(OSError):
        print(_printable(text), file=sys.stderr)


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """A bar on a terminal's standard error. Yields `update(description=None, *, advance, completed, total)`.

    Whatever is printed meanwhile is dropped: LightGBM prints its warnings, which would spoil a JSON report.
    """
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        redirect_stdout(nowhere),
        _bar(description, total) as update,
    ):
        yield update


@contextmanager
def _bar(description: str, total: float | None) -> Iterator[Callable[..., None]]:
    if not sys.stderr.isatty():
        yield lambda *_, **__: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(_printable(description), total=total)

        def update(description: str | None = None, **amounts: Any) -> None:
            bar.update(task, description=description and _printable(description), **amounts)

        yield update


def _printable(text: str) -> str:
    """Spell out control characters, which a category could otherwise use to drive the terminal."""
    return text.translate({code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code not in (9, 10)})


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

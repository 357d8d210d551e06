"""Read JSON Lines: one object on each line, whose keys are the columns.

Python's `json` parses each line, and types come from a pass over the whole file. `pyarrow.json` rounds an integer
past 2**63 to a float, takes text that looks like a date for one, and when it streams fails on a key that comes late.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from treelr_export.data.stored import MAX_COLUMNS, Request, RowBlock, line_blocks
from treelr_export.data.table_source import SourceFile
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Ints

_TYPES: dict[frozenset[type], pa.DataType] = {
    frozenset(): pa.null(),
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({str}): pa.string(),
}
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


@dataclass(frozen=True)
class JsonLinesFile:
    file: SourceFile
    names: tuple[str, ...]
    types: Mapping[str, pa.DataType]  # without the keys of mixed type, and those whose integers do not fit
    format: ClassVar[str] = "JSON Lines"
    fixed_columns: ClassVar[bool] = False

    def blocks(self, names: Sequence[str], request: Request) -> Iterator[RowBlock]:
        for lines, rows, done in line_blocks(self.file, len(names)):
            records = _parse(lines, rows)
            yield RowBlock([self._column(records, name, rows, request) for name in names], rows, done)

    def _column(self, records: list[dict[str, Any]], name: str, rows: Ints, request: Request) -> pa.Array:
        values = [record.get(name) for record in records]
        if name not in self.types:
            for row, value in zip(rows, values, strict=True):
                if isinstance(value, dict | list) and name not in request.as_typed:
                    raise TreeLRError(
                        f"Column {name!r} holds a nested value in row {row}: {_cell(value)[:60]}. "
                        "Give each of its parts a key at the top level, or leave the column out."
                    )
            values = list(map(_cell, values))
        try:
            return pa.array(values, self.types.get(name, pa.string()))
        except UnicodeEncodeError as error:
            raise TreeLRError(
                f"Column {name!r} holds half of a surrogate pair in row {rows[values.index(error.object)]}, "
                "which is no character. Fix the value."
            ) from None


def is_json(head: str) -> bool:
    """Also true for an array, and for objects below a comment, which are then refused as JSON and not as CSV."""
    return bool(re.match(r'\ufeff?\s*((//|#|```).*\s+)?(\[\s*)?\{\s*("[^"]*"\s*:|\})', head))


def open_json_lines(file: SourceFile) -> JsonLinesFile:
    kinds: dict[str, set[type]] = defaultdict(set)
    largest: dict[str, int] = defaultdict(int)  # of each key's integers
    for lines, rows, _ in line_blocks(file, 1):
        values = defaultdict(list)
        for record in _parse(lines, rows):
            for name, value in record.items():
                values[name].append(value)
        for name, column in values.items():
            kinds[name].update(map(type, column))
            if int in kinds[name]:
                largest[name] = max([largest[name], *(abs(value) for value in column if type(value) is int)])
        if len(kinds) > MAX_COLUMNS:
            raise TreeLRError(f"It has over {MAX_COLUMNS:,} different keys. Use keys for columns, and not for IDs.")
    if not kinds:
        raise TreeLRError('Its rows have no keys. Give each row its columns, as in {"age": 31}.')
    types = {
        name: dtype
        for name, kind in kinds.items()
        if (dtype := _TYPES.get(frozenset(kind - {type(None)}))) and largest[name] < 2 ** (53 if float in kind else 63)
    }
    return JsonLinesFile(file, tuple(kinds), types)


def _parse(lines: list[str], rows: Ints) -> list[dict[str, Any]]:
    records = []
    for line, row in zip(lines, rows, strict=True):
        try:
            record = _DECODER.decode(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise TreeLRError(
                f"Row {row} is not one whole JSON object: {line[:80]!r}. Save the table as JSON Lines, with an object "
                "on each line (in pandas, orient='records', lines=True)."
            )
        records.append(record)
    return records


def _cell(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

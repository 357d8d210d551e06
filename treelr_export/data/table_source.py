"""The files that make up one table: paths, globs, folders and standard input."""

import codecs
import glob
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TypeAlias

from treelr_export._format import counted
from treelr_export.errors import TreeLRError

STANDARD_INPUT = "-"


@dataclass(frozen=True)
class SourceFile:
    """One file of a table."""

    path: Path
    title: str  # what messages call it
    encoding: str | None = None
    folder: Path | None = None  # the folder that the user named, if the file was found in one


@dataclass(frozen=True)
class TableSource:
    """Where a table is stored. `str()` names it in messages."""

    paths: tuple[str | os.PathLike[str], ...]  # files, globs, folders, or "-" for standard input
    encoding: str | None = None  # of text files; UTF-8 by default
    first_index: int | None = None  # in LibSVM files, the index of the model's first column

    def __post_init__(self) -> None:
        if not self.paths:
            raise TreeLRError("No table was named. Give a file, a folder, or - for standard input.")
        if self.first_index not in (None, 0, 1):
            raise TreeLRError(f"--first-index is {self.first_index}, but must be 0 or 1.")
        try:
            codecs.getincrementaldecoder(self.encoding or "utf-8")
            "a".encode(self.encoding or "utf-8")  # fails for codecs that are not for text, such as zip
        except (LookupError, ValueError):
            raise TreeLRError(
                f"--encoding is {self.encoding!r}, which names no encoding. Try utf-8, utf-16, gb18030 or cp1252."
            ) from None

    @classmethod
    def of(cls, rows: "TableLike", encoding: str | None = None, first_index: int | None = None) -> "TableSource":
        if isinstance(rows, TableSource):
            if encoding is None and first_index is None:
                return rows
            return cls(rows.paths, encoding or rows.encoding, rows.first_index if first_index is None else first_index)
        return cls((rows,) if isinstance(rows, str | os.PathLike) else tuple(rows), encoding, first_index)

    def __str__(self) -> str:
        return self._describe(os.fspath(self.paths[0]))

    @property
    def name(self) -> str:
        """As `str()`, without the folders above."""
        return self._describe(Path(self.paths[0]).name or os.fspath(self.paths[0]))

    def _describe(self, first: str) -> str:
        first = "standard input" if first == STANDARD_INPUT else first
        return first if len(self.paths) == 1 else f"{first} and {counted(len(self.paths) - 1, 'more file')}"

    @property
    def inputs(self) -> list[Path]:
        """The path of every file, which no output may replace."""
        return [file.path for file in self.files]

    @cached_property
    def files(self) -> tuple[SourceFile, ...]:
        """Every file, in the order given. Those of one glob or folder are in natural order: 2 comes before 10."""
        if [os.fspath(path) for path in self.paths].count(STANDARD_INPUT) > 1:
            raise TreeLRError("Standard input can be read only once. Give - once.")
        files = tuple(
            replace(file, encoding=self.encoding) for path in self.paths for file in self._expand(os.fspath(path))
        )
        seen = set()
        for file in files:
            if (real := os.path.realpath(file.path)) in seen:
                raise TreeLRError(f"{file.title} is named twice, so its rows would count twice. Name it once.")
            seen.add(real)
        for folder in dict.fromkeys(file.path.parent for file in files) if len(files) > 1 else ():
            _refuse_table_format(folder)
        return files

    def partition_folders(self) -> list[tuple[str, ...]]:
        """For each file, the folders that lie between it and the one that holds everything that was named."""
        named = {Path(os.path.abspath(file.folder or file.path.parent)).parts for file in self.files}
        depth = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*named, strict=False))))
        return [Path(os.path.abspath(file.path)).parts[depth:-1] for file in self.files]

    def _expand(self, name: str) -> Iterator[SourceFile]:
        if name == STANDARD_INPUT or Path(name).is_fifo():
            yield self._spool(name)
            return
        is_glob = not os.path.lexists(name) and re.search(r"[*?[]", name)
        matches = sorted(glob.glob(name, recursive=True), key=natural_order) if is_glob else [name]
        if is_glob:
            matches = [match for match in matches if Path(match).name != "_SUCCESS"]
            matches = [match for match in matches if "**" not in name or not os.path.isdir(match)]
        if not matches:
            raise TreeLRError(f"No file matches {name}. Check the path.")
        for path in map(Path, matches):
            if path.is_dir():
                yield from _folder_files(path)
            elif path.exists() and not path.is_file():
                raise TreeLRError(f"Cannot read {path}: it is a device. Give a file, or - for standard input.")
            else:
                yield SourceFile(path, str(path))

    def _spool(self, name: str) -> SourceFile:
        """Copy a stream to a temporary file, since a table may be read more than once."""
        title = "standard input" if name == STANDARD_INPUT else name
        if name == STANDARD_INPUT and (sys.stdin is None or sys.stdin.isatty()):
            raise TreeLRError("- stands for standard input, but nothing is piped in. Pipe a table in, or name a file.")
        try:
            folder = Path(tempfile.mkdtemp(prefix="treelr-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            with (folder / "rows").open("wb") as copy:
                if name == STANDARD_INPUT:
                    shutil.copyfileobj(sys.stdin.buffer, copy)
                else:
                    with Path(name).open("rb") as pipe:
                        shutil.copyfileobj(pipe, copy)
        except OSError as error:
            raise TreeLRError(
                f"Cannot copy {title} to a temporary file: {error.strerror}. Set TMPDIR to a folder with room."
            ) from error
        return SourceFile(folder / "rows", title)


TableLike: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | TableSource


def natural_order(path: str | os.PathLike[str]) -> list[str | int]:
    """A sort key that compares runs of digits as numbers."""
    parts = re.split(r"([0-9]+)", os.fspath(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _refuse_table_format(folder: Path) -> None:
    """Only the log of such a table says which of its files are current."""
    root = Path(os.path.abspath(folder))
    while "=" in root.name:  # a partition
        root = root.parent
    is_iceberg = root.name == "data" and glob.glob("*.metadata.json", root_dir=root.parent / "metadata")
    if is_iceberg or any(os.path.isdir(root / log) for log in ("_delta_log", ".hoodie")):
        raise TreeLRError(
            f"{folder} is part of a Delta, Hudi or Iceberg table, whose folder also holds deleted rows. "
            "Save the table as plain Parquet."
        )


def _folder_files(folder: Path) -> list[SourceFile]:
    """The files at any depth, without those that Spark and Hive also skip, such as _SUCCESS and checksums."""

    def refuse(error: OSError) -> None:
        raise TreeLRError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error

    def is_data(name: str) -> bool:
        return not name.startswith(".") and not name.endswith(".crc") and (name[0] != "_" or "=" in name)

    paths = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        _refuse_table_format(Path(parent))
        folders[:] = filter(is_data, folders)
        paths += [Path(parent, name) for name in names if is_data(name)]
    if not paths:
        raise TreeLRError(f"The folder {folder} holds no table. Check the path.")
    return [SourceFile(path, str(path), folder=folder) for path in sorted(paths, key=natural_order)]

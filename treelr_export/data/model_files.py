"""Tell a saved model from a table, where a command takes several of each."""

import re
import zipfile
from pathlib import Path

from treelr_export.data.source import SourceFile
from treelr_export.data.stored import opened, reading

_MODEL_START = re.compile(
    rb"""\x80[\x02-\x05] | [ci][\w.]+\n[\w.]+\n[p(q] | [(\]}][dl]?[pq]  # pickle
    | x[\x01\x9c\xda] | x\^(?![\s!-~]{6}) | \xfd7zXZ | \]\0\0 | \x04"M\x18  # compressed as joblib does, and no table is
    | CBM1 | tree\r?\nversion= | \{L\0 | (\xef\xbb\xbf)?\s*\{\s*"(learner|Config|Model)"\s*:\s*\{""",
    re.VERBOSE,
)


def holds_model(path: Path) -> bool:
    """Whether a file begins like a model in one of the formats that can be loaded. Nothing in it is run."""
    if not path.is_file():
        return False
    with reading(path):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return "schema.json" in archive.namelist()  # skops
        with opened(SourceFile(path, str(path))) as (stream, _):
            return bool(_MODEL_START.match(stream.read(256)))

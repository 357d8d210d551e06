"""Which existing file an output may replace: never an input, and never a file of another kind.

`export.default_names` adds the rule for outputs that the user did not name.
"""

import os
import re
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

from treelr_export.data.atomic import check_writable, writing
from treelr_export.data.model_files import holds_model, is_pickle, start_of
from treelr_export.errors import TreeLRError


class Kind(Enum):
    """What a file holds, as messages say it."""

    ONNX = "an ONNX model"
    PICKLE = "a pickled model"
    MODEL = "a model in a library's own format"
    PICKLED_TABLE = "a pickled table"
    TABLE = "a table or text"
    PAGE = "an HTML page"
    IMAGE = "an image or PDF"
    LIBRARY = "a shared library"
    OTHER = "data of another kind"


_STARTS = {
    Kind.ONNX: rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",  # the IR version, then any later field
    Kind.PICKLED_TABLE: rb"\x80.{,14}pandas[\w.]*.{,4}(DataFrame|Series)",
    Kind.TABLE: rb"PAR1|\xff\xfe|\xfe\xff",  # Parquet, and UTF-16
    Kind.PAGE: rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
    Kind.IMAGE: rb"\x89PNG|%PDF|\xff\xd8\xff|(<\?xml[^>]*>\s*)?<(!DOCTYPE )?svg",
    Kind.LIBRARY: rb"\x7fELF|\xcf\xfa\xed\xfe|MZ.{,2}\0",
}


def check_output(path: Path, kind: Kind, inputs: Iterable[str | os.PathLike[str] | None] = ()) -> None:
    """Refuse an output that cannot be written, or that would replace an input or a file that is not of `kind`.

    Call it before the work starts.
    """
    check_writable(path)
    with writing(path):
        if not path.exists():
            return
        if any(other and os.path.exists(other) and path.samefile(other) for other in inputs):
            raise TreeLRError(f"{path} is also an input, and would be lost. Choose another name for the output.")
    if (found := kind_of(path)) not in (kind, None):
        raise TreeLRError(
            f"{path} holds {found.value}, and the output is {kind.value}. Choose another name, or delete that file."
        )


def kind_of(path: Path) -> Kind | None:
    """What a file holds, by its first bytes. None if it is empty or absent."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        start = start_of(path)
    except TreeLRError:  # a zip file of several members, such as a workbook or a skops file
        return Kind.MODEL if holds_model(path) else Kind.OTHER
    for kind, pattern in _STARTS.items():
        if re.match(pattern, start, re.DOTALL):
            return kind
    if holds_model(path):
        return Kind.PICKLE if is_pickle(start) else Kind.MODEL
    return Kind.OTHER if b"\0" in start else Kind.TABLE

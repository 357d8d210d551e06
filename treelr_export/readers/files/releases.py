"""Which release of each library wrote a file. Loading forgets that, so it is read from the bytes and the warnings."""

import contextlib
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass

from sklearn.exceptions import InconsistentVersionWarning

# XGBoost's "version": [3, 2, 0], in UBJSON (which its pickles hold too) and in JSON.
_XGBOOST_UBJ = re.compile(rb"version\[#L\0{7}\x03i(.)i(.)i(.)", re.DOTALL)
_XGBOOST_JSON = re.compile(rb'"version"\s*:\s*\[\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*\]')
_SKLEARN = re.compile(rb"_sklearn_version.{1,200}?(\d+\.\d+(?:\.\d+)?)", re.DOTALL)


@dataclass(frozen=True)
class Releases:
    """What one file records. A version is None if the file does not say."""

    sklearn: str | None
    xgboost: str | None
    has_dart: bool  # XGBoost's weights for each tree


def releases_in(data: bytes) -> Releases:
    """For scikit-learn this is a guess, since a pickle writes a repeated string once; `sklearn_releases` is certain."""
    if data.startswith(b"PK"):  # a damaged archive raises many types, and is reported when it is loaded
        with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
            data = b"".join(map(archive.read, archive.namelist()))
    elif not data.startswith((b"\x80", b"{")):
        data = data.replace(rb"\u0000", b"\0")  # as pickle's protocol 0 writes it
    found = [tuple(map(ord, parts)) for parts in _XGBOOST_UBJ.findall(data)]
    found = found or [tuple(map(int, parts)) for parts in _XGBOOST_JSON.findall(data)]
    sklearn = _SKLEARN.search(data)
    xgboost = ".".join(map(str, max(found))) if found else None
    return Releases(sklearn[1].decode() if sklearn else None, xgboost, b"weight_drop" in data)


@contextlib.contextmanager
def sklearn_releases() -> Iterator[set[str]]:
    """Collect the releases, other than the installed one, that saved the estimators which load meanwhile."""
    found: set[str] = set()
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", InconsistentVersionWarning)
        yield found
    reports = (warning.message for warning in caught or ())
    found.update(str(r.original_sklearn_version) for r in reports if isinstance(r, InconsistentVersionWarning))

"""Compiled code, kept in the user's cache folder under a name that changes with the code that emitted it."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs

from treelr_export.data.atomic import write_bytes
from treelr_export.errors import TreeLRError


@cache
def _fingerprint() -> str:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        if source.parent.name != "pack":
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("TREELR_CACHE") or platformdirs.user_cache_path("treelr-export")) / _fingerprint()


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from the cache if it is there and whole. A cache that cannot be written only costs time."""
    path = cache_folder() / name
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    built = build()
    with suppress(TreeLRError, OSError):
        write_bytes(path, hashlib.sha256(built).digest() + built)
    return built

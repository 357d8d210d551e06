"""Write a file so that a reader, or a crash, meets the old contents or the new, whole."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from treelr_export.errors import TreeLRError


def spare_inputs(output: Path, inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    if output.exists() and any(path and os.path.exists(path) and output.samefile(path) for path in inputs):
        raise TreeLRError(f"{output} is also an input, and would be lost. Choose another name for the output.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write. It takes the place of `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise TreeLRError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    draft = target.with_name(f".{secrets.token_hex(6)}.{target.name[-200:]}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        raise TreeLRError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        if draft.exists():
            draft.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)

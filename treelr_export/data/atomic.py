"""Write a file atomically: after a crash, or during a concurrent read, it is entirely old or entirely new."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from treelr_export.errors import TreeLRError


def refuse_overwriting_inputs(output: Path, inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    """Refuse an output path that is the same file as one of the inputs."""
    if output.exists() and any(path and os.path.exists(path) and output.samefile(path) for path in inputs):
        raise TreeLRError(f"{output} is also an input, and would be lost. Choose another name for the output.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It replaces `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise TreeLRError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    temporary = target.with_name(f".{secrets.token_hex(6)}.{target.name[-200:]}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        raise TreeLRError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)

"""Let one update of a file run at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from treelr_export.errors import TreeLRError


@contextmanager
def locked(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the operating system's lock on a hidden file beside `path`. It is released if the process dies."""
    target = Path(os.path.realpath(path))
    lock = FileLock(target.with_name(f".{target.name[-50:]}.lock"), mode=0o666)  # other users may update it too
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
    except (OSError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TreeLRError(f"Cannot write {path}: {cause}. Choose another path.") from error
    try:
        yield
    finally:
        if os.name == "posix":  # a waiting `FileLock` notices, and makes a new file. On Windows it removes its own
            with suppress(OSError):
                os.unlink(lock.lock_file)
        lock.release()

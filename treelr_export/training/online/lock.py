"""Let one update of a file run at a time."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treelr_export.errors import TreeLRError

_POLL_SECONDS = 0.1


@contextmanager
def locked(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the operating system's lock on a hidden file beside `path`. It is released if the process dies."""
    target = Path(os.path.realpath(path))
    lock = target.with_name(f".{target.name[-50:]}.lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        while (descriptor := _try_lock(lock)) is None:
            on_wait()
            time.sleep(_POLL_SECONDS)
    except OSError as error:
        raise TreeLRError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error
    try:
        yield
    finally:
        if sys.platform == "win32":  # an open file cannot be removed, so one that another update has opened stays
            os.close(descriptor)
        with suppress(OSError):
            lock.unlink()
        if sys.platform != "win32":
            os.close(descriptor)


def _try_lock(lock: Path) -> int | None:
    """The descriptor that holds the lock, or None if another update has it."""
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            with suppress(OSError):
                os.fchmod(descriptor, 0o666)  # other users may update the model too
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), lock.stat()):  # or else the last holder has just removed it
            return descriptor
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT):
            os.close(descriptor)
            raise
    os.close(descriptor)
    return None

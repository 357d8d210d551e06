"""Write a file atomically: after a crash, or during a concurrent read, it is entirely old or entirely new.

`overwrite` decides which files may be replaced.
"""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treelr_export.errors import TreeLRError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. It replaces `path` if the block ends without an error.

    The new file has the old one's owner, group and mode. A symbolic link stays, and its target is replaced.
    """
    with writing(path):
        target = _target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _draft(target, target.parent) as draft:
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.replace(target)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def check_writable(path: Path) -> None:
    """Raise now if `replacing` would not be able to begin. No file or folder is left behind."""
    with writing(path):
        target = _target(path)
        with _draft(target, next(folder for folder in target.parents if folder.exists())):
            pass


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the operating system's errors into a `TreeLRError` that names the output."""
    try:
        yield
    except OSError as error:
        raise TreeLRError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error


def _target(path: Path) -> Path:
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(mode := path.stat().st_mode):
            found = "a folder" if stat.S_ISDIR(mode) else "a device or a pipe"
            raise TreeLRError(f"Cannot write {path}: it is {found}. Give the name of a file.")
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "you have no permission to change it")
    return Path(os.path.realpath(path))


@contextmanager
def _draft(target: Path, folder: Path) -> Iterator[Path]:
    draft = folder / f".{secrets.token_hex(6)}.{target.name[-50:]}"  # 50 characters take at most 200 of 255 bytes
    draft.touch(exist_ok=False)
    try:
        if target.exists():
            shutil.copystat(target, draft)  # the mode, and on Linux the access control list
            os.utime(draft)
            _copy_owner(target.stat(), draft)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _copy_owner(old: os.stat_result, draft: Path) -> None:
    """Only root can give a file away. Others may replace a file that they share, if everyone can still read it."""
    new = draft.stat()
    if (new.st_uid, new.st_gid) == (old.st_uid, old.st_gid):
        return
    for owner in (old.st_uid, -1):
        with suppress(OSError):
            os.chown(draft, owner, old.st_gid)
            return
    if (old.st_mode >> 3) & 0o7 != old.st_mode & 0o7:  # the group has other rights than everyone
        raise OSError(errno.EPERM, f"the new file could not keep its group ({old.st_gid}), as you are not a member")

"""Replaces a file only once the new one is whole, and clears away what killed saves have left.

Each save works in a hidden folder of its own, and holds a lock on a file there. The system frees
that lock when the process dies, which tells a later save that the folder is abandoned.
"""

import contextlib
import errno
import os
import platform
import re
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_WORK_FOLDER = re.compile(r"\.autocast-([0-9a-f]{8})-[0-9a-f]{16}\.tmp")
# Some file systems have no locks, or none that other hosts see. There only this age is proof.
_ABANDONED_SECONDS = 24 * 3600


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def _lock(file: BinaryIO) -> bool:
    """Lock a file until it is closed, and return whether its file system has locks.

    Raises BlockingIOError if another has the lock, and FileNotFoundError if another had it and
    removed the file.
    """
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    if not os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
        raise FileNotFoundError(file.name)
    return True


def _remove_abandoned(parent: Path) -> None:
    for match in filter(None, map(_WORK_FOLDER.fullmatch, os.listdir(parent))):
        folder = parent / match[0]
        # It may be in use, be another user's, or have just been removed.
        with contextlib.suppress(OSError):
            if folder.is_symlink():
                continue
            idle = time.time() - max(x.lstat().st_mtime for x in (folder, *folder.iterdir()))
            with (folder / "lock").open("ab") as lock:
                if not (_lock(lock) and match[1] == _host()) and idle < _ABANDONED_SECONDS:
                    continue
                shutil.rmtree(folder, ignore_errors=True)
            folder.rmdir()  # NFS keeps an open file, and so its folder, until it is closed.


@contextlib.contextmanager
def _work_folder(parent: Path) -> Iterator[Path]:
    while True:
        folder = parent / f".autocast-{_host()}-{os.urandom(8).hex()}.tmp"
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir(0o700)
            try:
                _lock(stack.enter_context((folder / "lock").open("ab")))
            except (BlockingIOError, FileNotFoundError):
                continue  # Another save found it before it was locked, and took it for abandoned.
            yield folder
            return


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _earlier_mode(path: Path) -> int | None:
    """Return the permissions of the file to be replaced, or raise OSError if it may not be."""
    if not path.exists():
        return None
    if not path.is_file():
        code = errno.EISDIR if path.is_dir() else errno.EINVAL
        raise OSError(code, "It is not a regular file")
    mode = stat.S_IMODE(path.stat().st_mode)
    if path.is_symlink():  # What it points to stays as it is, and may well be read-only.
        return mode | stat.S_IWUSR
    # A rename would not ask, and os.access says yes to root whatever the mode.
    if not mode & 0o222 or not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "It is read-only")
    return mode


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place of the file or the link at `path`."""
    mode = _earlier_mode(path)
    with contextlib.suppress(OSError):  # A folder can allow writing and forbid listing.
        _remove_abandoned(path.parent)
    with _work_folder(path.parent) as folder:
        yield (new := folder / "new")
        _sync(new)
        # safetensors makes its files private. The lock has the permissions that the umask gives.
        new.chmod(stat.S_IMODE((folder / "lock").stat().st_mode) if mode is None else mode)
        new.replace(path)
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        _sync(path.parent)

"""A SQLite ledger serves any number of processes on one host.

It keeps a `-wal` file, a `-shm` file and a `-locks` folder beside the database. Put them on a local
disk, and in containers mount the folder rather than the file.

A new ledger's files are for their owner alone. To share one, give the group the database and its
`-locks` folder. Later files follow the database's mode.
"""

import contextlib
import os
import stat
import threading
from pathlib import Path

# Closing a descriptor drops this process's locks on the file, so none may be connected by then.
_creating = threading.Lock()


def _forget_other_threads() -> None:
    global _creating
    _creating = threading.Lock()


os.register_at_fork(after_in_child=_forget_other_threads)


def create(database: Path) -> None:
    """If it is not there, for its owner alone. SQLite gives `-wal` and `-shm` the same mode."""
    with _creating, contextlib.suppress(OSError):  # SQLite reports what else is wrong
        os.close(os.open(database, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def open_beside(database: Path, path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return os.open(path, os.O_RDWR)
    _share(database, descriptor)
    return descriptor


def make_folder_beside(database: Path, folder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        _share(database, descriptor)
        os.close(descriptor)


def _share(database: Path, new: int) -> None:
    """With those who share the database, whatever this process's umask and group."""
    with contextlib.suppress(OSError):  # some file systems have no owners or modes
        like, own = database.stat(), os.fstat(new).st_mode
        mode = like.st_mode & 0o666 | 0o600
        if stat.S_ISDIR(own):
            mode |= (mode & 0o444) >> 2 | own & stat.S_ISGID
        with contextlib.suppress(OSError):  # a group that this user is not in
            os.fchown(new, like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
        os.fchmod(new, mode)


def sync(path: Path) -> None:
    """A file's content, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

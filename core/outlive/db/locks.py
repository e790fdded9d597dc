"""File locks beside a SQLite database: whose turn it is to write, and who is alive.

They are on files of their own, because closing any descriptor of the database file would drop
SQLite's locks on it.
"""

import contextlib
import fcntl
import os
import time
import weakref
from pathlib import Path

from outlive.db import files
from outlive.errors import DatabaseUnavailable


def _try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class Locks:
    """As a context manager, the turn to write. One thread of a process uses it at a time.

    Commits, and the checkpoints that they trigger, happen under it: most SQLite versions can lose
    committed pages when one connection checkpoints while another commits.
    """

    def __init__(self, database: Path, owner: str, timeout: float) -> None:
        self._database = database
        self._timeout = timeout
        self._folder = database.with_name(f"{database.name}-locks")
        files.create(database)
        files.make_folder_beside(database, self._folder)
        self._mine = self._folder / f"{owner}.owner"
        self._descriptors: list[int] = []
        self._close = weakref.finalize(self, _close_all, self._descriptors)
        self._close.atexit = False  # the writer thread may still be using them
        self._turn = self._open(self._folder / "write")
        self._next = self._open(self._folder / "next")
        self._announced = False

    def _open(self, path: Path) -> int:
        self._descriptors.append(files.open_beside(self._database, path))
        return self._descriptors[-1]

    def __enter__(self) -> None:
        deadline = time.monotonic() + self._timeout
        # A waiter holds `next`, so that a busy writer cannot take turn after turn past it. That is
        # a courtesy: a waiter that is frozen must not stop the others.
        in_line = self._poll(self._next, min(deadline, time.monotonic() + 0.05))
        try:
            if not self._poll(self._turn, deadline):
                raise DatabaseUnavailable(
                    f"Another process has been writing to {self._database} for "
                    f"{self._timeout:g} s. If it is frozen, continue it or end it."
                )
        finally:
            if in_line:
                fcntl.flock(self._next, fcntl.LOCK_UN)
        if not self._announced:
            try:
                self._announce()
            except BaseException as error:
                self.__exit__()
                if isinstance(error, OSError):
                    raise DatabaseUnavailable(f"Cannot write in {self._folder}: {error}") from error
                raise

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._turn, fcntl.LOCK_UN)

    @staticmethod
    def _poll(descriptor: int, deadline: float) -> bool:
        pause = 0.0002
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 1.2, 0.005)
        return True

    def _announce(self) -> None:
        """Hold a lock for as long as this process lives: the kernel drops it on any death."""
        for path in self._folder.glob("*.owner"):
            with contextlib.suppress(OSError):
                if self.is_dead(path.stem) and time.time() - path.stat().st_mtime > 86400:
                    path.unlink()
        fcntl.flock(self._open(self._mine), fcntl.LOCK_EX)
        self._announced = True

    def is_dead(self, owner: str) -> bool:
        try:
            descriptor = os.open(self._folder / f"{owner}.owner", os.O_RDONLY)
        except OSError:
            return False  # a missing file proves nothing; the lease decides
        try:
            return _try_lock(descriptor, fcntl.LOCK_SH)
        finally:
            os.close(descriptor)

    def close(self, *, inherited: bool = False) -> None:
        if not inherited:
            self._mine.unlink(missing_ok=True)
        self._close()

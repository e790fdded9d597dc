"""Finds out whether async code holds up its event loop."""

import contextlib
import sys
import threading
from types import BuiltinFunctionType


class Watch:
    """Notes each call on this thread that reaches a database, takes a file lock, sleeps or joins.

    A wait for another thread's result counts too.
    """

    BUILT_IN = frozenset({"sleep", "flock", "fsync", "connect"})
    WAITS = frozenset({threading.Condition.wait.__code__, threading.Thread.join.__code__})

    def __init__(self):
        self.seen = set()

    def __call__(self, frame, event, called):
        if event == "c_call" and isinstance(called, BuiltinFunctionType):
            in_sqlite = type(called.__self__).__module__ == "sqlite3"
            if in_sqlite or called.__name__ in self.BUILT_IN:
                self.seen.add(called.__qualname__)
        elif event == "call":
            module = frame.f_globals.get("__name__", "")
            if module in ("psycopg.connection", "psycopg.cursor", "outlive.db.pipeline"):
                if frame.f_code.co_name in ("connect", "execute", "flush", "rollback", "close"):
                    self.seen.add(frame.f_code.co_qualname)
            elif frame.f_code in self.WAITS and not self._is_instant(frame):
                self.seen.add(frame.f_code.co_qualname)

    @staticmethod
    def _is_instant(wait):
        starts_a_thread = wait.f_back.f_back.f_code is threading.Thread.start.__code__
        return starts_a_thread or wait.f_locals["timeout"] == 0


@contextlib.contextmanager
def blocking_calls():
    """Yields the names of what `Watch` notes on this thread within the block."""
    previous, watch = sys.getprofile(), Watch()
    sys.setprofile(watch)
    try:
        yield watch.seen
    finally:
        sys.setprofile(previous)

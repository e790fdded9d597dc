"""Calling obstore, also in the child of a fork.

Its threads do not outlive a fork, and it does not start them again, so a request would wait for
ever. Such a child hands its requests to processes that run this file, which imports no Outlive.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Reply(NamedTuple):
    content: bytes | None = None
    error: str | None = None
    not_found: bool = False


def _perform(store: Any, verb: str, path: str, data: bytes | None) -> tuple[Any, ...]:
    from obstore.exceptions import BaseError

    try:
        if verb == "get":
            return (bytes(store.get(path).bytes()),)
        if verb == "put":
            # A kill would leave the parts of a multipart upload where no delete reaches them.
            store.put(path, data, use_multipart=False)
        else:
            store.delete(path)
    except (BaseError, OSError) as error:
        return None, str(error), isinstance(error, FileNotFoundError)
    return ()


class _Process:
    has_threads = False
    has_lost_them = False
    idle: list["subprocess.Popen[bytes]"] = []  # noqa: RUF012


def ask(store: Any, verb: str, path: str, data: bytes | None = None) -> Reply:
    if not _Process.has_lost_them:
        _Process.has_threads = True
        return Reply(*_perform(store, verb, path, data))
    try:
        request = pickle.dumps((store, verb, path, data))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        return Reply(error=f"it cannot be used after a fork, unless it can be pickled ({error}).")
    try:
        helper = _Process.idle.pop()
    except IndexError:
        pipe, paths = subprocess.PIPE, {"PYTHONPATH": os.pathsep.join(sys.path)}
        # In a session of its own, since a signal to this one may leave writes to be finished.
        command = [sys.executable, "-P", __file__]
        helper = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=os.environ | paths, start_new_session=True
        )
    assert helper.stdin and helper.stdout
    try:
        helper.stdin.write(request)
        helper.stdin.flush()
        reply = Reply(*pickle.load(helper.stdout))
    except (OSError, EOFError, pickle.UnpicklingError):
        helper.kill()
        helper.wait()
        return Reply(error="the process that asks it for this one has ended.")
    _Process.idle.append(helper)
    return reply


def _before_fork() -> None:
    """The application may have used obstore itself."""
    if "obstore" in sys.modules and not _Process.has_threads:
        try:
            names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        except OSError:
            names = []
        _Process.has_threads = not names or any(name.startswith("tokio") for name in names)


def _in_child() -> None:
    _Process.has_lost_them |= _Process.has_threads
    _Process.idle = []


if __name__ == "__main__":
    while True:  # until the process that it serves has ended
        try:
            pickle.dump(_perform(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            os._exit(0)
else:
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)

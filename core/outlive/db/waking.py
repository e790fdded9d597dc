"""Telling event loops, from another thread, that writes have ended."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator

_Calls = list[Callable[[], object]]


class _Held(threading.local):
    calls: dict[asyncio.AbstractEventLoop, _Calls] | None = None


_held = _Held()


def call_soon(loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
    if _held.calls is None:
        _wake(loop, [call])
    else:
        _held.calls.setdefault(loop, []).append(call)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wake each loop once, on leaving.

    Woken one by one, the writers of a group come back one by one, and no longer share a commit.
    """
    held: dict[asyncio.AbstractEventLoop, _Calls] = {}
    _held.calls = held
    try:
        yield
    finally:
        _held.calls = None
        for loop, calls in held.items():
            _wake(loop, calls)


def _wake(loop: asyncio.AbstractEventLoop, calls: _Calls) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has been closed
        loop.call_soon_threadsafe(lambda: [call() for call in calls])

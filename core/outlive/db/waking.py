"""Telling event loops, from another thread, that reads and writes have ended."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_Calls = list[Callable[[], object]]


class _Held(threading.local):
    calls: dict[asyncio.AbstractEventLoop, _Calls] | None = None


_held = _Held()


async def result(future: Future[T], *, outlast_cancellation: bool) -> T:
    """Await `future`, in fewer turns of the loop than `asyncio.wrap_future` takes."""
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    future.add_done_callback(lambda _: _call_soon(loop, wake))
    try:
        await waiter
    except asyncio.CancelledError:
        while outlast_cancellation and not future.done():
            waiter = loop.create_future()
            with contextlib.suppress(asyncio.CancelledError):
                await waiter
        future.cancel()  # a read that has not begun
        raise
    return future.result()


def _call_soon(loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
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

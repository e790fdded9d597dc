"""Work that goes on when its caller stops waiting for it."""

import asyncio
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from outlive.base.flow import Flow, for_future

T = TypeVar("T")

_tasks: set[asyncio.Task[Any]] = set()  # a loop keeps only weak references to its tasks
_starting = threading.Lock()
_this_thread = threading.local()
"""On the thread of a loop of `block_on`'s, its `level`."""
_level = contextvars.ContextVar("outlive_loop_level", default=0)


def spawn(
    work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """Start a task that nobody has to await. Its outcome is in the ledger either way."""
    if context is not None and hasattr(_this_thread, "level"):
        context.run(_level.set, _this_thread.level)
    task = asyncio.get_running_loop().create_task(work, context=context)
    _tasks.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled():
        task.exception()


async def outcome(task: asyncio.Task[T]) -> T:
    """Await `task`. Being cancelled leaves it running."""
    await asyncio.wait([task])
    return task.result()


async def in_thread(fn: Callable[[], T]) -> T:
    """Run a long function on a thread of its own, where it cannot starve the loop's small pool."""
    return await asyncio.wrap_future(on_thread(fn))


def on_thread(fn: Callable[[], T]) -> Future[T]:
    """The process can exit while it runs."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(for_future(fn))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


@functools.cache
def _loop(process: int, level: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        _this_thread.level = level
        while True:
            # asyncio lets these out of the loop after giving them to the task that raised them.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="outlive-loop", daemon=True).start()
    return loop


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Run async work from sync code.

    Every call shares one loop, because model clients keep connections that are tied to theirs.
    Sync code that is blocking that very loop gets the next.
    """
    level = _this_thread.level + 1 if hasattr(_this_thread, "level") else _level.get()
    with _starting:
        loop, context = _loop(os.getpid(), level), contextvars.copy_context()
    context.run(_level.set, level)
    return context.run(asyncio.run_coroutine_threadsafe, work, loop).result()


@dataclass(slots=True)
class _Awaiting:
    make: Callable[[], Coroutine[Any, Any, Any]]

    def run(self) -> Any:
        return block_on(self.make())

    def arun(self) -> Awaitable[Any]:
        return self.make()


def awaiting(make: Callable[[], Coroutine[Any, Any, T]]) -> Flow[T]:
    """Async work as a step of a flow. What it spawns goes on, since its loop does."""
    return (yield _Awaiting(make))  # type: ignore[no-any-return]

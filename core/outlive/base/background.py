"""Work that goes on when its caller stops waiting for it."""

import asyncio
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from outlive.base.flow import for_future
from outlive.errors import UsageError

T = TypeVar("T")

_tasks: set[asyncio.Task[Any]] = set()  # a loop keeps only weak references to its tasks
_starting = threading.Lock()


def spawn(
    work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """Start a task that nobody has to await. Its outcome is in the ledger either way."""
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
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(for_future(fn))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(future)


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # asyncio lets these out of the loop after giving them to the task that raised them.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="outlive-loop", daemon=True).start()
    return loop


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Run async work from sync code.

    Every call shares one loop, because model clients keep connections that are tied to theirs.
    """
    with _starting:
        loop = _loop(os.getpid())
    with contextlib.suppress(RuntimeError):
        if asyncio.get_running_loop() is loop:
            work.close()
            raise UsageError("This call would block the loop that it needs. Await its async form.")
    return asyncio.run_coroutine_threadsafe(work, loop).result()

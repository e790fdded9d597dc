"""A run's live events, for a reader who may go away."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self

from outlive.base import background
from outlive.errors import UsageError
from outlive.kernel.driving import Driver
from outlive.kernel.execution import outside_any_run
from outlive.runs.model import Run

_END = object()


class RunStream:
    """The framework's own events for one run: what `stream` and `resume_stream` return.

    ```python
    stream = support.stream("Where is order 17?", thread="t1", user="ann")
    async for event in stream:  # as your framework gives them
        ...
    print(stream.run.status)
    ```

    These are live objects, so they come only from this process: from the call itself, or from a
    worker here that has taken the run. They have no cursor, and a continued run may give those of
    its earlier part again. `ledger.runs.events` works from any process and repeats nothing.

    If a worker here is already executing a run that was never streamed, it hands the run back after
    the step in hand, so that the rest can be. If that step is the last, or the run has a sandbox or
    has used a local tool, the stream gives only the outcome.
    """

    def __init__(
        self,
        run_id: str,
        driver: Callable[[Callable[[Any], None]], Driver],
        then: Callable[[Run], Awaitable[Run]] | None = None,
    ) -> None:
        self._then = then
        self._run: Run | None = None
        self.run_id = run_id
        self._driver = driver(self._emit)
        self._task: asyncio.Task[Run] | None = None
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self._read = self._abandoned = False

    @property
    def run(self) -> Run:
        """The outcome, once the stream has been read to its end."""
        if self._task is None or not self._task.done():
            raise UsageError("The stream has not ended. Iterate it to its end first.")
        return self._run or self._task.result()

    async def start(self) -> Self:
        """Return once the input is committed, or raise the refusal.

        Call it before you begin an HTTP response, while you can still choose its status.
        """
        if self._task is None:
            self._task = background.spawn(self._driver.outcome(), outside_any_run())
            self._task.add_done_callback(lambda _: self._emit(_END))
        await self._driver.answered.wait()
        if not self._driver.accepted:
            await background.outcome(self._task)
        return self

    def _emit(self, event: Any) -> None:
        """A worker may be on another thread."""
        if self._task is not None and not self._abandoned:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                self._task.get_loop().call_soon_threadsafe(self._events.put_nowait, event)

    async def __aiter__(self) -> AsyncIterator[Any]:
        if self._read:
            raise UsageError("A stream is read once. To catch up, use ledger.runs.events.")
        self._read = True
        try:
            await self.start()
            while (event := await self._events.get()) is not _END:
                yield event
        finally:
            self._abandoned = True
        assert self._task is not None
        run = self._task.result()
        self._run = await self._then(run) if self._then else run

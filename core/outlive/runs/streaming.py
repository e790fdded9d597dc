"""A run's live events, for a reader who may go away."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from outlive import background
from outlive.errors import UsageError
from outlive.runs.execution import outside_any_run
from outlive.runs.model import Run

_END = object()


class RunStream:
    """Iterate it for the framework's own events; then `run` is the outcome.

    Only what this process executes is streamed. `ledger.runs.follow` works from anywhere.
    """

    def __init__(
        self, run_id: str, drive: Callable[[Callable[[Any], None]], Coroutine[Any, Any, Run]]
    ) -> None:
        self.run_id = run_id
        self._drive = drive
        self._task: asyncio.Task[Run] | None = None

    @property
    def run(self) -> Run:
        if self._task is None or not self._task.done():
            raise UsageError("The stream has not ended. Iterate it to its end first.")
        return self._task.result()

    async def __aiter__(self) -> AsyncIterator[Any]:
        if self._task is not None:
            raise UsageError("A stream is read once. To catch up, use ledger.runs.follow.")
        events: asyncio.Queue[Any] = asyncio.Queue()
        listening = True

        def emit(event: Any) -> None:
            if listening:
                events.put_nowait(event)

        self._task = background.spawn(self._drive(emit), outside_any_run())
        self._task.add_done_callback(lambda _: emit(_END))
        try:
            while (event := await events.get()) is not _END:
                yield event
        finally:
            listening = False
        self._task.result()

"""What an end user may be told. Outlive's own errors name other people, runs and hosts."""

import inspect
from collections.abc import Callable
from typing import Any

from starlette.concurrency import run_in_threadpool

from outlive.base import flow
from outlive.base.telemetry import log
from outlive.errors import DatabaseUnavailable, OutliveError, UnstorableValue, UsageError
from outlive.history.threads import ThreadOwnedByAnother
from outlive.runs.model import RunConflict, ThreadWaiting
from outlive.waits.model import WaitClosed


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


_TOLD: dict[type[OutliveError], tuple[int, str]] = {
    RunConflict: (409, "This id was used for another message. Give each its own."),
    ThreadWaiting: (409, "This thread waits for something else first, so the message was refused."),
    ThreadOwnedByAnother: (409, "This threadId cannot be used. Choose another."),
    WaitClosed: (409, "The interrupt has expired or has another answer. Cancel it to go on."),
    UnstorableValue: (422, "What was sent cannot be stored. It may be too large."),
    DatabaseUnavailable: (503, "The service is unavailable. It is safe to send this again."),
}


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UsageError):
        return Refusal(422, str(error))
    told = next((told for kind, told in _TOLD.items() if isinstance(error, kind)), None)
    refusal = Refusal(*told or (500, "Something went wrong. It is safe to send this again."))
    if refusal.status >= 500:
        log.error("An AG-UI request could not be served.", exc_info=error)
    return refusal


async def asked(fn: Callable[..., Any], *args: object) -> Any:
    """What a function of the application says. A sync one may block, so it gets a thread."""
    answer = fn(*args) if flow.is_async(fn) else await run_in_threadpool(fn, *args)
    return await answer if inspect.isawaitable(answer) else answer

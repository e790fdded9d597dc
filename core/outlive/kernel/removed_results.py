"""A run that was asked for, and has been removed before a replay could be given its result."""

from typing import Any

from pydantic import PrivateAttr

from outlive.base import flow
from outlive.base.flow import Flow
from outlive.kernel.attempt import Attempt
from outlive.runs.model import Run, RunStatus


def guarded(attempt: Attempt, key: bytes, run: Run, *, is_new: bool = False) -> Flow[Run]:
    """Code that took a missing result for none might do the work another way, so reading it stops.

    Many callers never read it, and those go on. So does a call that `is_new`: it has missed none.
    """
    if not run.removed or run.status is not RunStatus.COMPLETED:
        return run
    now = flow.call(lambda: 0 if is_new else attempt.number, inline=True)
    since = yield from attempt.first_seen(f"removed {key.hex()}", "removed", now)
    if since <= attempt.trail.record.allowed:
        return run
    gone = _Removed.model_construct(**dict(run))
    gone._attempt = attempt
    return gone


class _Removed(Run):
    _attempt: Attempt | None = PrivateAttr(default=None)

    def __getattribute__(self, name: str) -> Any:
        if name in ("output", "text", "__dict__") and self._attempt is not None:
            self._attempt.diverged(
                f"it needs the result of run {self.id!r}, which has been removed"
            )
        return super().__getattribute__(name)

"""A run that was asked for, and has been removed before a replay could be given its result."""

from typing import Any

from pydantic import PrivateAttr

from outlive.kernel.attempt import Attempt
from outlive.runs.model import Run, RunStatus


def check_it_is_there(attempt: Attempt, run: Run) -> None:
    """Code that took a missing result for none might do the work another way."""
    if run.removed and run.status is RunStatus.COMPLETED and not attempt.trail.record.allowed:
        attempt.diverged(f"it needs the result of run {run.id!r}, which has been removed")


def guarded(attempt: Attempt, run: Run) -> Run:
    """Many callers never read the result, and those go on."""
    if not run.removed:
        return run
    gone = _Removed.model_construct(**dict(run))
    gone._attempt = attempt
    return gone


class _Removed(Run):
    _attempt: Attempt | None = PrivateAttr(default=None)

    def __getattribute__(self, name: str) -> Any:
        if name in ("output", "text") and self._attempt is not None:
            check_it_is_there(self._attempt, self)
        return super().__getattribute__(name)

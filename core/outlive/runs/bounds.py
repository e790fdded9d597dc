"""Whether a run's deadline and budget still allow new work."""

import time

from outlive.db import Row, Tx
from outlive.runs.model import OutOfBounds, RunReason
from outlive.usage import budgets


class Bounds:
    def __init__(self, claimed: Row) -> None:
        self._run = claimed
        # By the database's clock at the claim, and from there by one that nobody sets.
        left = None if claimed.deadline_at is None else claimed.deadline_at - claimed.updated_at
        self._deadline = None if left is None else time.monotonic() + left

    def overdue(self) -> OutOfBounds | None:
        if self._deadline is None or time.monotonic() < self._deadline:
            return None
        return OutOfBounds("Its deadline has passed.", RunReason.DEADLINE)

    def exceeded(self, tx: Tx, model_call: bool) -> OutOfBounds | None:
        if why := budgets.used_up(tx, self._run, model_call=model_call):
            return OutOfBounds(why, RunReason.BUDGET)
        return self.overdue()

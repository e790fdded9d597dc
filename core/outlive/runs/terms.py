"""What an agent's declaration says of its runs, and each claim applies."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from outlive.db import Row, Tx
from outlive.db.records import seconds
from outlive.effects.policy import names_of
from outlive.errors import UsageError
from outlive.runs.limits import Limit, Rule, rules_of
from outlive.runs.model import RunStatus
from outlive.usage import budgets
from outlive.usage.budgets import Budget

_UNDOABLE = (RunStatus.FAILED, RunStatus.CANCELLED)


@dataclass(frozen=True)
class Terms:
    rules: tuple[Rule, ...] = ()
    deadline: float | None = None
    budget: Budget | None = None
    undo_on: str | None = None
    """Statuses, separated by spaces."""

    @classmethod
    def of(
        cls,
        limits: Limit | Collection[Limit],
        deadline: timedelta | float | None,
        budget: Budget | None,
        undo_on: Collection[str],
    ) -> Self:
        span = None if deadline is None else seconds(deadline, "deadline")
        if span == 0:
            raise UsageError("deadline must be longer than zero.")
        if not isinstance(budget, Budget | None):
            raise UsageError(f"budget takes a Budget, such as Budget(tokens=50_000): {budget!r}.")
        listed = [undo_on] if isinstance(undo_on, str) else undo_on
        if not isinstance(listed, Collection) or any(one not in _UNDOABLE for one in listed):
            raise UsageError(f'undo_on takes "failed", "cancelled" or both, not {undo_on!r}.')
        return cls(rules_of(limits), span, budget, " ".join(sorted(names_of(listed))) or None)

    def columns(self, tx: Tx, run: Row) -> dict[str, Any]:
        """For a run that is being claimed. The deadline of its first claim stays the earliest."""
        deadlines = run.deadline_at, self.deadline and tx.now + self.deadline
        return {
            "deadline_at": min(filter(None, deadlines), default=None),
            "budget": budgets.declare(tx, run, self.budget),
            "undo_on": self.undo_on,
        }


NO_TERMS = Terms()

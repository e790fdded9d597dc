"""`budget=`: what a run and its children may use between them."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from outlive.db import Row, Tx
from outlive.db.records import positive
from outlive.errors import UsageError
from outlive.usage.model import ModelUsage, micros_of
from outlive.usage.tables import budgets, of_model_call, usage


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What one run may use, together with its children, guardrails and nested agents.

    It is checked before each new model call, effect, step and child. A call's cost is known only
    afterwards, so a run can pass its budget by the calls that were under way.

    A run that has used it up is `failed` with the reason `budget`: `run` returns it and raises
    nothing, it is not retried, and it raises no alarm. `resume` or `ledger.runs.retry` continues it
    with the budget that the code then declares. What it has used stays used.
    """

    tokens: int | None = None
    """Input and output tokens together."""
    model_calls: int | None = None
    """Calls to a model. The tools that the last reply calls still run."""
    amount: Decimal | int | float | str | None = None
    """The sum of what you add with `ledger.usage.charge`."""

    def __post_init__(self) -> None:
        if self.tokens is self.model_calls is self.amount is None:
            raise UsageError("A Budget needs tokens=, model_calls= or amount=.")
        for name in ("tokens", "model_calls"):
            if (most := getattr(self, name)) is not None:
                positive(most, f"A Budget's {name}")
        if (micros := _micros(self)) is not None and micros <= 0:
            raise UsageError(f"A Budget's amount must be more than zero, not {self.amount!r}.")


def _micros(budget: Budget) -> int | None:
    return None if budget.amount is None else micros_of(budget.amount, "A Budget's amount")


def declare(tx: Tx, run: Row, budget: Budget | None) -> bytes | None:
    """At each claim, so that a retry has what the code now allows. Returns the run's `budget`."""
    most: dict[str, Any] = {
        "most_tokens": budget and budget.tokens,
        "most_model_calls": budget and budget.model_calls,
        "most_micros": budget and _micros(budget),
    }
    if run.budget == run.key:
        tx.update(budgets, {"run": run.key}, **most)
    elif budget is not None:
        used = tx.find(usage, run=run.key) if run.attempt else []
        tx.insert(
            budgets,
            run=run.key,
            within=run.budget,
            tokens=sum(one.input_tokens + one.output_tokens for one in used),
            model_calls=sum(one.model_calls for one in used),
            micros=sum(one.micros for one in used),
            **most,
        )
    return run.budget if budget is None else run.key  # type: ignore[no-any-return]


def _over(tx: Tx, run: Row, *, lock: bool = False) -> Iterator[Row]:
    key = run.budget
    while key is not None and (row := tx.get(budgets, run=key, lock=lock)) is not None:
        yield row
        key = row.within


def spend(tx: Tx, run: Row, **used: int) -> None:
    for row in _over(tx, run, lock=True):
        tx.change(budgets, row, **{name: getattr(row, name) + n for name, n in used.items()})


def count_model_call(tx: Tx, run: Row, key: bytes, used: ModelUsage) -> None:
    """Once for each key."""
    row = of_model_call(tx, run, key, used)
    if run.budget is None:  # then nothing waits to hear whether it was new
        tx.insert_many(usage, [row], "ignore")
    elif tx.insert(usage, "ignore", **row):
        spend(tx, run, tokens=used.input_tokens + used.output_tokens, model_calls=1)


def used_up(tx: Tx, run: Row, *, model_call: bool) -> str | None:
    """In words, the budget that allows nothing more, or no further `model_call`."""
    for row in _over(tx, run):
        whose = "Its" if row.run == run.key else "Its parent's"
        if row.most_tokens is not None and row.tokens >= row.most_tokens:
            return f"{whose} budget of {row.most_tokens:,} tokens is used up ({row.tokens:,})."
        if row.most_micros is not None and row.micros >= row.most_micros:
            most, used = (Decimal(micros) / 10**6 for micros in (row.most_micros, row.micros))
            return f"{whose} budget of {most} is used up ({used})."
        if model_call and row.model_calls >= (row.most_model_calls or float("inf")):
            return f"{whose} budget of {row.most_model_calls:,} model calls is used up."
    return None

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from outlive import UsageError, current_run
from outlive.adapter import ModelUsage, StepKind, current_attempt


def test_model_calls_and_charges_are_counted_once_across_replays(ledger):
    @ledger.job(retries=2, backoff=0)
    def work():
        used = ModelUsage("small", 100, 20, cached_tokens=60, reasoning_tokens=5)
        current_attempt().step("reply", lambda: "hi", kind=StepKind.MODEL, usage=lambda _: used)
        ledger.usage.charge("sms", "0.07")
        ledger.usage.charge("sms", 0.07)
        if current_run().attempt < 3:
            raise RuntimeError

    work.run_sync(user="ann", run_id="a")
    work.run_sync(user="bob")
    work.run_sync(user="ann", tenant="acme")
    one = ledger.usage.total(run_id="a")
    assert dict(one) == {
        "model_calls": 1,
        "input_tokens": 100,
        "output_tokens": 20,
        "cached_tokens": 60,
        "reasoning_tokens": 5,
        "amount": Decimal("0.14"),
    }
    assert ledger.usage.total(user="ann") == ledger.scoped("acme").usage.total() == one
    first = ledger.usage.list(limit=4)
    history = first + ledger.usage.list(after=first.cursor)
    assert len(history) == 6
    assert sum(entry.amount for entry in history) == ledger.usage.total().amount == Decimal("0.28")
    assert ledger.usage.total(since=datetime.now(UTC) + timedelta(hours=1)).model_calls == 0


def test_outside_a_run_a_charge_is_identified_by_its_key(ledger):
    assert ledger.usage.charge("seat", 9, key="k") == ledger.usage.charge("seat", "9.0", key="k")
    for amount, key in ((10, "k"), (9, None), ("nine", "x"), (1e-7, "x"), (float("nan"), "x")):
        with pytest.raises(UsageError):
            ledger.usage.charge("seat", amount, key=key)
    assert ledger.usage.total().amount == 9


def test_a_key_that_charged_one_user_does_not_pass_for_anothers_charge(sqlite_ledger):
    sqlite_ledger.usage.charge("seat", 9, key="january", user="ann")
    with pytest.raises(UsageError, match="another charge"):
        sqlite_ledger.usage.charge("seat", 9, key="january", user="bob")

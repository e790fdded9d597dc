"""`ledger.testing` and the `outlive_run` fixture."""

import pytest

from outlive import Ledger, NotApproved, OutcomeUnknown, UsageError, current_run

# This file is no database, so any use of the ledger itself would fail.
unreachable = Ledger(__file__)
sent = []


@unreachable.effect(intent="refund:{run.user}:{order}", approval=True)
async def refund(order):
    sent.append(order)
    return f"{order} for {current_run().user}"


def test_each_block_starts_empty_and_the_real_ledger_is_untouched(tmp_path):
    ledger, calls = Ledger(tmp_path / "real.db"), []
    pay = ledger.effect(intent="pay", name="pay")(lambda: calls.append(current_run().data))
    for number in range(2):
        with ledger.testing(user="ann", data=number) as run:
            pay()
            pay()
            assert (len(ledger.effects.list(run_id=run.id)), run.user) == (1, "ann")
    assert (calls, list(tmp_path.iterdir())) == ([0, 1], [])
    with ledger:
        assert ledger.effects.list() == []


def test_a_stand_in_run_never_parks():
    with unreachable.testing(answers=["yes"]) as run:
        with pytest.raises(OutcomeUnknown):
            unreachable.effect(name="lost")(lambda: 1 / 0)()
        run.sleep(3600)
        assert run.ask("sure?") == "yes"
        with pytest.raises(UsageError, match="answers="):
            run.ask("really?")


@pytest.mark.outlive(user="ann")
async def test_the_fixture_redirects_every_ledger_and_approves(outlive_run):
    assert await refund("17") == "17 for ann"


@pytest.mark.outlive(user="ann", approve=False)
async def test_the_fixture_can_reject(outlive_run):
    with pytest.raises(NotApproved):
        await refund("18")
    assert "18" not in sent

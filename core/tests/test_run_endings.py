"""How the ending of a run reaches its caller, when a heartbeat or an effect is still under way."""

import asyncio
import threading

import pytest

from outlive import Ledger, NotApplied, current_effect
from outlive.kernel.execution import Execution


@pytest.fixture
def late_heartbeat(monkeypatch):
    """Holds the run's loop, from before its ending commits until the heartbeat has seen that."""
    noticed, end, on_lost = threading.Event(), Execution._end, Execution._on_lost

    def ending(self, *args):
        self._loop.call_soon_threadsafe(noticed.wait, 60)
        return end(self, *args)

    def losing(self):
        on_lost(self)
        noticed.set()

    monkeypatch.setattr(Execution, "_end", ending)
    monkeypatch.setattr(Execution, "_on_lost", losing)
    yield
    assert noticed.is_set()


async def test_a_late_heartbeat_does_not_hide_the_error_of_a_run(sqlite_url, late_heartbeat):
    with Ledger(sqlite_url, lease=1) as ledger:

        @ledger.job()
        async def job():
            raise RuntimeError("429")

        with pytest.raises(RuntimeError, match="429"):
            await job.run()


async def test_a_run_that_was_lost_returns_only_once_its_effect_has_reported(sqlite_url):
    """A process that exits as soon as `run` returns must not take the evidence with it."""
    entered, interrupted, release = asyncio.Event(), asyncio.Event(), asyncio.Event()
    async with Ledger(sqlite_url, lease=0.4) as ledger:

        @ledger.effect
        async def pay():
            entered.set()
            await release.wait()

        @ledger.job
        async def work():
            try:
                await pay()
            finally:
                interrupted.set()

        caller = asyncio.create_task(work.run(run_id="r"))
        await entered.wait()
        await ledger.runs.cancel.aio("r")
        await interrupted.wait()
        returned, _ = await asyncio.wait([caller], timeout=0.3)
        release.set()
        assert (bool(returned), (await caller).status) == (False, "cancelled")
        assert [effect.state for effect in ledger.effects.list()] == ["completed"]


@pytest.mark.parametrize(("cents", "keys"), [(500, 2), (5000, 1)])
def test_an_effect_found_not_applied_after_its_run_ended_holds_no_intent(ledger, cents, keys):
    sent = []

    @ledger.effect(intent="refund:{order}")
    def refund(order, cents):
        sent.append((cents, current_effect().key))
        if len(sent) == 1:
            raise TimeoutError

    job = ledger.job(lambda cents: refund("17", cents), name="job")
    ledger.runs.cancel(job.run_sync(5000).id)
    ledger.effects.resolve(ledger.effects.list()[0], NotApplied(), by="ann")
    job.run_sync(cents)
    assert ([amount for amount, _ in sent], len({key for _, key in sent})) == ([5000, cents], keys)

"""P8 where the path has left part of its record behind, or an error may be tried again."""

import asyncio

import pytest
from outages import Outage, fail_at_first, twice
from races import race

from outlive import EffectError, Refused, ReplayDiverged, current_run


@pytest.mark.parametrize("in_a_task", [False, True])
async def test_an_approved_call_that_the_path_has_left_is_not_sent_beside_the_other(
    ledger, sent, impatient, in_a_task
):
    @ledger.effect(approval=True)
    async def pay(who):
        sent.append(who)

    @ledger.job
    async def job(_):
        paying = pay("bea" if current_run().attempt in (2, 3) else "ann")
        await (asyncio.create_task(paying) if in_a_task else paying)
        await current_run().ask.aio("Go on?")

    ledger.waits.approve((await job.run(run_id="r")).waits[0], by="eve")
    ledger.waits.approve((await job.resume("r")).waits[0], by="eve")
    ledger.waits.answer((await job.resume("r")).waits[0], "yes", by="eve")
    with pytest.raises(ReplayDiverged):
        await job.resume("r")
    assert sent == ["bea"]


async def test_a_fallback_stays_left_behind_when_the_attempt_ends_before_it_records_more(
    ledger, sent, impatient
):
    @ledger.effect
    async def pay(who):
        if current_run().attempt == 1:
            raise Refused("Not now.")
        sent.append(who)

    async def paying():
        try:
            await pay("ann")
        except EffectError as error:
            await current_run().step.aio("look elsewhere", str)
            raise Outage from error

    async def asking():
        if current_run().attempt > 1:
            await current_run().ask.aio("Go on?")

    @ledger.job
    async def job(_):
        await asyncio.gather(asking(), return_exceptions=True)
        await asyncio.create_task(paying())

    ledger.waits.answer((await twice(job)).waits[0], "yes", by="eve")
    assert (await job.resume("r")).status == "completed"
    assert sent == ["ann"]


@pytest.mark.parametrize("held_by", ["its body", "its fallback"])
async def test_a_race_keeps_its_winner_while_a_siblings_error_is_in_doubt(
    ledger, send, sent, monkeypatch, held_by
):
    monkeypatch.setattr("outlive.kernel.trail.PATIENCE", 0.5)

    @ledger.job
    async def job(_):
        run, failed = current_run(), asyncio.Event()

        async def check():
            if held_by == "its body":
                await run.step.aio("look", str)
            fail_at_first()

        async def checking():
            try:
                await asyncio.sleep(0.1 if run.attempt > 1 else 0)
                await run.step.aio("check", check)
            except Outage:
                if held_by == "its body":
                    raise
                await run.step.aio("look elsewhere", str)
            finally:
                failed.set()

        async def shipping():
            await (failed.wait() if run.attempt == 1 else asyncio.sleep(0))
            await send(await race(0.1 if run.attempt > 1 else 0))

        async def both():
            for end in await asyncio.gather(checking(), shipping(), return_exceptions=True):
                if end is not None:
                    raise end
            fail_at_first()

        await asyncio.create_task(run.step.aio("both", both))

    assert (await twice(job)).status == "completed"
    assert sent == ["road"]


async def test_a_doubt_that_comes_after_a_send_has_stepped_aside_is_judged_too(
    ledger, send, sent, impatient
):
    @ledger.job
    async def job(_):
        run, failed = current_run(), asyncio.Event()
        assert run.attempt < 5, "It is handed back for ever."

        async def checking():
            try:
                await asyncio.sleep(0.3 if run.attempt > 1 else 0)
                await run.step.aio("check", fail_at_first)
            finally:
                failed.set()

        async def shipping():
            await (failed.wait() if run.attempt == 1 else asyncio.sleep(0))
            await send("road" if run.attempt == 1 else "air")

        ends = await asyncio.gather(checking(), shipping(), return_exceptions=run.attempt == 1)
        raise ends[0]

    with pytest.raises(ReplayDiverged):
        await twice(job)
    assert sent == ["road"]


async def test_a_race_has_its_winner_again_after_an_earlier_error_was_tried_again(
    ledger, send, sent
):
    @ledger.job
    async def job(_):
        run = current_run()
        (outage,) = await asyncio.gather(
            run.step.aio("check", fail_at_first), return_exceptions=True
        )
        if outage:
            await asyncio.create_task(run.step.aio("quote", str, "road"))
            raise outage
        await send(await race(0.1 if run.attempt == 3 else 0))
        await run.ask.aio("Go on?")

    ledger.waits.answer((await twice(job)).waits[0], "yes", by="ann")
    assert (await job.resume("r")).status == "completed"
    assert sent == ["road"]
    assert [step.name for step in ledger.runs.steps("r")].count("quote") == 2


async def test_a_timeout_does_not_take_away_a_result_that_the_path_comes_back_to(ledger):
    @ledger.job
    async def job(_):
        run = current_run()
        (outage,) = await asyncio.gather(
            run.step.aio("check", fail_at_first), return_exceptions=True
        )

        async def quote():
            async with asyncio.timeout(None if outage else 0):
                return await run.step.aio("quote", lambda: run.attempt)

        quoted = await asyncio.create_task(quote())
        if outage:
            raise outage
        return quoted

    assert (await twice(job)).output == 1

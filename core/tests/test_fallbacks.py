"""A failed run tries a refused effect again, unless it went on to another in its place."""

import asyncio

import pytest

from outlive import Applied, EffectFailed, Ledger, OutcomeUnknown, Refused, current_run


async def directly(effect):
    return await effect()


async def in_a_task(effect):
    return await asyncio.create_task(effect())


async def in_a_step(effect):
    return await current_run().step.aio(effect.__name__, effect)


class Shop:
    """The card is declined once, and so would be charged by a second try."""

    def __init__(self, ledger, transfer_raises=None):
        self.sent = []

        @ledger.effect(intent="card")
        async def card():
            self.sent.append("card")
            if self.sent.count("card") == 1:
                raise Refused("declined")

        @ledger.effect(intent="transfer")
        async def transfer():
            self.sent.append("transfer")
            if transfer_raises is not None:
                raise transfer_raises

        self.card, self.transfer = card, transfer

    def paying(self, first=directly, second=directly):
        async def pay():
            try:
                await first(self.card)
            except EffectFailed:
                await second(self.transfer)
            if current_run().data.get("fails_in", 1) == current_run().attempt:
                raise ConnectionError

        return pay


def job_of(ledger, pay, where, **settings):
    async def work():
        await where(pay)

    return ledger.job(work, **settings)


# A task stands for a tool or a graph node: what happens in it is not matched by position.
@pytest.mark.parametrize("where", [directly, in_a_task])
@pytest.mark.parametrize("how", [directly, in_a_task, in_a_step])
async def test_a_refusal_stands_once_its_fallback_is_done(sqlite_url, where, how):
    with Ledger(sqlite_url) as ledger:
        shop = Shop(ledger)
        job = job_of(ledger, shop.paying(how, how), where, retries=1, backoff=0)
        assert (await job.run()).status == "completed"
    assert shop.sent == ["card", "transfer"]


@pytest.mark.parametrize("where", [directly, in_a_task])
async def test_a_refusal_stands_while_its_fallback_is_unknown(ledger, where):
    shop = Shop(ledger, TimeoutError())
    job = job_of(ledger, shop.paying(), where, on_unknown="report")
    with pytest.raises(OutcomeUnknown):
        await job.run(run_id="r")
    [unknown] = await ledger.effects.list.aio(state="unknown")
    await ledger.effects.resolve.aio(unknown, Applied(None), by="ann")
    assert (await job.resume("r")).status == "completed"
    assert shop.sent == ["card", "transfer"]


@pytest.mark.parametrize("where", [directly, in_a_task])
async def test_a_refusal_stands_once_its_fallback_is_found_applied(ledger, where):
    shop = Shop(ledger, TimeoutError())
    job = job_of(ledger, shop.paying(), where, retries=1, backoff=0)
    assert (await job.run(run_id="r", data={"fails_in": 2})).status == "waiting"
    [unknown] = await ledger.effects.list.aio(state="unknown")
    await ledger.effects.resolve.aio(unknown, Applied(None), by="ann")
    run = await job.resume("r")
    assert (run.status, run.attempt, shop.sent) == ("completed", 3, ["card", "transfer"])


@pytest.mark.parametrize("where", [directly, in_a_task])
async def test_a_refusal_is_tried_again_if_its_fallback_was_refused_too(ledger, where):
    shop = Shop(ledger, Refused("closed"))
    job = job_of(ledger, shop.paying(), where, retries=1, backoff=0)
    assert (await job.run()).status == "completed"
    assert shop.sent == ["card", "transfer", "card"]


async def test_a_refusal_is_tried_again_if_another_effect_only_ran_beside_it(ledger):
    shop, declined = Shop(ledger), asyncio.Event()

    @ledger.effect(intent="mail")
    async def mail():
        await declined.wait()

    async def card():
        try:
            await shop.card()
        finally:
            declined.set()

    @ledger.job(retries=1, backoff=0)
    async def work():
        await asyncio.gather(card(), mail())

    assert (await work.run()).status == "completed"
    assert shop.sent == ["card", "card"]


def looking_first(ledger, shop, *, falls_back):
    """A job whose step fails once, in a task. The card needs what that step reads."""

    def look():
        if current_run().attempt == 1:
            raise LookupError

    async def pay():
        try:
            await current_run().step.aio("look", look)
        except LookupError:
            if not falls_back:
                raise
            await shop.transfer()
        else:
            await shop.card()
        if current_run().attempt == 1:
            raise ConnectionError

    return job_of(ledger, pay, in_a_task, retries=2, backoff=0)


async def test_a_steps_error_stands_once_its_fallback_is_done(ledger):
    shop = Shop(ledger)
    assert (await looking_first(ledger, shop, falls_back=True).run()).status == "completed"
    assert shop.sent == ["transfer"]


async def test_a_step_without_a_fallback_is_tried_again(ledger):
    shop = Shop(ledger)
    assert (await looking_first(ledger, shop, falls_back=False).run()).status == "completed"
    assert shop.sent == ["card", "card"]

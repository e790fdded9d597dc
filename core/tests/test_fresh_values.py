"""Ids and times that are made anew on each replay, in an effect's arguments and in questions."""

import asyncio
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from outlive import NotApplied, OutcomeUnknown, ReplayDiverged, WaitKind, current_run
from outlive.adapter import DeferredWaits, current_attempt, values


class Line(BaseModel):
    made: datetime = Field(default_factory=datetime.now)


class Payment(BaseModel):
    who: str
    reference: str = Field(default_factory=lambda: uuid4().hex)
    lines: list[Line] = Field(default_factory=lambda: [Line()])
    tags: list[str] = Field(default_factory=list)


@dataclass
class Transfer:
    who: str
    reference: UUID = field(default_factory=uuid4)
    made: float = field(default_factory=time.time)


def paying(ledger, make, sent, **options):
    @ledger.effect(**options)
    def pay(payment):
        sent.append(payment)

    @ledger.job
    def job():
        pay(make())
        current_run().ask("Go on?")

    return job


@pytest.mark.parametrize("kind", [Payment, Transfer])
@pytest.mark.parametrize("approval", [True, False])
@pytest.mark.parametrize(
    "intent", [None, "pay:{payment.who}", "pay:{payment}", "pay:{payment.reference}"]
)
def test_a_fresh_default_is_asked_about_once_and_sent_as_shown(
    sqlite_ledger, kind, intent, approval
):
    ledger, sent = sqlite_ledger, []
    job = paying(ledger, lambda: kind(who="ann"), sent, intent=intent, approval=approval)
    run = job.run_sync(run_id="r")
    if approval:
        (wait,) = run.waits
        assert job.resume_sync("r").waits == (wait,)
        ledger.waits.approve(wait.id, by="bob")
        run = job.resume_sync("r")
        assert sent == [wait.args["payment"]]
    ledger.waits.answer(run.waits[0].id, "yes", by="bob")
    assert (job.resume_sync("r").status, len(sent)) == ("completed", 1)


def tagged(tag):
    payment = Payment(who="ann")
    payment.tags.append(tag)
    return payment


@pytest.mark.parametrize(
    "payments",
    [
        [Payment(who="ann"), Payment(who="eve")],
        [Payment(who="ann", reference=uuid4().hex) for _ in range(2)],
        [Payment(who="ann", reference=uuid4().hex), Payment(who="ann")],
        [Transfer("ann", made=1.0), Transfer("ann", made=2.0)],
        [tagged("gift"), tagged("loan")],
    ],
)
def test_an_argument_that_the_caller_changed_is_a_new_question(sqlite_ledger, payments):
    sent = []
    job = paying(sqlite_ledger, iter(payments).__next__, sent, intent="pay", approval=True)
    sqlite_ledger.waits.approve(job.run_sync(run_id="r").waits[0].id, by="bob")
    (wait,) = job.resume_sync("r").waits
    assert (wait.args, sent) == ({"payment": payments[1]}, [])


def test_an_edit_keeps_the_defaults_that_were_shown(ledger):
    sent = []
    job = paying(ledger, lambda: Payment(who="ann"), sent, approval=True)
    (wait,) = job.run_sync(run_id="r").waits
    ledger.waits.approve(wait.id, by="bob", args={"payment": {"who": "eve"}})
    ledger.waits.answer(job.resume_sync("r").waits[0].id, "yes", by="bob")
    assert job.resume_sync("r").status == "completed"
    assert values.plain(sent) == [values.plain(wait.args["payment"]) | {"who": "eve"}]


def test_a_resend_has_the_defaults_of_the_first_attempt(sqlite_ledger):
    sent = []

    @sqlite_ledger.effect(intent="pay")
    def pay(payment):
        sent.append(payment)
        if len(sent) == 1:
            raise TimeoutError

    with pytest.raises(OutcomeUnknown) as unknown:
        pay(Payment(who="ann"))
    sqlite_ledger.effects.resolve(unknown.value.effect, NotApplied(), by="bob")
    pay(Payment(who="ann"))
    assert sent[0] == sent[1]


@pytest.mark.parametrize("recorded", [1, 2])
async def test_calls_that_differ_in_a_given_id_are_not_sent_twice_in_another_order(
    sqlite_ledger, recorded
):
    transfers, sent = [Transfer("ann", made=0.0), Transfer("ann", made=0.0)], []

    @sqlite_ledger.effect
    async def pay(transfer):
        sent.append(transfer)
        return transfer

    @sqlite_ledger.job
    async def job():
        order = transfers[:recorded] if current_run().attempt == 1 else transfers[::-1]
        paid = await asyncio.gather(*map(pay, order))
        await current_run().ask.aio("Go on?")
        return paid

    sqlite_ledger.waits.answer((await job.run(run_id="r")).waits[0].id, "yes", by="bob")
    if recorded == 2:
        assert (await job.resume("r")).output == transfers[::-1]
    else:
        with pytest.raises(ReplayDiverged):
            await job.resume("r")
    assert sent == transfers[:recorded]


@pytest.mark.parametrize(
    "payload",
    [
        lambda: {"id": uuid4(), "at": datetime.now(UTC), "amount": 5},
        lambda: f"Request req_{uuid4().hex[:12]} of {datetime.now()}: go on?",
        lambda: [time.time(), time.time_ns(), f"at {time.time()}", datetime.now().isoformat()],
        lambda: Payment(who="ann"),
    ],
)
def test_a_question_with_a_fresh_id_or_the_present_time_is_answerable(ledger, payload):
    job = ledger.job(lambda: [current_run().ask(payload()) for _ in range(2)], name="job")
    run = job.run_sync(run_id="r")
    assert job.resume_sync("r").waits == run.waits
    for answer in ("yes", "no"):
        ledger.waits.answer(run.waits[0].id, answer, by="bob")
        run = job.resume_sync("r")
    assert run.output == ["yes", "no"]


IN_INPUT, IN_STEP = str(uuid4()), uuid4().hex


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (5, 6),
        ("Pay ann?", "Pay eve?"),
        ("Account 12345678901234", "Account 12345678901235"),
        (datetime.now(UTC) + timedelta(days=1), datetime.now(UTC) + timedelta(days=2)),
        (f"Order {IN_INPUT}", f"Order {uuid4()}"),
        (uuid4().hex, IN_STEP),
    ],
    ids=["amount", "name", "number", "booking", "id of the input", "id of a step"],
)
def test_any_other_difference_is_a_new_question(sqlite_ledger, first, second):
    shown = iter([first, second])

    @sqlite_ledger.job
    def job(_):
        current_run().step("look up", lambda: IN_STEP)
        return current_run().ask({"id": uuid4(), "what": next(shown)})

    sqlite_ledger.waits.answer(job.run_sync(IN_INPUT, run_id="r").waits[0].id, "yes", by="bob")
    assert [wait.payload["what"] for wait in job.resume_sync("r").waits] == [second]


@pytest.mark.parametrize(
    ("first", "answer"), [(uuid4(), "yes"), (IN_INPUT, None)], ids=["new", "input"]
)
async def test_a_frameworks_own_pause_goes_by_the_same_rule(ledger, first, answer):
    ids = iter([first, uuid4()])

    @ledger.job
    async def job(_):
        waits = DeferredWaits(attempt := current_attempt())
        await waits.load()
        wait = waits.ask("here", WaitKind.QUESTION, payload=[next(ids), time.time()])
        return wait.answer if wait else attempt.park(await waits.open())

    ledger.waits.answer((await job.run(IN_INPUT, run_id="r")).waits[0].id, "yes", by="bob")
    run = await job.resume("r")
    assert (run.output, len(run.waits)) == (answer, 0 if answer else 1)

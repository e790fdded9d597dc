"""Approvals, questions, events and timers."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from outlive import (
    Durable,
    NoAnswer,
    NotApproved,
    NotFound,
    ThreadWaiting,
    UsageError,
    WaitClosed,
    WaitFor,
    WaitKind,
    current_run,
)


class Desk:
    """A job whose refund needs an approval."""

    def __init__(self, ledger, **settings):
        self.sent, self.amount, self.after = [], Decimal("5.50"), lambda: None

        @ledger.effect(intent="refund:{order}", approval=True)
        def refund(order: str, amount: Decimal):
            self.sent.append((order, amount))
            return "refunded"

        def work(order):
            try:
                return refund(order, self.amount)
            except NotApproved as error:
                return str(error)
            finally:
                self.after()

        self.job = ledger.job(work, **settings)

    def ask(self, run_id="r", order="17"):
        run = self.job.run_sync(order, run_id=run_id, thread="t")
        assert (run.status, run.reason) == ("waiting", "approval")
        (wait,) = run.waits
        return wait


def test_an_approval_shows_the_call_and_is_answered_once(ledger):
    desk = Desk(ledger)
    wait = desk.ask()
    assert (wait.tool, wait.args, wait.run_id) == ("refund", {"order": "17", "amount": 5.5}, "r")
    assert wait.deadline - wait.created_at == timedelta(hours=48)
    assert ledger.waits.list(status="open") == [wait]
    assert (desk.job.resume_sync("r").status, desk.sent) == ("waiting", [])

    approved = ledger.waits.approve(wait.id, by="ann")
    assert ledger.waits.approve(wait.id, by="bob") == approved
    assert (approved.answered_by, ledger.runs.get("r").status) == ("ann", "queued")
    with pytest.raises(WaitClosed, match="approved by ann"):
        ledger.waits.reject(wait.id, by="bob")
    with pytest.raises(WaitClosed):
        ledger.waits.approve(wait.id, by="bob", args={"amount": 1})
    assert (desk.job.resume_sync("r").output, desk.sent) == ("refunded", [("17", Decimal("5.50"))])


def test_an_edit_is_what_is_sent_and_survives_a_replay(ledger):
    desk = Desk(ledger)
    wait = desk.ask()
    for bad in ({"amout": 1}, {"amount": "all"}):
        with pytest.raises(UsageError):
            ledger.waits.approve(wait.id, by="ann", args=bad)
    ledger.waits.approve(wait.id, by="ann", args={"order": "18", "amount": 2})
    desk.after = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        desk.job.resume_sync("r")
    desk.after = lambda: None
    assert desk.job.resume_sync("r").output == "refunded"
    assert (desk.sent, type(desk.sent[0][1]), len(ledger.waits.list())) == ([("18", 2)], Decimal, 1)


def test_an_approval_does_not_cover_a_replay_with_other_arguments(ledger):
    desk = Desk(ledger)
    ledger.waits.approve(desk.ask(), by="ann")
    desk.amount = Decimal(900)
    run = desk.job.resume_sync("r")
    assert (run.status, run.waits[0].args["amount"], desk.sent) == ("waiting", 900, [])


def test_an_effect_that_is_done_asks_nobody_again(ledger):
    desk = Desk(ledger)
    ledger.waits.approve(desk.ask(), by="ann")
    desk.job.resume_sync("r")
    assert (desk.job.run_sync("17").output, len(desk.sent)) == ("refunded", 1)


def test_a_rejection_is_told_with_its_reason(ledger):
    desk = Desk(ledger)
    ledger.waits.reject(desk.ask(), by="ann", reason="Too late.")
    assert ("Too late." in desk.job.resume_sync("r").output, desk.sent) == (True, [])


def test_after_its_deadline_an_approval_counts_as_rejected(ledger, age):
    desk = Desk(ledger)
    wait = desk.ask()
    age(48 * 3600 + 1)
    assert (ledger.waits.list(status="open"), len(ledger.waits.list(status="expired"))) == ([], 1)
    with pytest.raises(WaitClosed, match="expired"):
        ledger.waits.approve(wait.id, by="ann")
    assert ("deadline" in desk.job.resume_sync("r").output, desk.sent) == (True, [])


def test_an_approval_belongs_to_its_tenant_and_takes_no_other_kind_of_answer(ledger):
    wait = Desk(ledger).ask()
    with pytest.raises(NotFound):
        ledger.scoped("acme").waits.approve(wait.id, by="eve")
    with pytest.raises(UsageError, match="approve or reject"):
        ledger.waits.answer(wait.id, "yes", by="ann")


def test_an_approval_outside_a_run_is_an_error(sqlite_ledger):
    with pytest.raises(UsageError, match="approval"):
        sqlite_ledger.effect(intent="pay", name="pay", approval=True)(lambda: 1 / 0)()


def test_a_waiting_thread_refuses_a_new_message_by_default(ledger):
    desk = Desk(ledger)
    wait = desk.ask()
    with pytest.raises(ThreadWaiting) as raised:
        desk.job.run_sync("18", thread="t")
    assert (raised.value.waits, len(ledger.runs.list())) == ((wait,), 1)
    assert desk.job.enqueue_sync("18", thread="t").status == "queued"


def test_a_queued_message_follows_the_waiting_run(ledger):
    desk = Desk(ledger, on_waiting="queue")
    wait = desk.ask()
    assert desk.job.run_sync("17", thread="t", run_id="next").status == "queued"
    ledger.waits.approve(wait, by="ann")
    assert desk.job.resume_sync("next").output == "refunded"
    assert (ledger.runs.get("r").status, len(desk.sent)) == ("completed", 1)


def test_a_superseded_runs_approval_can_no_longer_be_given(ledger):
    desk = Desk(ledger, on_waiting="supersede")
    wait = desk.ask()
    desk.ask("next", order="18")
    with pytest.raises(WaitClosed, match="withdrawn"):
        ledger.waits.approve(wait, by="ann")
    assert ledger.runs.get("r").reason == "superseded"


def test_an_answer_that_comes_while_the_run_is_parking_is_not_lost(ledger):
    desk = Desk(ledger)
    desk.after = lambda: [ledger.waits.approve(w, by="ann") for w in ledger.waits.list()]
    assert desk.job.run_sync("17").output == "refunded"


def test_each_question_gets_its_own_answer(ledger):
    job = ledger.job(lambda: [current_run().ask("name?") for _ in range(2)], name="form")
    run = job.run_sync(run_id="r")
    for answer in ("Ann", "Bob"):
        assert (run.reason, run.waits[0].payload) == ("question", "name?")
        ledger.waits.answer(run.waits[0].id, answer, by="ann")
        run = job.resume_sync("r")
    assert run.output == ["Ann", "Bob"]


def test_a_run_consumes_each_signal_sent_since_it_was_created_once(ledger):
    job = ledger.job(lambda: [current_run().wait_for("tick") for _ in range(2)], name="count")
    ledger.signal("tick", "before")
    job.enqueue_sync(run_id="r")
    ledger.signal("tick", "first")
    ledger.scoped("acme").signal("tick", "another tenant's")
    assert job.resume_sync("r").reason == "event"
    ledger.signal("tick", "second")
    assert ledger.runs.get("r").status == "queued"
    assert job.resume_sync("r").output == ["first", "second"]


def test_a_wait_for_an_event_can_time_out(ledger, age):
    job = ledger.job(lambda: current_run().wait_for("never", timeout=60), name="wait")
    job.run_sync(run_id="r")
    age(61)
    with pytest.raises(NoAnswer):
        job.resume_sync("r")


@pytest.mark.parametrize("until", [lambda: 3600, lambda: datetime.now(UTC) + timedelta(hours=1)])
def test_a_sleeping_run_goes_on_at_its_time_and_not_before(ledger, age, until):
    job = ledger.job(lambda: current_run().sleep(until()), name="nap")
    assert job.run_sync(run_id="r").reason == "timer"
    age(3000)
    assert job.resume_sync("r").attempt == 1
    age(601)
    assert job.resume_sync("r").status == "completed"


@pytest.mark.parametrize("ending", ["signal", "cancel"])
def test_an_effect_that_needs_an_event_is_not_tried_until_it_comes(ledger, ending):
    tries = []

    @ledger.effect
    def deploy():
        tries.append(1)
        if len(tries) == 1:
            raise WaitFor("model-activated")

    job = ledger.job(lambda: deploy(), name="job")
    assert job.run_sync(run_id="r").reason == job.resume_sync("r").reason == "event"
    ledger.signal("model-activated") if ending == "signal" else ledger.runs.cancel("r")
    job.resume_sync("r")
    expected = (2, "completed") if ending == "signal" else (1, "failed")
    assert (len(tries), ledger.effects.list()[0].state) == expected


@pytest.mark.parametrize("form", [None, {"days": 0}])
def test_only_a_payload_like_the_one_shown_counts_as_an_approval(ledger, form):
    class Confirming(Durable):
        framework = "test"

        async def _execute(self, attempt, options):
            attempt.park([await attempt.ask.aio("k", WaitKind.APPROVAL, payload={"payload": form})])

    (wait,) = Confirming(ledger, "leave").run_sync().waits
    for answer in ["no", False, None, *([] if form else [{"days": 3}])]:
        with pytest.raises(UsageError, match="approve or reject"):
            ledger.waits.answer(wait, answer, by="ann")
    if form:
        assert ledger.waits.answer(wait, {"days": 3}, by="ann").answer == {"days": 3}

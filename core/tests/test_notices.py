import asyncio
import contextlib
from datetime import timedelta

import pytest
from working import work_off_sync

from outlive import Ledger, NotFound, OutcomeUnknown, UsageError, current_run
from outlive.base import flow
from outlive.db.tx import Tx
from outlive.runs import turns

KINDS = "wait.opened", "wait.closed", "effect.unknown", "run.ended"


@pytest.fixture
def heard(ledger):
    heard = []
    ledger.on(*KINDS, name="listener")(heard.append)
    return heard


@pytest.fixture
def asking(ledger):
    return ledger.job(lambda: current_run().ask("Go on?", timeout=3600), name="asking")


def told(heard):
    return [(notice.kind, notice.status) for notice in heard]


def test_an_approver_is_told_once_of_what_waits(ledger, sent):
    refund = ledger.effect(name="refund", approval=True)(lambda cents: None)
    job = ledger.job(lambda: refund(500), name="job")

    @ledger.on("wait.opened")
    def tell_approver(notice):
        sent.append((notice.tenant, notice.run.user, notice.wait.tool, notice.wait.args))
        ledger.waits.approve(notice.wait, by="bob")

    job.run_sync(run_id="r", tenant="acme", user="ann")
    work_off_sync(ledger, job, concurrency=1)
    assert sent == [("acme", "ann", "refund", {"cents": 500})]
    assert ledger.scoped("acme").runs.get("r").status == "completed"


@pytest.mark.parametrize("ending", ["answered", "rejected", "expired", "withdrawn"])
def test_a_process_without_the_handler_makes_its_notices_too(
    ledger, url, heard, asking, age, ending
):
    (wait,) = asking.run_sync(run_id="r").waits
    with Ledger(url) as operator:
        {
            "answered": lambda: operator.waits.answer(wait, "yes", by="ann"),
            "rejected": lambda: operator.waits.reject(wait, by="ann"),
            "expired": lambda: age(3600),
            "withdrawn": lambda: operator.runs.cancel("r"),
        }[ending]()
    work_off_sync(ledger, asking, concurrency=1)
    end = {"answered": "completed", "withdrawn": "cancelled"}.get(ending, "failed")
    assert sorted(told(heard)) == [
        ("run.ended", end),
        ("wait.closed", ending),
        ("wait.opened", "open"),
    ]
    assert {notice.run_id for notice in heard} == {"r"}


def test_an_event_is_told_of_and_a_timer_is_not(ledger, heard):
    job = ledger.job(lambda: (current_run().sleep(0), current_run().wait_for("go")), name="job")
    job.run_sync()
    ledger.signal("go")
    work_off_sync(ledger, concurrency=1)
    assert [(n.kind, n.wait.event) for n in heard] == [("wait.opened", "go"), ("wait.closed", "go")]


def test_an_unknown_effect_is_told_of_once_also_outside_a_run(ledger, heard):
    @ledger.effect(intent="pay", idempotent_for=60, backoff=0)
    def pay():
        raise TimeoutError

    with pytest.raises(OutcomeUnknown):
        pay()
    work_off_sync(ledger, concurrency=1)
    (notice,) = heard
    assert (notice.kind, notice.effect.name, notice.run) == ("effect.unknown", "pay", None)


def test_a_change_that_is_rolled_back_is_told_to_nobody(ledger, heard, asking):
    asking.run_sync(run_id="r")
    work_off_sync(ledger, concurrency=1)

    def cancel_and_fail(tx):
        turns.cancel(tx, tx.get(turns.runs, id="r"))
        raise KeyError

    with pytest.raises(KeyError):
        flow.run(ledger._store.write(cancel_and_fail))
    work_off_sync(ledger, concurrency=1)
    assert told(heard) == [("wait.opened", "open")]


def test_a_handler_that_fails_is_retried_with_its_record(ledger, send, sent):
    @ledger.on("run.ended", backoff=0)
    async def report(notice):
        await send(notice.id)
        if current_run().attempt < 3:
            raise ConnectionError

    ledger.job(lambda: None, name="job").run_sync()
    work_off_sync(ledger, concurrency=1)
    (run,) = ledger.runs.list(agent="report")
    assert (run.status, run.attempt, sent) == ("completed", 3, [run.id])


def test_handlers_are_not_told_of_what_they_cause_themselves(ledger, heard):
    follow_up = ledger.job(lambda: None, name="follow up")

    @ledger.on("run.ended")
    def chain(notice):
        follow_up.run_sync()
        follow_up.enqueue_sync()

    ledger.job(lambda: None, name="job").run_sync()
    work_off_sync(ledger, follow_up, concurrency=1)
    assert sorted(notice.run.agent for notice in heard) == ["follow up", "follow up", "job"]


def test_a_scoped_handler_is_told_of_its_tenant_alone(ledger, sent):
    ledger.scoped("acme").on("run.ended", name="own")(lambda notice: sent.append(notice.tenant))
    for tenant in ("acme", "other"):
        ledger.job(lambda: None, name="job").run_sync(tenant=tenant)
    work_off_sync(ledger, concurrency=1)
    assert (sent, len(ledger.scoped("other").runs.list())) == (["acme"], 1)
    assert ledger.scoped("other").handlers.list() == []


def test_a_removed_handler_gets_no_more_and_then_notices_cost_no_statement(
    ledger, url, asking, monkeypatch
):
    def statements():
        made, bound = [], Tx._bound
        with monkeypatch.context() as patch:
            patch.setattr(Tx, "_bound", lambda *args: made.append(1) or bound(*args))
            ledger.runs.cancel(asking.run_sync().id)
        return len(made)

    statements()
    before = statements()
    with Ledger(url) as earlier:
        earlier.on("run.ended", name="gone")(print)
        assert [handler.name for handler in earlier.handlers.list()] == ["gone"]
    assert statements() > before
    assert [ledger.handlers.remove("gone") for _ in range(2)] == [True, False]
    assert (statements(), len(ledger.runs.list(agent="gone"))) == (before, 1)


def test_erasing_a_user_removes_the_notices_about_them(ledger, heard, asking):
    asking.run_sync(user="ann")
    ledger.erase(user="ann")
    work_off_sync(ledger, concurrency=1)
    assert (heard, ledger.runs.list()) == ([], [])


def test_one_function_can_handle_several_kinds_but_two_cannot_share_a_name():
    ledger = Ledger(":memory:")

    @ledger.on("wait.opened")
    @ledger.on("wait.closed")
    def tell(notice): ...

    assert ledger.handlers.list()[0].kinds == ("wait.closed", "wait.opened")
    with pytest.raises(UsageError, match="Two handlers"):
        ledger.on("run.ended", name="tell")(print)


@pytest.mark.parametrize(
    "declare",
    [
        lambda ledger: ledger.on("wait.open"),
        lambda ledger: ledger.on(),
        lambda ledger: ledger.on(print),
        lambda ledger: ledger.on("run.ended")(lambda notice: None),
        lambda ledger: ledger.on("run.ended", name="h")(lambda: None),
        lambda ledger: ledger.on("run.ended", retries=-1)(print),
        lambda ledger: ledger.effect(approval=lambda amont: True, name="e")(lambda amount: None),
        lambda ledger: ledger.effect(approval=asyncio.sleep),
        lambda ledger: ledger.effect(approval="yes"),
    ],
)
def test_a_bad_handler_or_approval_fails_at_its_declaration(declare):
    with pytest.raises(UsageError):
        declare(Ledger(":memory:"))


@pytest.mark.parametrize(
    "rule",
    [
        lambda cents: cents > 100,
        lambda call: call.args["cents"] > 100,
        lambda run, **args: run.user == "ann" and args["cents"] > 100 and timedelta(hours=1),
    ],
)
def test_a_function_picks_the_calls_that_need_an_approval(ledger, sent, rule):
    refund = ledger.effect(name="refund", approval=rule)(lambda order, cents: sent.append(cents))
    job = ledger.job(lambda: [refund("a", 100), refund("b", 101)], name="job")
    (wait,) = job.run_sync(run_id="r", user="ann").waits
    assert (wait.args["cents"], sent) == (101, [100])
    ledger.waits.approve(wait, by="bob", args={"cents": 50})
    assert (job.resume_sync("r").status, sent) == ("completed", [100, 50])


def test_a_call_that_was_shown_stays_subject_to_its_answer_when_the_rule_changes(ledger, sent):
    refund = ledger.effect(name="refund", approval=lambda: current_run().attempt == 1)(sent.append)
    job = ledger.job(lambda: refund(500), name="job")
    ledger.waits.reject(job.run_sync(run_id="r").waits[0], by="bob")
    with contextlib.suppress(Exception):
        job.resume_sync("r")
    assert ("rejected" in ledger.runs.get("r").error, sent) == (True, [])


@pytest.mark.parametrize("rule", [lambda: None, lambda: 1 / 0, lambda: timedelta(0)])
def test_a_rule_without_an_answer_sends_nothing(sqlite_ledger, sent, rule):
    refund = sqlite_ledger.effect(intent="refund", name="refund", approval=rule)(sent.append)
    with pytest.raises((UsageError, ZeroDivisionError)):
        refund(500)
    assert (sent, sqlite_ledger.effects.list()) == ([], [])


def test_waits_are_listed_and_answered_across_tenants_but_not_from_within_one(ledger, asking):
    for tenant in "ab":
        asking.run_sync(tenant=tenant)
    first = ledger.waits.list(all_tenants=True, status="open", limit=1)
    (second,) = ledger.waits.list(all_tenants=True, status="open", after=first.cursor)
    assert (first[0].tenant, second.tenant, ledger.waits.list()) == ("a", "b", [])
    with pytest.raises(UsageError, match="only tenant 'a'"):
        ledger.scoped("a").waits.list(all_tenants=True)
    with pytest.raises(NotFound):
        ledger.scoped("a").waits.answer(second, "yes", by="ann")
    assert ledger.waits.answer(second, "yes", by="ann").status == "answered"


def test_a_handlers_retry_sees_the_notice_that_it_saw(ledger):
    sent, down = [], [True]
    mail = ledger.effect(name="mail")(lambda text: sent.append(text))
    job = ledger.job(lambda: current_run().ask("ok?"), name="j")

    @ledger.on("wait.opened", backoff=0.01)
    def tell(notice):
        mail(f"Run {notice.run_id} is {notice.run.status}")
        if down:
            down.clear()
            ledger.runs.cancel(notice.run_id)  # anyone may, meanwhile
            raise ConnectionError
        mail("audit")

    job.run_sync(run_id="a")
    work_off_sync(ledger, concurrency=1)
    [run] = ledger.runs.list(agent="tell")
    assert (run.status, run.reason, len(sent)) == ("completed", None, 2), sent


def test_a_handler_and_a_job_cannot_share_a_name():
    ledger = Ledger(":memory:")
    ledger.on("run.ended", name="notify")(print)
    with pytest.raises(UsageError, match="A handler counts"):
        ledger.worker(ledger.job(print, name="notify"))

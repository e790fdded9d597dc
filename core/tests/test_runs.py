"""Runs, through plain jobs: identity, replay, threads, ownership and effects inside them."""

import asyncio
import threading

import pytest
from sqlalchemy import text

from outlive import (
    Applied,
    EffectFailed,
    LeaseLost,
    Ledger,
    NotApplied,
    NotFound,
    NotRetryable,
    OutcomeUnknown,
    Refused,
    ReplayDiverged,
    RunConflict,
    RunNotCompleted,
    RunTimeout,
    ThreadOwnedByAnother,
    TryAgain,
    UnstorableValue,
    UsageError,
    VersionMismatch,
    current_effect,
    current_run,
)
from outlive.adapter import ToolPolicies, guard
from outlive.base import flow
from outlive.db import leases
from outlive.runs.tables import runs


class Gate:
    """Holds whoever passes until it is opened."""

    def __init__(self):
        self.reached, self.open = asyncio.Event(), asyncio.Event()

    async def __call__(self):
        self.reached.set()
        await self.open.wait()


def fail_once(error=None):
    pending = [error or RuntimeError("429")]

    def maybe_fail():
        if pending:
            raise pending.pop()

    return maybe_fail


async def test_a_run_id_sent_again_returns_the_outcome_without_running(ledger):
    seen = []

    @ledger.job(options=lambda run: {"locale": run.data["locale"]})
    def greet(name, *, locale):
        seen.append((current_run().id, current_run().thread, current_run().user, locale))
        return f"hallo {name}"

    to = {"thread": "t", "user": "ann", "run_id": "m1", "data": {"locale": "de"}}
    first, second = await greet.run("Ann", **to), await greet.run("Ann", **to)
    assert first == second == await ledger.runs.get.aio("m1")
    assert (first.raise_for_status().text, seen) == ("hallo Ann", [("m1", "t", "ann", "de")])


@pytest.mark.parametrize("other", [{"input": "b"}, {"thread": "u"}, {"user": "bob"}])
def test_a_run_id_with_another_request_is_an_error_that_carries_the_run(ledger, other):
    echo = ledger.job(lambda input: input, name="echo")
    request = {"input": "a", "thread": "t", "user": "ann", "run_id": "m1"}
    echo.run_sync(**request)
    with pytest.raises(RunConflict) as raised:
        echo.run_sync(**request | other)
    assert raised.value.run.output == "a"


def test_a_thread_belongs_to_its_first_user(ledger):
    echo = ledger.job(lambda input: input, name="echo")
    echo.run_sync("a", thread="t", user="ann")
    with pytest.raises(ThreadOwnedByAnother):
        echo.run_sync("b", thread="t", user="bob")
    assert len(ledger.runs.list()) == 1


def test_effects_and_unscoped_views_take_the_tenant_from_the_run(ledger):
    pay = ledger.effect(intent="pay:{run.user}", name="pay")(lambda: ledger.tenant)
    job = ledger.job(lambda: pay(), name="job")
    assert job.run_sync(tenant="acme", user="ann", run_id="r").output == "acme"
    assert ledger.effects.list() == []
    assert ledger.scoped("acme").effects.list(run_id="r")[0].intent == "pay:ann"
    with pytest.raises(NotFound):
        job.resume_sync("r")


def test_input_that_cannot_be_stored_creates_no_run(ledger):
    echo = ledger.job(lambda input: input, name="echo")
    with pytest.raises(UnstorableValue, match=r"data\['pool'\]"):
        echo.run_sync("a", data={"pool": threading.Lock()})
    with pytest.raises(TypeError, match="thread_id"):
        echo.run_sync("a", thread_id="t")
    assert ledger.runs.list() == []


def test_a_failed_run_resumes_over_its_steps_and_undeclared_effects(ledger):
    done, flaky = [], fail_once()
    send = ledger.effect(name="send")(lambda to: done.append(to))

    @ledger.job
    def work():
        current_run().step("think", lambda: done.append("think"))
        send("ann")
        send("ann")
        current_run().step("flaky", flaky)
        return "ok"

    with pytest.raises(RuntimeError, match="429"):
        work.run_sync(run_id="r")
    failed = ledger.runs.get("r")
    assert (failed.status, failed.error) == ("failed", "RuntimeError: 429")
    with pytest.raises(RunNotCompleted, match="429"):
        failed.raise_for_status()
    assert (work.resume_sync("r").output, done) == ("ok", ["think", "ann", "ann"])


def test_a_jobs_caught_errors_are_raised_again_on_replay(ledger):
    tries, flaky = [], fail_once()

    def refuse():
        tries.append("card")
        raise Refused("declined")

    def missing():
        tries.append("file")
        raise FileNotFoundError(2, "gone")

    card = ledger.effect(intent="card")(refuse)

    @ledger.job
    def work():
        caught = []
        for action in (card, lambda: current_run().step("read", missing)):
            try:
                action()
            except (EffectFailed, FileNotFoundError) as error:
                caught.append((type(error).__name__, str(error)))
        current_run().step("fallback", lambda: None)
        flaky()
        return caught

    with pytest.raises(RuntimeError):
        work.run_sync(run_id="r")
    assert work.resume_sync("r").output == [
        ("EffectFailed", "refuse was not done. Refused: declined"),
        ("FileNotFoundError", "[Errno 2] gone"),
    ]
    assert tries == ["card", "file"]


def test_retries_send_again_an_effect_whose_refusal_failed_the_run(ledger):
    pay = ledger.effect(intent="pay", name="pay")(fail_once(Refused()))
    run = ledger.job(lambda: pay(), name="job", retries=1, backoff=0).run_sync()
    assert (run.status, run.attempt) == ("completed", 2)


@pytest.mark.parametrize(
    "changed", [("mail", "bob"), ("text", "ann"), ("step", "x")], ids=lambda pair: pair[0]
)
def test_a_replay_that_asks_for_something_else_stops_before_any_effect(ledger, changed):
    sent, script = [], [("mail", "ann")]
    actions = {
        "mail": ledger.effect(name="mail")(lambda to: sent.append(to)),
        "text": ledger.effect(name="text")(lambda to: sent.append(to)),
        "step": lambda name: current_run().step(name, actions["mail"], "ann"),
    }

    @ledger.job
    def work():
        action, argument = script[-1]
        actions[action](argument)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        work.run_sync(run_id="r")
    script.append(changed)
    with pytest.raises(ReplayDiverged):
        work.resume_sync("r")
    assert (sent, ledger.runs.get("r").reason) == (["ann"], "diverged")


def test_a_replay_gets_its_own_effect_however_long_after_repeat_after(ledger, age):
    sent, flaky = [], fail_once()
    ping = ledger.effect(intent="ping", name="ping", repeat_after=60)(lambda: sent.append(1))
    job = ledger.job(lambda: (ping(), flaky()), name="job")
    with pytest.raises(RuntimeError):
        job.run_sync(run_id="r")
    age(120)
    job.resume_sync("r")
    assert sent == [1]


def test_a_run_started_by_a_run_is_the_same_run_on_replay(ledger):
    done, flaky = [], fail_once()
    child = ledger.job(lambda: done.append(1), name="child")
    parent = ledger.job(lambda: (child.run_sync().id, flaky()), name="parent")
    with pytest.raises(RuntimeError):
        parent.run_sync(run_id="r")
    parent.resume_sync("r")
    assert done == [1]


def lost_reply(ledger, sent, **options):
    def pay():
        sent.append(current_effect().key)
        if len(sent) == 1:
            raise TimeoutError
        return "paid"

    return ledger.effect(**options)(pay)


@pytest.mark.parametrize(("verdict", "sends"), [(Applied("paid"), 1), (NotApplied(), 2)])
def test_an_unknown_parks_the_run_until_it_is_resolved(ledger, verdict, sends):
    sent = []
    pay = lost_reply(ledger, sent)

    @ledger.job
    def work():
        try:
            return pay()
        except BaseException:  # even this cannot turn it into a result
            return "swallowed"

    for run in (work.run_sync(run_id="r"), work.resume_sync("r")):
        assert (run.status, run.reason, run.output) == ("waiting", "unknown", None)
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], verdict, by="ann")
    assert ledger.runs.get("r").status == "queued"
    assert (work.resume_sync("r").output, len(sent), len(set(sent))) == ("paid", sends, 1)


def test_a_new_message_supersedes_a_run_parked_on_an_unknown_and_sends_nothing(ledger):
    sent = []
    pay = lost_reply(ledger, sent)
    work = ledger.job(lambda input: pay(), name="work")
    work.run_sync("first", thread="t", run_id="r1")
    with pytest.raises(OutcomeUnknown, match="was not sent"):
        work.run_sync("again", thread="t")
    first = ledger.runs.get("r1")
    assert (first.status, first.reason, len(sent)) == ("cancelled", "superseded", 1)
    assert len(ledger.effects.list(state="unknown")) == 1
    assert work.run_sync("elsewhere", thread="other").output == "paid"


def test_with_report_the_run_hears_of_an_unknown_and_cannot_repeat_it(ledger):
    sent = []
    pay = lost_reply(ledger, sent)

    @ledger.job(on_unknown="report")
    def work():
        for _ in range(2):
            with pytest.raises(OutcomeUnknown):
                pay()

    assert (work.run_sync().status, len(sent)) == ("completed", 1)


def test_a_guard_that_knows_nothing_gives_way_to_the_tools_own(ledger):
    sent = []
    pay = lost_reply(ledger, sent, intent="pay", reconcile=lambda effect: Applied("found"))
    policy = ToolPolicies(strict=True).policy_for("pay")
    work = ledger.job(lambda: guard(ledger._store, policy, "pay", {}, lambda _: pay()), name="work")
    assert [work.run_sync().output for _ in range(2)] == ["found", "found"]
    assert ([effect.intent for effect in ledger.effects.list()], len(sent)) == (["pay"], 1)


async def test_a_sibling_in_flight_is_recorded_before_the_run_parks(ledger):
    gate = Gate()

    @ledger.effect
    async def slow():
        await gate()
        return await current_run().step.aio("inner", lambda: "done")

    @ledger.effect
    async def lost():
        await gate.reached.wait()
        raise TimeoutError

    @ledger.job
    async def work():
        try:
            await asyncio.gather(slow(), lost())
        finally:
            gate.open.set()

    assert (await work.run()).status == "waiting"
    assert {e.name: e.state for e in ledger.effects.list()} == {
        "slow": "completed",
        "lost": "unknown",
    }


async def test_runs_on_one_thread_take_turns_in_order(ledger):
    gate, order = Gate(), []

    @ledger.job
    async def work(name):
        order.append(name)
        await gate()
        order.append(name)

    first = asyncio.create_task(work.run("a", thread="t"))
    await gate.reached.wait()
    await work.enqueue("b", thread="t")
    with pytest.raises(RunTimeout):
        await work.run("c", thread="t", run_id="c", timeout=0.05)
    gate.open.set()
    await asyncio.gather(first, work.resume("c"))
    assert "".join(order) == "aabbcc"


async def test_a_cancelled_caller_only_detaches_and_a_second_waits_for_the_owner(ledger):
    gate, calls = Gate(), []

    @ledger.job
    async def work():
        calls.append(1)
        await gate()
        return "done"

    caller = asyncio.create_task(work.run(run_id="r"))
    await gate.reached.wait()
    caller.cancel()
    second = asyncio.create_task(work.run(run_id="r"))
    gate.open.set()
    assert ((await second).output, calls) == ("done", [1])


async def test_cancel_stops_a_run_before_its_next_effect(ledger):
    gate, sent = Gate(), []
    pay = ledger.effect(name="pay")(lambda: sent.append(1))

    @ledger.job
    async def work():
        await gate()
        pay()

    caller = asyncio.create_task(work.run(run_id="r"))
    await gate.reached.wait()
    await ledger.runs.cancel.aio("r")
    gate.open.set()
    assert ((await caller).status, sent) == ("cancelled", [])
    with pytest.raises(NotRetryable):
        ledger.runs.retry("r")


async def test_an_owner_that_was_replaced_writes_nothing(ledger, url, age):
    gate, refused = Gate(), []

    @ledger.job(name="work")
    async def stale():
        try:
            await gate()
        finally:
            try:
                ledger.signal("from the stale owner")
            except LeaseLost:
                refused.append(True)
        return "stale"

    caller = asyncio.create_task(stale.run(run_id="r"))
    await gate.reached.wait()
    async with Ledger(url) as other:
        successor = asyncio.create_task(other.job(lambda: "fresh", name="work").resume("r"))
        while not (await asyncio.wait([successor], timeout=0.3))[0]:
            age(60)
    gate.open.set()
    assert ((await caller).output, refused) == ("fresh", [True])


def test_a_blocked_event_loop_keeps_its_lease(url):
    with Ledger(url, lease=1) as ledger, Ledger(url) as other:
        rival = other.job(lambda: "rival", name="work")

        def challenge():
            with pytest.raises(RunTimeout):
                rival.resume_sync("r", timeout=2)

        @ledger.job
        async def work():
            thread = threading.Thread(target=challenge)
            thread.start()
            thread.join()
            return "owner"

        run = asyncio.run(work.run(run_id="r"))
    assert (run.output, run.attempt) == ("owner", 1)


def test_a_database_error_inside_a_run_does_not_fail_it(ledger):
    broken = [text("SELECT * FROM no_such_table")]

    @ledger.job
    def work():
        if broken:
            statement = broken.pop()
            flow.run(ledger._store.write(lambda tx: tx.execute(statement)))
        return "done"

    with pytest.raises(Exception, match="no_such_table"):
        work.run_sync(run_id="r")
    assert ledger.runs.get("r").status == "queued"
    assert work.resume_sync("r").output == "done"


def test_a_run_is_continued_only_by_code_that_serves_its_version(ledger):
    ledger.job(lambda: "one", name="work", version="1").enqueue_sync(run_id="r")
    with pytest.raises(VersionMismatch):
        ledger.job(lambda: "two", name="work", version="2").resume_sync("r")
    accepting = ledger.job(lambda: "two", name="work", version="2", accepts=["1"])
    assert accepting.resume_sync("r").output == "two"


def test_a_failed_run_is_not_continued_once_its_thread_has_moved_on(ledger):
    flaky = fail_once()
    work = ledger.job(lambda: flaky(), name="work")
    with pytest.raises(RuntimeError):
        work.run_sync(thread="t", run_id="r1")
    work.run_sync(thread="t", run_id="r2")
    with pytest.raises(NotRetryable, match="later runs"):
        work.resume_sync("r1")
    assert work.run_sync(thread="t", run_id="r1").status == "failed"


async def test_follow_gives_committed_steps_and_then_the_final_status(ledger):
    gate = Gate()

    @ledger.job
    async def work():
        await current_run().step.aio("one", lambda: 1)
        await gate()
        await current_run().step.aio("two", lambda: 2)

    caller = asyncio.create_task(work.run(run_id="r"))
    await gate.reached.wait()
    seen = []
    async for step in ledger.runs.follow("r", after=1):
        seen.append((step.seq, step.name, step.value))
        gate.open.set()
    assert seen == [(2, "one", 1), (3, "two", 2), (4, "completed", None)]
    await caller


@pytest.mark.parametrize("fails", [False, True])
def test_a_transactional_effect_commits_with_its_record_or_leaves_nothing(ledger, fails):
    flow.run(
        ledger._store.write(lambda tx: tx.execute(text("CREATE TABLE credits (n int unique)")))
    )

    @ledger.effect(intent="credit", transactional=True)
    def credit():
        for n in (1, 1 if fails else 2):
            current_effect().connection.execute(text("INSERT INTO credits VALUES (:n)"), {"n": n})
        return "credited"

    work = ledger.job(lambda: credit(), name="work")
    for run_id in "ab":
        if fails:
            with pytest.raises(Exception, match=r"(?i)unique"):
                work.run_sync(run_id=run_id)
        else:
            assert work.run_sync(run_id=run_id).output == "credited"
    rows = flow.run(ledger._store.read(lambda tx: tx.tuples(text("SELECT n FROM credits"))))
    assert (len(rows), len(ledger.effects.list())) == ((0, 0) if fails else (2, 1))
    assert ledger.runs.get("a").status == ("failed" if fails else "completed")


def test_outside_a_run_there_is_no_current_run():
    with pytest.raises(UsageError, match="no current run"):
        current_run()


@pytest.mark.parametrize("first", [["b"], ["a", "b"]])
async def test_effects_in_concurrent_tasks_are_not_sent_again_in_another_order(ledger, first):
    sent, orders, fail = [], iter([first, ["c", "a", "b"]]), fail_once()

    @ledger.effect
    async def pay(order):
        sent.append(order)

    @ledger.job
    async def work():
        await asyncio.gather(*map(pay, next(orders)))
        fail()

    with pytest.raises(RuntimeError):
        await work.run(run_id="r")
    assert (await work.resume("r")).status == "completed"
    assert sorted(sent) == ["a", "b", "c"]


def test_a_refused_call_whose_second_try_was_done_is_not_sent_on_resume(ledger):
    sent, refuse, fail = [], fail_once(Refused()), fail_once()

    @ledger.effect
    def pay(order):
        refuse()
        sent.append(order)

    def node():
        try:
            pay("17")
        except EffectFailed:
            pay("17")
        fail()

    work = ledger.job(lambda: current_run().step("node", node), name="work")
    with pytest.raises(RuntimeError):
        work.run_sync(run_id="r")
    assert (work.resume_sync("r").status, sent) == ("completed", ["17"])


def test_a_plain_exception_is_replayed_with_its_own_text(ledger):
    broken, fail = fail_once(Exception("no such file")), fail_once()

    @ledger.job
    def work():
        try:
            current_run().step("read", broken)
        except Exception as error:
            text = current_run().step("report", str.upper, str(error))
        fail()
        return text

    with pytest.raises(RuntimeError):
        work.run_sync(run_id="r")
    assert work.resume_sync("r").output == "NO SUCH FILE"


def test_a_run_cannot_wait_for_a_run_behind_it_on_its_own_thread(ledger):
    child = ledger.job(lambda: None, name="child")
    parent = ledger.job(lambda: child.run_sync(thread="t", timeout=1), name="parent")
    with pytest.raises(UsageError, match="enqueue"):
        parent.run_sync(thread="t")
    assert len(ledger.runs.list()) == 1


def test_an_effect_that_was_not_applied_after_its_run_was_cancelled_frees_its_intent(ledger):
    @ledger.effect(intent="pay:17")
    def pay(cents):
        if cents == 500:
            elsewhere = threading.Thread(target=ledger.runs.cancel, args=["r"])
            elsewhere.start()
            elsewhere.join()
            raise TryAgain
        return cents

    assert ledger.job(pay, name="job").run_sync(500, run_id="r").status == "cancelled"
    assert pay(400) == 400


def test_an_effects_outcome_renews_no_lease_since_it_may_come_after_its_attempt(
    ledger, age, monkeypatch
):
    monkeypatch.setattr(leases, "_renew", lambda *_: [])
    send = ledger.effect(name="send")(lambda: age(60))

    @ledger.job
    def work():
        send()
        return flow.run(ledger._store.read(lambda tx: tx.get(runs, id="r").due_at > tx.now))

    assert work.run_sync(run_id="r").output is False


@pytest.mark.parametrize("write", ["step", "charge"])
def test_a_run_whose_writes_keep_the_heartbeat_off_its_row_keeps_its_lease(
    ledger, age, write, monkeypatch
):
    monkeypatch.setattr(leases, "_renew", lambda *_: [])

    @ledger.job
    def work():
        for _ in range(2):
            age(10)
            current_run().step("step", int) if write == "step" else ledger.usage.charge("sms", 1)
        return flow.run(ledger._store.read(lambda tx: tx.get(runs, id="r").due_at > tx.now))

    assert work.run_sync(run_id="r").output is True


@pytest.mark.parametrize("given", ["pay", ["pay"], {"pay"}])
def test_effects_that_are_only_named_are_refused_with_an_example(given):
    with pytest.raises(UsageError, match="maps names to policies"):
        ToolPolicies(given)

import asyncio
import contextvars
import itertools
import threading
from datetime import timedelta
from decimal import Decimal

import pytest
from working import work_off

from outlive import (
    Applied,
    Budget,
    Ledger,
    Limit,
    ReplayDiverged,
    RunConflict,
    RunNotCompleted,
    RunTimeout,
    ThreadWaiting,
    UsageError,
    current_run,
)
from outlive.base import flow
from outlive.kernel import child_waits
from outlive.kernel.child_records import Offspring
from outlive.runs.tables import runs

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def brief_linger(monkeypatch):
    monkeypatch.setattr(child_waits, "LINGER", 0.02)


@pytest.fixture
def asking(ledger, send):
    @ledger.job
    async def asking(what):
        answer = await current_run().ask.aio(what)
        await send(what)
        return f"{what} {answer}"

    return asking


def answer(ledger, *questions):
    waits = {wait.payload: wait for wait in ledger.waits.list(status="open")}
    for question in questions:
        ledger.waits.answer(waits[question], "yes", by="ann")


def statuses(ledger, **which):
    return [run.status for run in ledger.runs.list(**which)]


def test_a_child_starts_once_and_has_its_parents_tenant_user_and_priority(ledger, sent):
    double = ledger.job(lambda n: sent.append(n) or 2 * n, name="double")

    @ledger.job
    def parent():
        children = [current_run().start(double, n, name=f"n{n}") for n in (1, 2, 3)]
        total = sum(child.result() for child in children)
        if current_run().attempt == 1:
            raise ConnectionError
        return total, [child.id for child in children]

    parent.enqueue_sync(run_id="p", tenant="acme", user="ann", priority=3)
    with pytest.raises(ConnectionError):
        parent.resume_sync("p", tenant="acme")
    total, ids = parent.resume_sync("p", tenant="acme").output
    children = ledger.scoped("acme").runs.list(parent="p")
    assert (total, sorted(sent)) == (12, [1, 2, 3])
    assert [(c.id, c.parent, c.user, c.priority) for c in children] == [
        (id, "p", "ann", 3) for id in ids
    ]


def test_a_child_that_is_called_sees_the_applications_context_variables(sqlite_ledger):
    locale = contextvars.ContextVar("locale")
    child = sqlite_ledger.job(lambda: locale.get(), name="child")
    parent = sqlite_ledger.job(
        lambda: (locale.set("de"), child.run_sync().output)[1], name="parent"
    )
    assert parent.run_sync().output == "de"


def test_started_children_run_side_by_side_with_no_worker(ledger):
    barrier = threading.Barrier(3, timeout=20)
    meet = ledger.job(lambda: barrier.wait() >= 0, name="meet")

    @ledger.job
    def parent():
        return [child.result() for child in [current_run().start(meet) for _ in range(3)]]

    assert parent.run_sync().output == [True] * 3


@pytest.mark.parametrize("how", ["start", "run", "stream", "resume"])
@pytest.mark.parametrize("who", ["caller", "worker", "worker of the parent alone"])
async def test_a_parent_is_parked_while_its_child_waits(ledger, asking, sent, how, who):
    @ledger.job
    async def parent():
        if how == "run":
            return (await asking.run("a")).output
        if how == "stream":
            stream = asking.stream("a")
            assert [event async for event in stream] == []
            return stream.run.output
        child = await current_run().start.aio(asking, "a")
        return (
            await child.result.aio() if how == "start" else (await asking.resume(child.id)).output
        )

    async def go_on():
        if who == "caller":
            return await parent.resume("p")
        await work_off(ledger, *([parent, asking] if who == "worker" else [parent]), concurrency=1)
        return ledger.runs.get("p")

    await parent.enqueue(run_id="p")
    run = await go_on()
    assert (run.status, run.reason) == ("waiting", "child")
    assert [wait.payload for wait in run.waits] == ["a"]
    assert (await go_on()).attempt == run.attempt
    answer(ledger, "a")
    run = await go_on()
    assert (run.status, run.output, sent) == ("completed", "a yes", ["a"])


@pytest.mark.parametrize("serves_all", [True, False])
async def test_one_slot_finishes_a_tree_whose_leaves_sleep(ledger, send, sent, serves_all):
    @ledger.job
    async def leaf(path):
        await current_run().sleep.aio(0.05)
        await send(path)
        return 1

    @ledger.job
    async def branch(path):
        agent = branch if len(path) < 2 else leaf
        children = [await current_run().start.aio(agent, path + side) for side in "lr"]
        return sum([await child.result.aio() for child in children])

    await branch.enqueue("", run_id="root")
    await work_off(ledger, branch, *[leaf] * serves_all, concurrency=1)
    assert ledger.runs.get("root").output == 8
    assert sorted(sent) == ["".join(path) for path in itertools.product("lr", repeat=3)]


@pytest.mark.parametrize("how", ["as_completed", "asyncio over results", "asyncio over calls"])
async def test_children_are_replayed_in_the_order_in_which_they_ended(
    ledger, asking, send, sent, how
):
    async def ends():
        run = current_run()
        if how == "asyncio over calls":
            for next_one in asyncio.as_completed([asking.run(what) for what in "abc"]):
                yield (await next_one).output
            return
        children = [await run.start.aio(asking, what) for what in "abc"]
        if how == "as_completed":
            async for child in run.as_completed(children):
                yield await child.result.aio()
        else:
            for next_one in asyncio.as_completed([child.result.aio() for child in children]):
                yield await next_one

    @ledger.job
    async def parent():
        order = []
        async for result in ends():
            order.append(result[0])
            await send("".join(order) + " seen")
        await current_run().ask.aio("end")
        return "".join(order)

    assert len((await parent.run(run_id="p")).waits) == 3
    for question in ["c", "a", "b", "end"]:
        answer(ledger, question)
        run = await parent.resume("p")
    assert (run.output, sent) == ("cab", ["c", "c seen", "a", "ca seen", "b", "cab seen"])


async def test_a_slow_read_does_not_change_the_order_of_replayed_children(
    ledger, asking, monkeypatch
):
    @ledger.job
    async def parent():
        calls = asyncio.as_completed([asking.run(what) for what in "ab"])
        order = [(await call).output[0] for call in calls]
        await current_run().ask.aio("end")
        return order

    await parent.run(run_id="p")
    for question in "ba":
        answer(ledger, question)
        await parent.resume("p")
    read = Offspring._read

    def slowly(child):
        found = yield from read(child)
        yield from flow.sleep(0.2 if found[0].output[0] == "b" else 0)
        return found

    monkeypatch.setattr(Offspring, "_read", slowly)
    answer(ledger, "end")
    assert (await parent.resume("p")).output == ["b", "a"]


async def test_a_child_that_waits_does_not_cut_off_the_work_on_its_siblings_result(
    ledger, asking, send, sent
):
    async def follow_up(what):
        await asking.run(what)
        await current_run().step.aio("think", asyncio.sleep, 0.2)
        await send(f"{what} seen")

    @ledger.job
    async def parent():
        await asyncio.gather(*map(follow_up, "ab"))

    await parent.run(run_id="p")
    answer(ledger, "b")
    assert ((await parent.resume("p")).reason, sent) == ("child", ["b", "b seen"])


async def test_gathered_children_all_ask_at_once_beside_a_question_of_the_parents(
    ledger, asking, sent
):
    @ledger.job
    async def parent():
        own, *ended = await asyncio.gather(current_run().ask.aio("own"), *map(asking.run, "ab"))
        return [own, *(run.output for run in ended)]

    run = await parent.run(run_id="p")
    assert sorted(wait.payload for wait in run.waits) == ["a", "b", "own"]
    answer(ledger, "b", "own", "a")
    assert (await parent.resume("p")).output == ["yes", "a yes", "b yes"]
    assert sorted(sent) == ["a", "b"]


async def test_the_end_of_a_child_that_nobody_waits_for_yet_wakes_nobody(ledger, asking):
    @ledger.job
    def parent():
        return [child.result() for child in [current_run().start(asking, w) for w in "abcd"]]

    await parent.enqueue(run_id="p")
    await work_off(ledger, parent, asking)
    attempts = ledger.runs.get("p").attempt
    for question in "dcb":
        answer(ledger, question)
        await work_off(ledger, parent, asking)
    assert ledger.runs.get("p").attempt == attempts
    answer(ledger, "a")
    await work_off(ledger, parent, asking)
    assert len(ledger.runs.get("p").output) == 4


@pytest.mark.parametrize("how", ["one by one", "all at once", "as they end"])
async def test_many_children_cost_their_parent_no_replays(sqlite_ledger, how, monkeypatch):
    monkeypatch.setattr(child_waits, "LINGER", 30)
    echo = sqlite_ledger.job(lambda n: n, name="echo")

    @sqlite_ledger.job
    def parent():
        run = current_run()
        children = (run.start(echo, n) for n in range(60))
        if how != "one by one":
            children = list(children) if how == "all at once" else run.as_completed(children)
        return sum(child.result() for child in children)

    await parent.enqueue(run_id="p")
    await work_off(sqlite_ledger, parent, echo, concurrency=4)
    run = sqlite_ledger.runs.get("p")
    assert (run.output, run.attempt) == (sum(range(60)), 1)


async def test_a_parent_does_not_keep_the_only_slot_from_another_tenant(ledger, sent):
    @ledger.job
    async def work(what):
        sent.append(what)
        await asyncio.sleep(0.03)

    @ledger.job
    def parent():
        for child in [current_run().start(work, n) for n in range(10)]:
            child.result()

    await parent.enqueue(tenant="big")
    await work.enqueue("small", tenant="small")
    await work.enqueue("small too", tenant="small")
    await work_off(ledger, parent, work, concurrency=1)
    assert sent.index("small too") < sent.index(9)


async def test_a_started_child_is_left_to_the_worker_that_serves_it(ledger, url):
    with Ledger(url) as other:
        here = ledger.job(lambda: "here", name="child")
        there = other.job(lambda: "there", name="child")
        parent = ledger.job(lambda: current_run().start(here).result(), name="parent")
        async with other.worker(there, poll=0.01):
            assert (await parent.run()).output == "there"


async def test_a_parent_holds_no_slot_while_its_child_works_elsewhere(ledger, url):
    may_end = asyncio.Event()

    async def slow():
        await may_end.wait()
        return "done"

    async def release():
        may_end.set()

    with Ledger(url) as other:
        child, release = ledger.job(slow), ledger.job(release)
        parent = ledger.job(lambda: current_run().start(child).result(), name="parent")
        async with other.worker(other.job(slow), poll=0.01):
            await parent.enqueue(run_id="p")
            await release.enqueue()
            async with ledger.worker(parent, release, concurrency=1, poll=0.01):
                await may_end.wait()
                assert (await parent.resume("p")).output == "done"


async def test_cancelling_a_parent_cancels_its_descendants_but_not_the_detached(ledger, asking):
    middle = ledger.job(lambda: asking.run_sync("grandchild").output, name="middle")

    @ledger.job
    def parent():
        current_run().start(asking, "detached", detached=True)
        asking.enqueue_sync("enqueued")
        return current_run().start(middle).result()

    await parent.enqueue(run_id="p")
    await work_off(ledger, parent, asking)
    ledger.runs.cancel("p")
    assert {run.input: run.status for run in ledger.runs.list(agent="asking")} == {
        "detached": "waiting",
        "enqueued": "waiting",
        "grandchild": "cancelled",
    }
    assert statuses(ledger, agent="middle") == ["cancelled"]
    assert len(ledger.waits.list(status="open")) == 2


async def test_a_cancelled_child_is_an_error_from_result_and_a_run_from_wait(ledger, asking):
    @ledger.job
    def parent():
        first, second = (current_run().start(asking, what) for what in "ab")
        first.cancel()
        with pytest.raises(RunNotCompleted, match="cancelled"):
            second.result()
        return first.wait().status

    await parent.run(run_id="p")
    ledger.runs.cancel(ledger.runs.list(parent="p")[1].id)
    await work_off(ledger, parent)
    assert ledger.runs.get("p").output == "cancelled"


@pytest.mark.parametrize("how", ["start", "run"])
async def test_a_child_that_failed_elsewhere_raises_its_own_error_and_is_not_run_again(
    ledger, send, sent, how
):
    @ledger.job
    def child():
        current_run().ask("go")
        sent.append("tried")
        raise KeyError("no car")

    @ledger.job
    async def parent():
        try:
            await (child.run() if how == "run" else current_run().start(child).result.aio())
        except KeyError as error:
            await send(error.args[0])
        return await current_run().ask.aio("end")

    await parent.run(run_id="p")
    for question in ("go", "end"):
        answer(ledger, question)
        await work_off(ledger, child)
        await work_off(ledger, parent)
        assert ledger.runs.get("p").error is None
    assert (ledger.runs.get("p").status, sent) == ("completed", ["tried", "no car"])


def test_a_failure_that_failed_the_parent_is_tried_again_with_it(ledger, sent):
    @ledger.job
    def child(n):
        sent.append(n)
        if n and current_run().attempt == 1:
            raise ConnectionError

    @ledger.job(retries=1, backoff=0)
    def parent():
        return [one.result() for one in [current_run().start(child, n) for n in (0, 1)]]

    assert (parent.run_sync().status, sorted(sent)) == ("completed", [0, 1, 1])


def test_another_child_is_not_started_in_a_recorded_ones_place(ledger, sent, impatient):
    child = ledger.job(lambda what: sent.append(what), name="child")

    @ledger.job(retries=1, backoff=0)
    def parent():
        current_run().start(child, current_run().attempt).result()
        raise ConnectionError

    with pytest.raises(ReplayDiverged):
        parent.run_sync()
    assert sent == [1]


def test_a_child_is_not_cancelled_from_another_path(ledger, asking, send, impatient):
    @ledger.job(retries=1, backoff=0)
    async def parent():
        child = await current_run().start.aio(asking, "a")
        await (send("keep it") if current_run().attempt == 1 else child.cancel.aio())
        raise ConnectionError

    with pytest.raises(ReplayDiverged):
        parent.run_sync()
    assert statuses(ledger, agent="asking") == ["queued"]


async def test_a_timeout_around_a_child_expires_on_replay_too(ledger, send, sent):
    may_end = asyncio.Event()

    @ledger.job
    async def slow():
        await may_end.wait()

    @ledger.job
    async def parent():
        child = await current_run().start.aio(slow)
        try:
            await asyncio.wait_for(child.result.aio(), 0.05)
            await send("in time")
        except TimeoutError:
            await send("late")
        may_end.set()
        await current_run().ask.aio("end")

    await parent.run(run_id="p")
    answer(ledger, "end")
    assert ((await parent.resume("p")).status, sent) == ("completed", ["late"])


async def test_a_calls_timeout_bounds_the_wait_for_a_childs_other_owner(ledger):
    began, may_end = asyncio.Event(), asyncio.Event()

    @ledger.job
    async def slow():
        began.set()
        await may_end.wait()

    @ledger.job
    async def parent():
        child = await current_run().start.aio(slow)
        await began.wait()
        with pytest.raises(RunTimeout):
            await slow.resume(child.id, timeout=0.05)
        may_end.set()

    async with ledger.worker(slow, poll=0.01):
        assert (await parent.run()).status == "completed"


def test_usage_adds_up_over_the_tree(ledger):
    @ledger.job
    def node(depth):
        ledger.usage.charge("work", 1)
        for child in [current_run().start(node, depth - 1) for _ in range(2 * bool(depth))]:
            child.result()

    node.run_sync(2, run_id="p")
    node.run_sync(0)
    assert ledger.usage.total(run_id="p").amount == len(ledger.usage.list(run_id="p")) == 7
    assert ledger.usage.total(run_id="p", children=False).amount == 1


def test_a_parents_budget_covers_its_children(ledger):
    spend = ledger.job(lambda: ledger.usage.charge("work", "0.50").name, name="spend")

    def loop():
        for _ in range(5):
            current_run().start(spend).result()

    run = ledger.job(loop, budget=Budget(amount="1.20")).run_sync(run_id="p")
    assert (run.status, run.reason) == ("failed", "budget")
    assert ledger.usage.total(run_id="p").amount == Decimal("1.5")
    assert ledger.job(loop, budget=Budget(amount=3)).resume_sync("p").status == "completed"
    assert ledger.usage.total(run_id="p").amount == Decimal("2.5")


async def test_a_parents_deadline_ends_its_waiting_children_and_a_retry_renews_both(
    ledger, asking, age
):
    @ledger.job(deadline=timedelta(hours=1))
    def parent():
        current_run().start(asking, "detached", detached=True)
        return current_run().start(asking, "a").result()

    await parent.enqueue(run_id="p")
    await work_off(ledger, parent, asking)
    age(3601)
    await work_off(ledger, asking)
    await work_off(ledger, parent)
    assert [run.reason for run in ledger.runs.list()] == ["deadline", "question", "deadline"]
    assert (await parent.resume("p")).reason == "child"
    answer(ledger, "a")
    assert (await parent.resume("p")).output == "a yes"


@pytest.mark.parametrize("has_worker", [False, True])
async def test_a_parent_gives_its_slot_under_a_limit_to_its_child(ledger, has_worker):
    @ledger.job(limits=[Limit(running=1)])
    def count(n):
        return n and 1 + count.run_sync(n - 1).output

    await count.enqueue(3, run_id="p")
    await (work_off(ledger, count) if has_worker else count.resume("p"))
    assert ledger.runs.get("p").output == 3


def test_children_that_a_parent_executes_keep_to_their_limit(ledger):
    running, most = set(), []

    @ledger.job(limits=[Limit(running=2)])
    async def child(n):
        running.add(n)
        most.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(n)

    @ledger.job
    def parent():
        for one in [current_run().start(child, n) for n in range(8)]:
            one.result()

    assert (parent.run_sync().attempt, len(most)) == (1, 8)
    assert max(most) <= 2


async def test_children_on_one_thread_take_turns(ledger, sent):
    child = ledger.job(lambda n: sent.append(n), name="child")

    @ledger.job
    def parent():
        children = [current_run().start(child, n, thread="log") for n in range(4)]
        children[-1].result()

    await parent.run(user="ann")
    assert sent == [0, 1, 2, 3]


def test_runs_of_several_users_still_call_on_a_thread_that_is_nobodys(ledger):
    child = ledger.job(lambda: current_run().user, name="child")
    parent = ledger.job(lambda thread: child.run_sync(thread=thread).output, name="parent")
    child.run_sync(thread="anns", user="ann")
    calls = [("log", "ann"), ("log", "bob"), ("anns", "ann"), (None, "bob")]
    found = [parent.run_sync(thread, user=user).output for thread, user in calls]
    assert found == [None, None, "ann", "bob"]


async def test_a_new_message_meets_the_waits_of_the_threads_runs_children(ledger, asking):
    parent = ledger.job(lambda _: asking.run_sync("a").output, name="parent")
    await parent.run(1, thread="t")
    with pytest.raises(ThreadWaiting) as refusal:
        await parent.run(2, thread="t")
    assert [wait.payload for wait in refusal.value.waits] == ["a"]


def test_a_childs_unknown_effect_is_settled_by_resuming_the_parent_and_blocks_no_thread(ledger):
    verdicts = [None, Applied("paid"), None, None]

    @ledger.effect(reconcile=lambda effect: verdicts.pop(0))
    def pay():
        raise TimeoutError

    child = ledger.job(pay, name="child")
    parent = ledger.job(lambda pays: pays and child.run_sync().output, name="parent")
    assert parent.run_sync(True, run_id="p").reason == "child"
    assert parent.resume_sync("p").output == "paid"
    assert parent.run_sync(True, run_id="q", thread="t").reason == "child"
    assert parent.run_sync(False, thread="t").status == "completed"
    assert (ledger.runs.get("q").reason, statuses(ledger, parent="q")) == (
        "superseded",
        ["cancelled"],
    )


async def test_a_parent_whose_child_an_older_build_ended_goes_on(ledger, asking):
    parent = ledger.job(lambda: asking.run_sync("a").status, name="parent")
    await parent.run(run_id="p")
    ended = runs.update().where(runs.c.agent == "asking").values(status="cancelled", due_at=None)
    flow.run(ledger._store.write(lambda tx: tx.execute(ended)))
    await work_off(ledger, parent)
    assert ledger.runs.get("p").output == "cancelled"


async def test_stopping_a_worker_hands_back_the_child_that_a_parent_executes(ledger, sent):
    @ledger.job
    async def child():
        for n in range(3):
            await current_run().step.aio("step", sent.append, n)
            if current_run().attempt == 1:
                asyncio.get_running_loop().call_soon(worker.stop)
                await asyncio.sleep(0.05)

    @ledger.job
    async def parent():
        await (await current_run().start.aio(child)).result.aio()

    await parent.enqueue(run_id="p")
    await (worker := ledger.worker(parent)).run()
    assert (statuses(ledger), sent) == (["queued", "queued"], [0])
    assert ((await parent.resume("p")).status, sent) == ("completed", [0, 1, 2])


def test_sync_code_on_the_event_loop_can_wait_for_children(ledger):
    @ledger.job
    async def nested(depth):
        return depth and 1 + current_run().start(nested, depth - 1).result()

    assert nested.run_sync(3).output == 3


def test_a_run_that_is_no_child_is_only_looked_at(ledger, asking):
    asking.run_sync("a", run_id="other")

    @ledger.job
    def parent():
        with pytest.raises(RunConflict, match="not this run's child"):
            current_run().start(asking, "a", run_id="other")
        seen = asking.resume_sync("other").status
        current_run().step("after", int)
        return seen, current_run().ask("end")

    parent.run_sync(run_id="p")
    answer(ledger, "end")
    assert parent.resume_sync("p").output == ("waiting", "yes")
    assert ledger.runs.get("other").parent is None


def test_a_child_that_waits_inside_an_effect_is_refused_with_advice(ledger, asking):
    delegate = ledger.effect(name="delegate")(lambda: asking.run_sync("a").output)
    assert ledger.job(delegate, name="parent").run_sync().reason == "unknown"
    assert "outside the effect" in ledger.effects.list(name="delegate")[0].error


def test_a_grandchild_cannot_wait_behind_its_grandparent(sqlite_ledger):
    leaf = sqlite_ledger.job(lambda: None, name="leaf")
    middle = sqlite_ledger.job(lambda: leaf.run_sync(thread="t"), name="middle")
    with pytest.raises(UsageError, match="wait for ever"):
        sqlite_ledger.job(lambda: middle.run_sync(), name="top").run_sync(thread="t")


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda run, job, _: run.start(print), "durable"),
        (lambda run, job, _: run.start(job, name=""), "name"),
        (lambda run, job, _: run.start(job, priority="high"), "priority"),
        (lambda run, job, _: run.as_completed([job]), "start returns"),
        (lambda run, job, foreign: run.start(foreign), "its parent does not"),
    ],
)
def test_a_bad_call_is_refused_and_starts_nothing(sqlite_ledger, call, advice):
    job = sqlite_ledger.job(lambda: None, name="job")
    foreign = Ledger(":memory:").job(lambda: None, name="foreign")
    with pytest.raises(UsageError, match=advice):
        sqlite_ledger.job(lambda: call(current_run(), job, foreign), name="parent").run_sync()
    assert len(sqlite_ledger.runs.list()) == 1


def test_pruning_keeps_a_child_as_long_as_undoing_its_parent_would_need_it(ledger, age):
    child = ledger.job(ledger.effect(name="book", undo=print)(lambda: None), name="child")
    parent = ledger.job(lambda: child.run_sync().id and current_run().ask("end"), name="parent")
    parent.run_sync(run_id="p")
    age(3600)
    answer(ledger, "end")
    parent.resume_sync("p")
    assert ledger.prune(older_than=1800).runs == 0
    age(3600)
    assert ledger.prune(older_than=1800).runs == 2

"""Children, undo, limits and notices, with each framework as the parent and as the child."""

import asyncio
import contextvars
import itertools
from datetime import timedelta

import pytest
from desk import JOB, Desk, completed, failed, named, use
from parents import PARENTS

from outlive import EffectPolicy, Limit, current_run
from outlive_conformance import harnesses

pytestmark = pytest.mark.slow

FRAMEWORKS = list(harnesses.KNOWN)


@pytest.fixture(autouse=True)
def brief_linger(monkeypatch):
    monkeypatch.setattr("outlive.kernel.child_waits.LINGER", 0.02)


@pytest.fixture(params=FRAMEWORKS)
def desk(request, ledger):
    return Desk(request.param, ledger)


def cashier(desk, *tools, gated=(), **settings):
    """A child of the desk's framework. Told "Pay", it calls its tools one after another."""
    desk.script("Pay", *(use(tool.__name__) for tool in tools))
    blueprint = desk.blueprint(*tools, name="cashier", gated=gated)
    return desk.harness.durable(blueprint, desk.ledger, **settings)


def work_off(ledger, *agents):
    asyncio.run(ledger.worker(*agents, poll=0.01, concurrency=1).run(until_idle=True))


def asked(desk):
    """How often the model was asked about each message."""
    return [call.about for call in desk.model.calls]


def calling(child, how):
    """A tool that has `child` pay, and gives its last words."""

    async def delegate() -> str:
        if how == "run":
            return (await child.run("Pay")).text
        if how == "stream":
            async for _ in (stream := child.stream("Pay")):
                pass
            return stream.run.text
        started = await current_run().start.aio(child, "Pay")
        if how == "as_completed":
            (started,) = [one async for one in current_run().as_completed([started])]
        return (await started.wait.aio()).text

    def delegate_sync() -> str:
        if how == "run_sync":
            return child.run_sync("Pay").text
        return current_run().start(child, "Pay").wait().text

    return named("delegate", delegate_sync if how.endswith("sync") else delegate)


# Children


@pytest.mark.parametrize("how", ["run", "stream", "as_completed", "run_sync", "start_sync"])
def test_a_parent_is_parked_while_its_child_waits_and_nothing_is_done_twice(desk, how):
    child = cashier(desk, desk.effect("pay"), desk.effect("mail", approval=True), gated=["pay"])
    parent = desk.agent(calling(child, how), tool_errors="tell")
    run = desk.start(parent, use("delegate"))
    for tool in ("pay", "mail"):
        assert (run.reason, [wait.tool for wait in run.waits]) == ("child", [tool]), run.error
        run = desk.agree(parent, run)
    assert "receipt for mail" in completed(run).text
    assert (desk.sent, asked(desk)) == (["pay", "mail"], ["Go", "Pay", "Pay", "Pay", "Go"])
    assert [(one.status, one.user) for one in desk.ledger.runs.list(parent="r1")] == [
        ("completed", "ann")
    ]
    assert "Pay" not in [message.text for message in desk.history(parent)]


@pytest.mark.parametrize("serves_both", [True, False])
def test_one_slot_finishes_children_that_parallel_calls_start(desk, serves_both):
    child = cashier(desk, desk.effect("pay"), gated=["pay"])
    parent = desk.agent(calling(child, "start"), named("other", calling(child, "run_sync")))
    desk.script("Go", [use("delegate"), use("delegate"), use("other")])
    parent.enqueue_sync("Go", run_id="r1")
    work_off(desk.ledger, parent, *[child] * serves_both)
    waits = desk.ledger.runs.get("r1").waits
    assert len(waits) == 3
    for wait in waits:
        desk.ledger.waits.approve(wait, by="ann")
        work_off(desk.ledger, parent, *[child] * serves_both)
    assert completed(desk.ledger.runs.get("r1")).text.count("receipt for pay") == 3
    assert (desk.sent, sorted(asked(desk))) == (["pay"] * 3, ["Go"] * 2 + ["Pay"] * 6)


@pytest.mark.parametrize("how", ["run", "start_sync"])
@pytest.mark.parametrize(
    ("framework", "build"),
    [pytest.param(name, one, id=one.__name__) for name in PARENTS for one in PARENTS[name]],
)
def test_a_node_or_a_hook_waits_for_a_child(ledger, framework, build, how):
    desk = Desk(framework, ledger)
    child = cashier(desk, desk.effect("pay"), gated=["pay"])
    delegate, mail, seen = calling(child, how), desk.effect("mail", approval=True), []

    async def work():
        seen.append(delegate() if how.endswith("sync") else await delegate())
        return await mail()

    parent = build(desk, work)
    run = desk.start(parent)
    assert (run.reason, [wait.tool for wait in run.waits]) == ("child", ["pay"]), run.error
    completed(desk.agree(parent, desk.agree(parent, run)))
    assert set(seen) == {ledger.runs.list(parent="r1")[0].text}
    assert (desk.sent, asked(desk).count("Pay")) == (["pay", "mail"], 2)
    assert asked(desk).count("Go") <= 1


@pytest.mark.parametrize(("outer", "inner"), list(itertools.pairwise(FRAMEWORKS + FRAMEWORKS[:1])))
def test_a_child_may_be_of_another_framework(ledger, outer, inner):
    desk, other = Desk(outer, ledger), Desk(inner, ledger)
    parent = desk.agent(calling(cashier(other, other.effect("pay"), gated=["pay"]), "start"))
    run = desk.agree(parent, desk.start(parent, use("delegate")))
    assert "receipt for pay" in completed(run).text
    assert (other.sent, asked(desk), asked(other)) == (["pay"], ["Go"] * 2, ["Pay"] * 2)


def test_a_later_tool_call_collects_a_child_by_its_id(desk):
    child = cashier(desk, desk.effect("pay", approval=True))

    async def begin() -> str:
        return (await current_run().start.aio(child, "Pay", run_id="c1")).id

    async def collect() -> str:
        return (await child.resume("c1")).text

    parent = desk.agent(named("begin", begin), named("collect", collect))
    run = desk.agree(parent, desk.start(parent, use("begin"), use("collect")))
    assert "receipt for pay" in completed(run).text
    assert (desk.sent, sorted(asked(desk))) == (["pay"], ["Go"] * 3 + ["Pay"] * 2)


def test_a_childs_result_is_the_same_live_and_on_replay(desk):
    child, seen = cashier(desk, desk.effect("pay")), []

    async def work() -> str:
        seen.append(await (await current_run().start.aio(child, "Pay")).result.aio())
        return await current_run().ask.aio("Go on?")

    parent = desk.running(work)
    completed(desk.agree(parent, desk.start(parent)))
    live, replayed = seen
    assert type(live) is type(replayed)
    assert contents(live) == contents(replayed)


def contents(output):
    if hasattr(output, "raw_responses"):
        return output.to_input_list(), output.raw_responses, output.context_wrapper.usage
    return (output.to_dict(), output.raw_representation) if hasattr(output, "to_dict") else output


@pytest.mark.parametrize("how", ["stream", "start_sync"])
def test_a_child_sees_the_applications_context_and_nothing_of_its_parents_framework(desk, how):
    request, seen = contextvars.ContextVar("request"), []

    child = desk.ledger.job(lambda _: seen.append(contextvars.copy_context()), name="child")
    parent = desk.agent(calling(child, how))
    request.set("from the application")
    child.run_sync("Pay")
    completed(desk.start(parent, use("delegate")))
    alone, as_child = seen
    assert as_child[request] == "from the application"
    assert {var.name for var in as_child} <= {var.name for var in alone}


async def crash() -> str:
    """Fail."""
    raise KeyError("no car")


def failing(desk, how):
    """A tool whose grandchild pays, and whose child mails and then fails."""
    grandchild, mail = cashier(desk, desk.effect("pay")), desk.effect("mail")

    @desk.ledger.job
    async def child(text):
        await grandchild.run(text)
        await mail()
        await crash()

    async def delegate() -> str:
        if how == "run":
            return (await child.run("Pay")).text
        return await (await current_run().start.aio(child, "Pay")).result.aio()

    return named("delegate", delegate)


@pytest.mark.parametrize("how", ["run", "start"])
def test_a_model_that_hears_of_a_childs_failure_hears_what_it_has_sent(desk, how):
    parent = desk.agent(failing(desk, how), desk.effect("note"), tool_errors="tell")
    completed(desk.start(parent, [use("delegate"), use("note")]))
    told, beside = desk.heard()
    assert "receipt for mail" in told
    assert "receipt for pay" in told
    assert "note" not in told
    assert "pay" not in beside


def test_a_parent_that_its_child_failed_is_continued_with_that_child(desk):
    parent = desk.agent(calling(cashier(desk, desk.effect("pay")), "run"), tool_errors="raise")
    desk.outages[2] = ConnectionError("The model is down")
    failed(desk.start(parent, use("delegate")))
    completed(desk.resume(parent))
    assert (desk.sent, asked(desk)) == (["pay"], ["Go", "Pay", "Pay", "Go"])


def test_a_childs_failure_fails_its_parent_and_the_threads_next_run_hears_what_it_sent(desk):
    parent = desk.agent(failing(desk, "start"), tool_errors="raise")
    assert "no car" in failed(desk.start(parent, use("delegate"))).error
    completed(desk.start(parent, text="Well?", run_id="r2"))
    (told,) = desk.heard()
    assert "receipt for mail" in told
    assert "receipt for pay" in told


def test_the_threads_next_run_hears_what_a_tool_sent_before_it_failed_its_run(desk):
    pay = desk.effect("pay")

    async def work() -> str:
        return await pay() + await crash()

    agent = desk.running(work)
    failed(desk.start(agent))
    completed(desk.start(agent, text="Well?", run_id="r2"))
    assert "receipt for pay" in desk.heard()[0]


@pytest.mark.parametrize("undo_on", [[], ["cancelled"]])
def test_cancelling_a_parent_cancels_its_child_and_the_next_run_hears_what_stands(desk, undo_on):
    pay = desk.effect("pay", undo=lambda effect: desk.sent.append("refund"))
    child = cashier(desk, pay, desk.effect("mail"), gated=["mail"])
    parent = desk.agent(calling(child, "start"), undo_on=undo_on)
    assert desk.start(parent, use("delegate")).reason == "child"
    desk.ledger.runs.cancel("r1")
    work_off(desk.ledger, parent)
    assert desk.ledger.runs.list(agent="cashier")[0].status == "cancelled"
    assert desk.ledger.waits.list(status="open") == []
    completed(desk.start(parent, text="Well?", run_id="r2"))
    assert desk.sent == ["pay", *["refund"] * len(undo_on)]
    assert ("has since been undone" if undo_on else "receipt for pay") in desk.heard()[0]


def test_the_next_run_hears_of_a_detached_child_that_is_still_at_work(desk):
    child = cashier(desk, desk.effect("pay", approval=True))

    async def delegate() -> str:
        return await (await current_run().start.aio(child, "Pay", detached=True)).result.aio()

    parent = desk.agent(named("delegate", delegate))
    assert desk.start(parent, use("delegate")).reason == "child"
    desk.ledger.runs.cancel("r1")
    completed(desk.start(parent, text="Well?", run_id="r2"))
    assert "has not ended" in desk.heard()[0]


def test_a_strict_parents_tool_may_run_a_child_and_wait_for_it_if_it_is_read_only(desk):
    child = cashier(desk, desk.sender("pay"), strict=True)
    asking = desk.ledger.job(name="asking")(desk.effect("mail", approval=True))
    tools = calling(child, "start"), named("listed", calling(asking, "run"))
    parent = desk.agent(
        *tools, named("other", calling(asking, "run")), strict=True, read_only=["listed"]
    )
    run = desk.agree(parent, desk.start(parent, use("delegate"), use("listed"), use("other")))
    assert (run.reason, desk.sent) == ("unknown", ["pay", "mail Pay"])
    assert desk.effect_names() == ["delegate", "mail", "other", "pay"]
    assert "read_only=" in desk.ledger.effects.list(name="other")[0].error


# Undo


def booking(desk, *, sync=False):
    """A tool that somebody else wrote, and its policy."""

    def book(what: str, nights: int = 1) -> dict:
        desk.sent.append(f"book {what}")
        return {"ticket": f"{what}-{nights}"}

    async def abook(what: str, nights: int = 1) -> dict:
        return book(what, nights)

    def cancel(effect):
        desk.sent.append(f"cancel {effect.args['nights']} of {effect.result['ticket']}")

    policy = EffectPolicy(intent="book:{what}", undo=cancel, approval=lambda nights: nights > 1)
    return named("book", book if sync else abook), {"book": policy}


@pytest.mark.parametrize("sync", [False, True])
def test_a_policy_picks_calls_for_approval_and_undoes_a_tool_that_others_wrote(desk, sync):
    book, effects = booking(desk, sync=sync)
    agent = desk.agent(book, effects=effects)
    run = desk.start(agent, use("book", what="car"), use("book", what="inn", nights=3))
    assert [wait.args["what"] for wait in run.waits] == ["inn"]
    completed(desk.agree(agent, run))
    undo = desk.ledger.runs.undo("r1", by="ann")
    assert undo.status == "completed", undo.run.error
    assert desk.sent == ["book car", "book inn", "cancel 3 of inn-3", "cancel 1 of car-1"]
    completed(desk.start(agent, use("book", what="car"), text="Again", run_id="r2"))
    assert desk.sent[4:] == ["book car"]


def test_a_run_that_fails_is_undone_with_its_children(desk):
    book, effects = booking(desk)
    child = cashier(desk, desk.effect("pay", undo=lambda effect: desk.sent.append("refund")))
    tools = book, calling(child, "run"), crash
    agent = desk.agent(*tools, effects=effects, undo_on=["failed"], tool_errors="raise")
    failed(desk.start(agent, use("book", what="car"), use("delegate"), use("crash")))
    assert desk.sent == ["book car", "pay", "refund", "cancel 1 of car-1"]
    completed(desk.start(agent, text="Well?", run_id="r2"))


def test_a_threads_next_run_hears_that_what_its_transcript_shows_was_undone(desk):
    book, effects = booking(desk)
    agent = desk.agent(book, effects=effects)
    completed(desk.start(agent, use("book", what="car")))
    desk.ledger.runs.undo("r1", by="ann")
    completed(desk.start(agent, text="Well?", run_id="r2"))
    completed(desk.start(agent, text="Thanks", run_id="r3"))
    told = [sum("has since been undone" in one.text for one in shown) for shown in desk.requests]
    assert told == [0, 0, 1, 0]


def test_a_run_that_supersedes_another_begins_once_that_is_undone(desk):
    book, effects = booking(desk)
    settings = {"effects": effects, "undo_on": ["cancelled"], "on_waiting": "supersede"}
    agent = desk.agent(book, desk.sender("pay"), gated=["pay"], **settings)
    desk.start(agent, use("book", what="car"), use("pay"))
    completed(desk.start(agent, use("book", what="car"), text="Again", run_id="r2"))
    work_off(desk.ledger, agent)
    assert desk.sent == ["book car", "cancel 1 of car-1", "book car"]


def test_an_undo_may_call_the_agent_on_the_thread_that_it_undoes(ledger):
    desk = Desk(JOB, ledger)

    async def tell(effect):
        await asyncio.wait_for(job.run("tell", thread="t1", user="ann"), 10)

    pay = desk.effect("pay", undo=tell)

    @ledger.job
    async def job(text):
        return text == "Go" and await pay()

    completed(desk.start(job))
    assert ledger.runs.undo("r1", by="ann").status == "completed"


@pytest.mark.parametrize("sync", [False, True])
def test_a_tool_undoes_its_run_so_far_and_a_replay_sends_nothing_again(desk, sync):
    book, effects = booking(desk)

    def start_over() -> str:
        return f"{len(current_run().undo().undone)} undone, {current_run().ask('Go on?')}"

    async def astart_over() -> str:
        undo = await current_run().undo.aio()
        return f"{len(undo.undone)} undone, {await current_run().ask.aio('Go on?')}"

    tool = named("start_over", start_over if sync else astart_over)
    agent = desk.agent(book, tool, effects=effects)
    run = desk.start(agent, use("book", what="car"), use("start_over"), use("book", what="car"))
    assert "1 undone, yes" in completed(desk.agree(agent, run)).text
    assert desk.sent == ["book car", "cancel 1 of car-1", "book car"]


# Limits and notices


def test_threads_keep_their_order_under_a_limit_a_priority_and_a_delay(desk):
    agent = desk.agent(limits=[Limit(running=1, per="user")])
    for text, to in {
        "first": {"thread": "a"},
        "second": {"thread": "a", "priority": 9},
        "urgent": {"thread": "b", "priority": 5},
        "later": {"thread": "c", "priority": 9, "delay": timedelta(hours=1)},
    }.items():
        desk.script(text)
        agent.enqueue_sync(text, user="ann", run_id=text, **to)
    work_off(desk.ledger, agent)
    assert asked(desk) == ["urgent", "first", "second"]
    assert desk.ledger.runs.get("later").status == "queued"


def test_a_handler_is_told_once_of_a_frameworks_own_pause_in_a_child(desk):
    heard = []

    @desk.ledger.on("wait.opened", "wait.closed", "run.ended")
    def approver(notice):
        heard.append((notice.kind, notice.run.agent))
        if notice.kind == "wait.opened":
            assert (notice.wait.tool, notice.run.parent) == ("pay", "r1")
            desk.ledger.waits.approve(notice.wait, by="bob")

    child = cashier(desk, desk.sender("pay"), gated=["pay"])
    parent = desk.agent(calling(child, "run"))
    desk.start(parent, use("delegate"))
    work_off(desk.ledger, parent, child)
    completed(desk.ledger.runs.get("r1"))
    assert sorted(heard) == [
        ("run.ended", "cashier"),
        ("run.ended", "clerk"),
        ("wait.closed", "cashier"),
        ("wait.opened", "cashier"),
    ]

"""`cite` and `revoke`, on every adapter."""

import asyncio

import pytest
from desk import Desk, completed, named, use
from reading import page, places_of

from outlive import current_run
from outlive_conformance.protocol import Call, Message

pytestmark = pytest.mark.slow

SECRET = "The merger with Zanzibar closes in May."


def reader(sync=False):
    def read(doc: str = "42") -> str:
        current_run().cite(f"doc:{doc}")
        return SECRET if doc == "42" else f"Nothing much is in document {doc}."

    async def aread(doc: str = "42") -> str:
        await current_run().cite.aio(f"doc:{doc}")
        return SECRET if doc == "42" else f"Nothing much is in document {doc}."

    return named("read", read if sync else aread)


def revoke(desk, user="ann"):
    return desk.ledger.revoke("doc:42", user=user, by="admin")


def assert_withheld(desk, thread="t1"):
    """From the latest request, which is still valid, and from the thread."""
    request = desk.requests[-1]
    calls = [call.id for message in request for call in message.calls]
    assert sorted(calls) == sorted(message.answers for message in request if message.answers)
    assert "Zanzibar" not in repr(request) and "Withheld" in repr(request)
    assert "Zanzibar" not in repr(desk.ledger.threads.messages(thread))
    assert "Zanzibar" not in repr(desk.ledger.threads.get(thread))


def texts(request):
    return ["withheld" if "Withheld" in m.text else m.text for m in request if m.text]


@pytest.mark.parametrize("sync", [False, True])
def test_a_result_and_all_replies_after_it_give_way_to_notices(desk, sync):
    agent = desk.agent(reader(sync), desk.effect("mail"))
    desk.start(agent, use("read", doc="7"), text="Before", run_id="r0")
    desk.start(agent, use("read"), text="Read it")
    desk.start(agent, use("mail", what="Zanzibar"), text="Mail it", run_id="r2")
    assert SECRET in repr(desk.requests[-1])
    assert revoke(desk).runs == 2
    desk.start(agent, use("read", doc="8"), text="After", run_id="r3")
    completed(desk.start(agent, text="Last", run_id="r4"))
    assert_withheld(desk)
    seven, eight = (f"Nothing much is in document {n}." for n in (7, 8))
    expected = [
        *["Before", seven, f"Finished. {seven}"],
        *["Read it", "withheld", "withheld"],
        *["Mail it", "receipt for mail", "withheld"],
        *["After", eight, f"Finished. {eight}", "Last"],
    ]
    assert texts(m for m in desk.requests[-1] if m.role != "system") == expected
    messages = [m for m in desk.ledger.threads.messages("t1") if m.role != "system"]
    assert texts(messages) == [*expected, "Finished."]
    assert sum(message.withheld for message in messages) == 4
    for run in ("r1", "r2"):
        events = list(desk.ledger.runs.events(run))
        assert "Zanzibar" not in repr(events) and "Withheld" in page(events)[0]


def test_it_holds_for_one_user_of_one_tenant_unless_none_is_named(desk):
    agent = desk.agent(reader())
    desk.start(agent, use("read"), text="Read it")
    revoke(desk, "bob")
    desk.ledger.scoped("acme").revoke("doc:42", user="ann")
    desk.ledger.revoke("doc:4", user="ann")
    desk.start(agent, text="Again", run_id="r2")
    assert "Withheld" not in repr(desk.requests[-1])
    revoke(desk, None)
    desk.start(agent, text="Last", run_id="r3")
    assert_withheld(desk)


@pytest.mark.parametrize("forked", ["before", "after"])
def test_it_holds_for_a_fork_whose_source_is_gone(desk, forked):
    agent, threads = desk.agent(reader()), desk.ledger.threads
    desk.start(agent, use("read"), text="Read it")
    desk.start(agent, text="Thanks", run_id="r2")
    at = next(message.id for message in threads.messages("t1") if message.text == "Thanks")
    steps = [lambda: threads.fork("t1", at=at, to="t2"), lambda: revoke(desk)]
    for step in steps if forked == "before" else reversed(steps):
        step()
    threads.delete("t1")
    completed(desk.start(agent, text="Edited", run_id="r3", thread="t2"))
    assert_withheld(desk, "t2")
    assert threads.get("t2").preview == "Finished."


@pytest.mark.parametrize("gated", [True, False])
def test_it_holds_for_a_run_that_was_waiting(desk, gated):
    tool = desk.sender("mail") if gated else desk.effect("mail", approval=True)
    agent = desk.agent(reader(), tool, gated=["mail"] * gated)
    waiting = desk.start(agent, use("read"), use("mail", what="Zanzibar"))
    revoke(desk)
    assert "Zanzibar" not in completed(desk.agree(agent, waiting)).text
    assert_withheld(desk)
    assert (desk.sent, desk.heard()[1]) == (["mail Zanzibar"], "receipt for mail")


def test_it_holds_from_the_next_request_of_a_run_that_is_running(desk):
    async def look() -> str:
        await desk.ledger.revoke.aio("doc:42", user="ann")
        return "looked"

    completed(desk.start(desk.agent(reader(), named("look", look)), use("read"), use("look")))
    assert_withheld(desk)


def test_it_reaches_an_agent_inside_a_tool_and_that_tools_result(desk):
    inner = desk.blueprint(reader(), desk.effect("mail", approval=True), name="expert")
    desk.script("Check", use("read"), use("mail"))
    agent = desk.agent(agents=[inner])
    waiting = desk.start(agent, use("expert", request="Check"))
    asked = len(desk.requests)
    revoke(desk)
    completed(desk.agree(agent, waiting))
    assert_withheld(desk)
    assert "Zanzibar" not in repr(desk.requests[asked:])
    assert "receipt for mail" in repr(desk.requests[asked])


def test_a_source_that_a_later_run_reads_again_is_shown_although_call_ids_repeat(desk):
    async def model(shown):
        desk.requests.append(tuple(shown))
        if shown[-1].role == "user":
            return Message("model", calls=(Call("call_0", "read", {}),))
        return Message("model", "Done.")

    agent = desk.agent(reader(), model=model)
    completed(desk.start(agent))
    revoke(desk)
    completed(desk.start(agent, run_id="r2"))
    *earlier, latest = texts(desk.requests[-1])
    assert latest == SECRET and SECRET not in earlier and "Done." not in earlier
    revoke(desk)
    assert "Zanzibar" not in repr(desk.ledger.threads.messages("t1"))


def test_memories_give_way_too_and_so_does_what_another_thread_has_recalled(desk):
    agent, memory = desk.agent(reader(), memory=True), desk.ledger.memory
    desk.start(agent, use("store_memory", text="Ann likes tea"), text="Before", run_id="r0")
    desk.start(agent, use("read"), use("store_memory", text="Zanzibar merger in May"))
    recall = use("recall_memories", query="merger")
    desk.start(agent, recall, text="Recall", run_id="r2", thread="t2")
    assert "Zanzibar" in desk.heard()[0]
    desk.ledger.threads.delete("t1")
    assert revoke(desk).memories == 1
    assert texts(memory.list(user="ann")) == ["Ann likes tea", "withheld"]
    completed(desk.start(agent, text="Again", run_id="r3", thread="t2"))
    assert_withheld(desk, "t2")
    completed(desk.start(agent, recall, text="Recall", run_id="r4", thread="t3"))
    assert "Zanzibar" not in repr(desk.requests[-1])


def test_what_a_waiting_run_remembers_after_the_revocation_gives_way(desk):
    async def note(what: str) -> str:
        await current_run().ask.aio("Keep it?")
        await desk.ledger.memory.remember.aio(what)
        return "noted"

    agent = desk.agent(reader(), named("note", note))
    waiting = desk.start(agent, use("read"), use("note", what="Zanzibar"))
    revoke(desk)
    completed(desk.agree(agent, waiting))
    assert texts(desk.ledger.memory.list(user="ann")) == ["withheld"]


@pytest.mark.parametrize("through", ["child", "intent"])
def test_a_result_that_another_run_has_read_is_withheld(desk, through):
    async def fetch() -> str:
        return (await child.run()).text

    child = desk.ledger.job(name="child")(reader())
    tool = named("read", fetch) if through == "child" else desk.ledger.effect(reader(), intent="42")
    agent = desk.agent(tool)
    desk.start(agent, use("read"), run_id="r0", thread="t0")
    desk.start(agent, use("read"))
    revoke(desk)
    completed(desk.start(agent, text="Again", run_id="r2"))
    assert_withheld(desk)


def test_it_holds_once_the_runs_have_been_pruned(desk):
    agent = desk.agent(reader())
    desk.start(agent, use("read"))
    agent.enqueue_sync(desk.script("Again").text, thread="t1", user="ann", run_id="r2")
    assert desk.ledger.prune(older_than=0).runs == 1
    revoke(desk)
    completed(desk.resume(agent, "r2"))
    assert_withheld(desk)


async def test_it_holds_for_what_an_application_puts_back_after_clearing_a_session(ledger):
    from outlive_openai_agents import OutliveSession

    desk, session = Desk("openai-agents", ledger), OutliveSession("t1", ledger)
    agent = desk.agent(reader())
    await asyncio.to_thread(desk.start, agent, use("read"))
    items = await session.get_items()
    await session.clear_session()
    assert places_of(ledger, "The merger") == set()
    await session.add_items(items)
    revoke(desk)
    completed(await asyncio.to_thread(desk.start, agent, text="Again", run_id="r2"))
    assert_withheld(desk)

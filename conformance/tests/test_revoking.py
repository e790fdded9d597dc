"""`cite` and `revoke`, on every adapter."""

import asyncio
import itertools

import pytest
from desk import Desk, completed, named, use
from reading import page, places_of, rows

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


def assert_withheld_from_the_next_turn(desk, agent):
    revoke(desk)
    completed(desk.start(agent, text="Again", run_id="again"))
    assert_withheld(desk)


def test_a_run_that_recalls_its_own_memory_has_cited_its_source_again(desk):
    agent = desk.agent(reader(), memory=True)
    store, recall = use("store_memory", text="Zanzibar soon"), use("recall_memories", query="soon")
    completed(desk.start(agent, use("read"), store, recall))
    assert_withheld_from_the_next_turn(desk, agent)


def test_so_has_one_that_is_given_its_own_intents_result_however_short(desk):
    async def read() -> str:
        await current_run().cite.aio("doc:42")
        return "Zanzibar"

    agent = desk.agent(desk.ledger.effect(named("read", read), intent="42"))
    completed(desk.start(agent, use("read"), use("read")))
    assert_withheld_from_the_next_turn(desk, agent)


@pytest.mark.parametrize("kind", ["inner", "child"])
def test_the_answer_of_an_agent_that_is_asked_after_the_citation_is_withheld(desk, kind):
    async def model(shown):
        return Message("model", "Zanzibar")

    async def ask(request: str) -> str:
        return (await child.run(request)).text

    expert = desk.blueprint(name="expert", model=model)
    if kind == "child":
        child = desk.harness.durable(expert, desk.ledger)
        agent = desk.agent(reader(), named("expert", ask))
    else:
        agent = desk.agent(reader(), agents=[expert])
    completed(desk.start(agent, use("read"), use("expert", request="Shorten it")))
    assert_withheld_from_the_next_turn(desk, agent)


@pytest.mark.parametrize("told", ["before", "after"])
@pytest.mark.parametrize("through", ["conflict", "closing"])
def test_what_outlive_tells_a_model_of_an_effect_quotes_nothing_revoked(desk, through, told):
    raises = TimeoutError() if through == "closing" else None
    agent = desk.agent(reader(), desk.effect("mail", intent="once", raises=raises))
    thread = "t1" if through == "closing" else "t0"
    desk.start(agent, use("read"), use("mail", what="Zanzibar"), thread=thread)
    if told == "after":
        revoke(desk)
    rounds = [use("mail", what="Other")] if through == "conflict" else []
    completed(desk.start(agent, *rounds, text="Next", run_id="r2"))
    assert ("Zanzibar" in desk.heard()[-1]) == (told == "before")
    revoke(desk)
    completed(desk.start(agent, text="Again", run_id="again"))
    assert "Zanzibar" not in repr([desk.requests[-1], desk.ledger.threads.messages("t1")])
    assert desk.sent == ["mail Zanzibar"]


def test_an_effect_that_outlives_its_run_keeps_that_runs_citations(ledger):
    desk, read = Desk("pydantic-ai", ledger), ledger.effect(reader(sync=True), intent="42")
    ledger.job(name="job")(lambda: read()).run_sync(user="ann", run_id="r0")
    agent = desk.agent(read, desk.effect("mail", approval=True))
    desk.start(agent, use("read"), use("mail"), text="Waits", run_id="r2", thread="t2")
    assert ledger.prune(older_than=0).runs == 1
    completed(desk.start(agent, use("read")))
    assert_withheld_from_the_next_turn(desk, agent)


def test_a_chain_of_memories_costs_an_entry_a_link_and_is_withheld_to_its_end(ledger):
    desk, sizes = Desk("pydantic-ai", ledger), []
    agent = desk.agent(reader(), memory=True)
    for n in range(42, 50):
        recall = use("recall_memories", query=f"n{n - 1}")
        rounds = recall, use("read", doc=str(n)), use("store_memory", text=f"n{n}")
        completed(desk.start(agent, *rounds, text=f"Q{n}", run_id=f"r{n}", thread=f"t{n}"))
        sizes.append(len(rows(ledger, "outlive_citations")))
    assert len({after - before for before, after in itertools.pairwise(sizes)}) == 1
    ledger.threads.delete("t45")
    assert revoke(desk).memories == 8


async def test_a_fresh_conversation_in_a_cleared_session_is_not_withheld(ledger):
    from outlive_openai_agents import OutliveSession

    desk = Desk("openai-agents", ledger)
    agent = desk.agent(reader())
    await asyncio.to_thread(desk.start, agent, use("read"))
    await OutliveSession("t1", ledger).clear_session()
    await asyncio.to_thread(desk.start, agent, text="Fresh", run_id="r2")
    revoke(desk)
    assert texts(ledger.threads.messages("t1")) == ["Fresh", "Finished."]


@pytest.mark.parametrize("in_a_job", [True, False])
def test_of_sessions_in_adks_memory_only_the_citing_agents_turns_give_way(ledger, in_a_job):
    from google.adk.events import Event
    from google.genai.types import UserContent

    from outlive_adk import OutliveMemoryService, OutliveSessionService

    async def take_in():
        sessions, where = OutliveSessionService(ledger), {"app_name": "clerk", "session_id": "t1"}
        bobs = await sessions.create_session(user_id="bob", **where)
        await sessions.append_event(bobs, Event(author="clerk", content=UserContent("Tea")))
        for session in (bobs, await sessions.get_session(user_id="ann", **where)):
            await OutliveMemoryService(ledger, space="default").add_session_to_memory(session)

    desk = Desk("adk", ledger)
    completed(desk.start(desk.agent(reader()), use("read")))
    ledger.job(name="nightly")(take_in).run_sync() if in_a_job else asyncio.run(take_in())
    revoke(desk)
    assert texts(ledger.memory.list(user="ann")) == ["Go", "withheld"]
    assert texts(ledger.memory.list(user="bob")) == ["Tea"]
    ledger.threads.delete("t1", user="ann")
    assert "outlive_citations.about" not in places_of(ledger, "The merger")

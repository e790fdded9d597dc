"""`remember_thread` and the tool that forgets, on every adapter."""

import asyncio
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from desk import Desk, completed, failed, use

from outlive import Ledger, NotFound, UsageError, current_run
from outlive.adapter.memory import Library, MemoryTools
from outlive.memory import threads

pytestmark = pytest.mark.slow

SECRET = "The merger with Zanzibar closes in May."


def texts(ledger, user="ann"):
    found = ledger.memory.list(user=user)
    return ["withheld" if "Withheld" in memory.text else memory.text for memory in found]


def forget(ledger, text):
    (memory,) = (one for one in ledger.memory.list(user="ann") if one.text == text)
    assert ledger.memory.forget(memory.id)


async def read() -> str:
    """Read the document."""
    await current_run().cite.aio("doc:42")
    return SECRET


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": one} for n, one in enumerate(texts)]


def session_with(ledger, *texts):
    from outlive_openai_agents import OutliveSession

    session = OutliveSession("t1", ledger)
    asyncio.run(session.add_items(said(*texts)))
    return session


def test_each_message_is_remembered_once_as_its_thread_grows_and_forks(desk):
    agent, ledger, remember = (
        desk.agent(desk.sender("mail")),
        desk.ledger,
        desk.ledger.memory.remember_thread,
    )
    completed(desk.start(agent, use("mail"), text="Which airline?"))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(remember, ["t1"] * 3))
    assert texts(ledger) == ["Which airline?", "Finished. receipt for mail"]
    found = ledger.memory.recall("airline", user="ann")
    assert [(m.text, m.thread) for m in found] == [(text, "t1") for text in texts(ledger)]

    forget(ledger, "Finished. receipt for mail")
    for run_id in ("r2", "r3"):
        completed(desk.start(agent, text="Again", run_id=run_id))
    ledger.threads.fork("t1", to="t2")
    completed(desk.start(agent, text="Forked", run_id="r4", thread="t2"))
    for thread in ("t2", "t1", "t2"):
        asyncio.run(remember.aio(thread))
    assert texts(ledger) == ["Which airline?", *["Again", "Finished."] * 2, "Forked", "Finished."]

    with pytest.raises(NotFound):
        remember("t1", user="bob")
    with pytest.raises(NotFound):
        ledger.scoped("acme").memory.remember_thread("t1")
    with pytest.raises(NotFound):
        ledger.job(name="nosy")(lambda: remember("t1")).run_sync(user="bob").raise_for_status()
    assert texts(ledger, "bob") == []


def test_a_revocation_reaches_what_was_remembered_and_keeps_out_what_was_not(desk, url):
    agent, ledger, shown = desk.agent(read), desk.ledger, []
    completed(desk.start(agent, use("read"), text="Read the document"))
    ledger.memory.remember_thread("t1")
    completed(desk.start(agent, use("read"), text="The document again", run_id="r2"))
    assert SECRET in texts(ledger)[1]
    ledger.revoke("doc:42", user="ann")
    completed(desk.start(agent, text="Last", run_id="r3"))
    ledger.memory.remember_thread("t1")
    asked = ["Read the document", "The document again", "Last"]
    assert texts(ledger) == [asked[0], "withheld", *asked[1:], "Finished."]
    with Ledger(url, rerank=lambda _, given: shown.extend(given) or [0] * len(given)) as ranking:
        ranking.memory.recall("document Zanzibar", user="ann")
    assert sorted(text.partition(". ")[2] for text in shown) == sorted([*asked, "Finished."])


@pytest.mark.parametrize("erases", [False, True])
def test_a_revocation_or_erasure_just_after_the_thread_was_read_holds(ledger, erases, monkeypatch):
    desk, stock = Desk("openai-agents", ledger), threads.read
    completed(desk.start(agent := desk.agent(read), use("read")))

    def overtaken(*args):
        conversation = yield from stock(*args)
        monkeypatch.undo()
        if erases:
            ledger.erase(user="ann")
        else:
            ledger.revoke("doc:42", user="ann")
            completed(desk.start(agent, text="Next", run_id="r2"))
        return conversation

    monkeypatch.setattr(threads, "read", overtaken)
    if erases:
        with pytest.raises(NotFound, match="has been deleted"):
            ledger.memory.remember_thread("t1")
    else:
        ledger.memory.remember_thread("t1")
    assert texts(ledger) == ([] if erases else ["Go", "Next", "Finished."])


def test_a_revocation_reaches_a_remembered_summary_in_the_users_name(ledger):
    desk = Desk("openai-agents", ledger)
    completed(desk.start(desk.agent(read), use("read")))
    session_with(ledger, f"So far: {SECRET}")
    ledger.memory.remember_thread("t1")
    ledger.revoke("doc:42", user="ann")
    assert texts(ledger) == ["Go", "withheld", "withheld"]


def test_a_replay_gets_past_a_thread_that_was_remembered_and_then_deleted(ledger):
    desk, attempts = Desk("openai-agents", ledger), []
    completed(desk.start(desk.agent(), text="One"))

    @ledger.job
    def archive(thread):
        ledger.memory.remember_thread(thread)
        attempts.append(thread)
        if len(attempts) == 1:
            ledger.threads.delete(thread)
            raise ConnectionError

    with pytest.raises(ConnectionError):
        archive.run_sync("t1", run_id="j1")
    completed(archive.resume_sync("j1"))
    assert texts(ledger) == ["One", "Finished."]
    with pytest.raises(NotFound):
        archive.run_sync("t1", run_id="j2")


def test_rewritten_history_adds_only_what_is_new(ledger):
    session, when = (
        session_with(ledger, "One", "First", "Two", "Second"),
        datetime(2023, 5, 8, tzinfo=UTC),
    )
    with pytest.raises(UsageError, match="pass user="):
        ledger.memory.remember_thread("t1")
    with pytest.raises(UsageError, match="happened_at must be a datetime"):
        ledger.memory.remember_thread("t1", user="ann", happened_at="May")
    ledger.memory.remember_thread("t1", user="ann", happened_at=when)
    asyncio.run(session.pop_item())
    asyncio.run(session.add_items(said("Two", "Regenerated")[1:]))
    ledger.memory.remember_thread("t1", user="ann")
    asyncio.run(session.clear_session())
    asyncio.run(session.add_items(said("Two", "Regenerated", "Three")))
    ledger.memory.remember_thread("t1", user="ann")
    assert texts(ledger) == ["One", "First", "Two", "Second", "Regenerated", "Three"]
    assert [m.happened_at == when for m in ledger.memory.list(user="ann")] == [True] * 4 + [
        False
    ] * 2


def test_a_call_that_was_killed_is_finished_by_the_next(ledger, url):
    desk = Desk("agent-framework", ledger)
    completed(desk.start(desk.agent(), text="One"))
    dying = (
        "import os, sys, outlive\n"
        "ledger = outlive.Ledger(sys.argv[1], embed=lambda texts: os.kill(os.getpid(), 9))\n"
        "ledger.memory.remember_thread('t1')"
    )
    assert subprocess.run([sys.executable, "-c", dying, url]).returncode == -signal.SIGKILL
    with Ledger(url, embed=lambda given: [[1, len(text)] for text in given]) as again:
        assert again.memory.unembedded() == 2
        again.memory.remember_thread("t1", user="ann")
        assert (texts(again), again.memory.unembedded()) == (["One", "Finished."], 0)


@pytest.mark.parametrize("adk_first", [True, False])
def test_adks_own_way_and_this_one_store_the_same_memories(ledger, adk_first):
    from google.adk.events import Event, EventActions

    from outlive_adk import OutliveMemoryService, OutliveSessionService

    desk, sessions = Desk("adk", ledger), OutliveSessionService(ledger)

    def load(thread):
        return asyncio.run(sessions.get_session(app_name="clerk", user_id="ann", session_id=thread))

    def as_adk(thread):
        service = OutliveMemoryService(ledger, space="default")
        asyncio.run(service.add_session_to_memory(load(thread)))

    first, second = (as_adk, ledger.memory.remember_thread)[:: 1 if adk_first else -1]
    completed(desk.start(agent := desk.agent(), text="One"))
    first("t1")
    forget(ledger, "Finished.")
    ledger.threads.fork("t1", to="t2")
    completed(desk.start(agent, text="Two", run_id="r2", thread="t2"))
    for way, thread in [(second, "t1"), (first, "t2"), (second, "t2")]:
        way(thread)
    assert texts(ledger) == ["One", "Two", "Finished."]
    fork = load("t2")
    rewind = EventActions(rewind_before_invocation_id=fork.events[-1].invocation_id)
    asyncio.run(sessions.append_event(fork, Event(author="user", actions=rewind)))
    second("t2")
    assert texts(ledger) == ["One"]


async def test_of_two_users_sessions_with_one_id_each_is_its_own_users(ledger):
    from google.adk.apps import App
    from google.adk.runners import Runner
    from google.genai.types import UserContent

    from outlive_adk import OutlivePlugin, OutliveSessionService
    from outlive_conformance.harnesses.adk import _agent

    desk, remember = Desk("adk", ledger), ledger.memory.remember_thread.aio
    plugins = [OutlivePlugin(ledger, runs=True)]
    app = App(name="shop", root_agent=_agent(desk.blueprint()), plugins=plugins)
    runner = Runner(
        app=app, session_service=OutliveSessionService(ledger), auto_create_session=True
    )
    for user in ("bob", "ann"):
        message = UserContent(desk.script(f"I am {user}").text)
        async for _ in runner.run_async(user_id=user, session_id="t1", new_message=message):
            pass
    with pytest.raises(UsageError, match="Several users"):
        await remember("t1")
    await ledger.threads.fork.aio("t1", to="t2", user="ann")
    for thread, user in [("t1", "ann"), ("t2", None), ("t1", "bob")]:
        await remember(thread, user=user)
    for user in ("bob", "ann"):
        assert texts(ledger, user) == [f"I am {user}", "Finished."]
    forget(ledger, "I am ann")
    await ledger.threads.delete.aio("t1", user="ann")
    await remember("t2")
    assert texts(ledger) == ["Finished."]


def test_what_agent_frameworks_provider_has_remembered_is_not_remembered_again(ledger):
    from agent_framework import AgentSession, Message, SessionContext

    from outlive_agent_framework import OutliveMemoryProvider

    desk = Desk("agent-framework", ledger)
    completed(desk.start(desk.agent(), text="One"))
    context = SessionContext(session_id="t1", input_messages=[Message("user", ["One"])])
    provider = OutliveMemoryProvider(ledger, user="ann")
    asyncio.run(provider.after_run(agent=None, session=AgentSession(), context=context, state={}))
    assert texts(ledger) == ["One"]
    ledger.memory.remember_thread("t1")
    assert texts(ledger) == ["One", "Finished."]


async def test_neither_a_message_in_parts_nor_what_the_provider_recalled_is_stored_again(ledger):
    from agent_framework import AgentSession, Message, SessionContext

    from outlive_agent_framework import OutliveHistoryProvider, OutliveMemoryProvider

    ledger.memory.remember("The PIN is 1234", user="ann")
    context = SessionContext(session_id="t1", input_messages=[Message("user", ["Which", "PIN?"])])
    given = {"agent": None, "session": AgentSession(), "context": context, "state": {}}
    provider = OutliveMemoryProvider(ledger, user="ann")
    await provider.before_run(**given)
    await provider.after_run(**given)
    await OutliveHistoryProvider(ledger, user="ann", store_context_messages=True).after_run(**given)
    forget(ledger, "The PIN is 1234")
    await ledger.memory.remember_thread.aio("t1")
    assert texts(ledger) == ["Which PIN?"]


# The tool


@pytest.fixture
def forgetful(desk, monkeypatch):
    adapter = importlib.import_module(f"outlive_{desk.framework.replace('-', '_')}")
    assert len(adapter.memory_tools) == len(adapter.memory_tools()) == 2
    monkeypatch.setattr(adapter, "memory_tools", adapter.memory_tools(forget=True))
    return desk.agent(memory=True, strict=True, tool_errors="raise")


def test_the_model_forgets_and_corrects_its_users_memories_alone(desk, forgetful):
    memory = desk.ledger.memory
    completed(desk.start(forgetful, text="I am 30", run_id="r0", thread="t0"))
    memory.remember_thread("t0")
    turn = memory.list(user="ann")[0]
    unnamed = memory.remember("Drinks tea", user="ann")
    memory.remember("Lives in Oslo", user="ann", ref="home", category="fact", importance=0.9)
    bobs = memory.remember("Lives in Bonn", user="bob", ref="home")
    elsewhere = memory.remember("Works late", user="ann", space="work")
    calls = [
        use("recall_memories", query="tea"),
        use("forget_memory", ref=unnamed.id, correction=""),
        use("forget_memory", ref="home", correction="Lives in Rome"),
        use("forget_memory", ref=turn.ref, correction="Is 31"),
        *[use("forget_memory", ref=ref, correction="Wrong") for ref in (bobs.id, elsewhere.id, "")],
    ]
    completed(desk.start(forgetful, *calls))
    recalled, forgotten, corrected, moved, *refused = desk.heard()
    assert f"Drinks tea (ref: {unnamed.id}, " in recalled
    assert "Forgotten." in forgotten and "Corrected, as home." in corrected
    assert f"Corrected, as {memory.list(user='ann')[-1].ref}." in moved
    assert ["no memory has the ref" in one for one in refused] == [True] * 3
    memory.remember_thread("t0")
    assert texts(desk.ledger) == ["Finished.", "Lives in Rome", "Is 31"]
    home = memory.get(ref="home", user="ann")
    assert (home.category, home.importance, home.version, home.run_id) == ("fact", 0.9, 2, "r1")
    assert (memory.get(bobs.id), memory.get(elsewhere.id)) == (bobs, elsewhere)
    assert desk.effect_names() == []


def test_a_call_whose_result_was_lost_changes_nothing_when_it_is_made_again(
    desk, forgetful, monkeypatch
):
    memory, stock, made = desk.ledger.memory, Library.correct, []

    def cut_short(*args):
        made.append((yield from stock(*args)))
        if len(made) % 2:
            raise UsageError("No adapter makes a result of this, so none is recorded.")
        return made[-1]

    monkeypatch.setattr(Library, "correct", cut_short)
    changes = {"a": "", "b": "Corrected", "absent": ""}
    for ref in "ab":
        memory.remember("Old", user="ann", ref=ref)
    run = desk.start(
        forgetful, *[use("forget_memory", ref=r, correction=c) for r, c in changes.items()]
    )
    for ref in changes:
        failed(run)
        memory.remember("Written since", user="ann", ref=ref)
        run = desk.resume(forgetful)
    completed(run)
    assert texts(desk.ledger) == ["Written since"] * 3
    assert len(made) == 6 and made[::2] == made[1::2]


@pytest.mark.parametrize("correction", ["", "Corrected"])
def test_a_call_that_was_killed_after_its_commit_does_not_act_again(
    desk, forgetful, url, correction
):
    memory, stock = desk.ledger.memory, Library.correct
    memory.remember("Old", user="ann", ref="a")
    call = use("forget_memory", ref="a", correction=correction)

    def fatal(*args):
        yield from stock(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    def doomed():
        Library.correct = fatal
        own = Desk(desk.framework, Ledger(url, lease=1))
        own.start(own.agent(memory=True, strict=True, tool_errors="raise"), call)

    child = multiprocessing.get_context("fork").Process(target=doomed)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert texts(desk.ledger) == ([correction] if correction else [])
    memory.remember("Written since", user="ann", ref="a")
    desk.script("Go", call)
    completed(desk.resume(forgetful))
    assert texts(desk.ledger) == ["Written since"]
    assert ("Corrected, as a." if correction else "Forgotten.") in desk.heard()[0]


def test_an_adapter_without_the_tool_says_so():
    with pytest.raises(UsageError, match="no forget_memory tool"):
        MemoryTools(lambda toolkit: [toolkit.store, toolkit.recall])(forget=True)

"""A user has every kind of record, through every adapter. After `erase`, no byte names them."""

import subprocess
from datetime import UTC, datetime
from pathlib import Path

import agent_framework as af
import pytest
from a2a.auth.user import User
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.context import ServerCallContext
from a2a.types import a2a_pb2
from google.adk.events import Event
from google.genai import types
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai.messages import ModelRequest
from released_agents import Shop

from outlive import Budget, Ledger, Limit, current_run
from outlive.a2a import OutliveTaskStore
from outlive.base import flow
from outlive.base.names import user_key
from outlive.db import payloads
from outlive.db.declared import metadata
from outlive_adk import OutliveArtifactService, OutliveMemoryService, OutliveSessionService
from outlive_agent_framework import (
    OutliveCheckpointStorage,
    OutliveHistoryProvider,
    OutliveSessionStore,
)
from outlive_langgraph import OutliveSaver, OutliveStore
from outlive_openai_agents import OutliveSession
from outlive_pydantic_ai import OutliveHistory

pytestmark = pytest.mark.slow

# Every text and every id that the user or their application chooses starts with this.
HER = "zelda"


def her(what):
    return f"{HER}-{what}"


async def fill_runs(ledger):
    @ledger.effect(intent="book:{trip}", undo=lambda effect: her("undone"))
    def book(trip):
        return her("booked")

    @ledger.effect(intent="mail:{to}")
    def mail(to):
        raise TimeoutError(her("error"))

    @ledger.job
    def child(text):
        return book(text)

    @ledger.job(
        limits=[Limit(running=2, per="user"), Limit(starts=9, every=60, per="user")],
        budget=Budget(tokens=9),
    )
    def work(text):
        run = current_run()
        run.plan.set(her("plan"), [her("plan-step")])
        run.cite(her("source"))
        run.step(her("step"), lambda: her("looked"))
        ledger.memory.remember(her("learned"))
        ledger.usage.charge("seat", "1.00")
        run.start(child, text, name=her("child")).result()
        run.start(child, text + "-detached", detached=True)
        return run.ask(her("question"))

    @ledger.job
    def stuck(text):
        mail(text)

    @ledger.job
    def fail(text):
        raise ValueError(text)

    @ledger.on("wait.opened", "wait.closed", "effect.unknown", "run.ended")
    def tell(notice):
        return current_run().step("told", lambda: repr(notice))

    for name in ("answered", "open"):
        ids = {"run_id": her(name), "thread": her(f"{name}-thread"), "user": HER}
        await work.run(her(name), data=her("data"), **ids)
    ledger.waits.answer(ledger.runs.get(her("answered")).waits[0], her("answer"), by=HER)
    assert (await work.resume(her("answered"))).status == "completed"
    await stuck.run(her("address"), user=HER)
    await fail.enqueue(her("failure"), user=HER)
    await fail.enqueue(her("later"), user=HER, delay=3600)
    await fail.schedule(
        her("input"), name=her("once"), at=datetime(2020, 1, 1, tzinfo=UTC), user=HER
    )
    await fail.schedule(her("input"), name=her("hourly"), every=3600, user=HER)
    await ledger.worker(work, child, fail, poll=0.01).run(until_idle=True)
    await ledger.runs.undo.aio(her("answered"), by=HER)
    ledger.revoke(her("source"), user=HER, by=HER)
    ledger.usage.charge("seat", "9.99", key=her("charge"), user=HER)
    await ledger.worker(work, child, fail, poll=0.01).run(until_idle=True)


async def fill_agents(ledger):
    for framework, agent in Shop(ledger).agents.items():
        thread = her(framework)
        run = await agent.run(her("message"), thread=thread, user=HER)
        ledger.waits.approve(*run.waits, by=HER)
        assert (await agent.resume(run.id)).status == "completed"
        await ledger.threads.fork.aio(thread, to=f"{thread}-fork")
        await agent.enqueue(her("next"), thread=f"{thread}-fork", user=HER, delay=3600)


class Her(User):
    is_authenticated, user_name = True, HER


async def fill_stores(ledger):
    for text in ("earlier", "memory"):
        ledger.memory.remember(her(text), user=HER, ref=her("ref"), category=her("category"))
    ledger.memory.remember_many([her("batch")], user=HER, key=her("key"), thread=her("thread"))
    task = new_task_from_user_message(new_text_message(her("task"), role=a2a_pb2.Role.ROLE_USER))
    await OutliveTaskStore(ledger).save(task, ServerCallContext(user=Her()))

    sessions, whose = OutliveSessionService(ledger), {"app_name": "app", "user_id": HER}
    state = {"user:u": her("user-state"), her("name"): her("state")}
    session = await sessions.create_session(**whose, session_id=her("session"), state=state)
    await sessions.append_event(
        session, Event(author="user", content=types.UserContent(her("event")))
    )
    await OutliveMemoryService(ledger).add_session_to_memory(session)
    for id, name in [(session.id, her("file")), (None, "user:avatar"), (her("no-session"), "f")]:
        await OutliveArtifactService(ledger).save_artifact(
            **whose, session_id=id, filename=name, artifact=types.Part(text=her("content"))
        )

    item = {"role": "user", "content": her("item")}
    await OutliveSession(her("items"), ledger, user=HER).add_items([item])
    prompt = ModelRequest.user_text_prompt(her("prompt"))
    await OutliveHistory(her("history"), ledger, user=HER).add([prompt])

    saver, graph = OutliveSaver(ledger), StateGraph(MessagesState)
    graph.add_node("reply", lambda _: {"messages": [AIMessage(her("reply"))]})
    graph.add_edge(START, "reply").compile(checkpointer=saver).invoke(
        {"messages": [HumanMessage(her("graph"))]},
        {"configurable": {"thread_id": her("graph"), "user_id": HER}},
    )
    saver.copy_thread(her("graph"), her("copy"))
    store = OutliveStore(ledger, user_namespaces=[("users", "{user}")])
    for namespace in [("memories", HER), ("memories", HER, "a", "b"), ("users", HER, "notes")]:
        store.put(namespace, her("key"), {"text": her("value")})

    message = af.Message("user", [her("provided")])
    await OutliveHistoryProvider(ledger, user=HER).save_messages(her("af"), [message])
    snapshot = af.AgentSession(session_id=her("snapshot"))
    snapshot.state["note"] = her("note")
    await OutliveSessionStore(ledger, user=HER).set(her("snapshot"), snapshot)
    checkpoint = af.WorkflowCheckpoint(her("workflow"), "graph", state={"k": her("state") * 99})
    await OutliveCheckpointStorage(ledger, user=HER).save(checkpoint)


def columns_that_name_her(ledger):
    wanted = HER.encode(), user_key(ledger.tenant, HER)

    def search(tx):
        return {
            f"{table.name}.{column}"
            for table in metadata.sorted_tables
            for row in tx.find(table)
            for column, value in zip(table.c.keys(), row, strict=True)
            if any(
                one in (value if isinstance(value, bytes) else str(value).encode())
                for one in wanted
            )
        }

    return {
        found
        for shard in flow.run(ledger._store.shards())
        for found in flow.run(shard.read(search))
    }


def tables_with_content(ledger):
    """Content that is compressed or encoded would escape the search, so none may be left at all."""

    def search(tx):
        return {
            table.name
            for table in metadata.sorted_tables
            for row in tx.find(table)
            if "shelf" in table.info or any(getattr(row, c.name) for c in payloads.columns(table))
        }

    return flow.run(ledger._store.read(search))


async def test_nothing_of_an_erased_user_is_left(url):
    ledger = Ledger(url, embed=lambda texts: [[1.0, len(text)] for text in texts])
    with ledger:
        for fill in (fill_runs, fill_agents, fill_stores):
            await fill(ledger)
        assert len(columns_that_name_her(ledger)) > 50
        with Ledger(url) as without_the_code:
            without_the_code.erase(user=HER)
        assert (columns_that_name_her(ledger), tables_with_content(ledger)) == (set(), set())
        if url.startswith("sqlite"):
            folder = Path(url.removeprefix("sqlite:///")).parent
            files = [file for file in folder.rglob("*") if file.is_file()]
            # Another process reads them: closing a file here would drop this one's locks on it.
            stored = subprocess.run(["cat", *files], capture_output=True, check=True).stdout
            assert HER.encode() not in stored

"""Fills a ledger with every kind of record, each marked, and reads the marks back."""

import base64
import contextlib
import re
import zlib
from datetime import UTC, datetime
from typing import Annotated

import agent_framework as af
import pytest
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.context import ServerCallContext
from a2a.types import a2a_pb2
from google.adk.events import Event, EventActions
from google.genai import types
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import Field
from sqlalchemy import func, select

from outlive import Applied, CurrentRun, Message, OutcomeUnknown, current_run
from outlive.a2a import OutliveTaskStore
from outlive.adapter import Attempt, Items, Replay
from outlive.base import flow
from outlive.db import payloads
from outlive.db.declared import metadata
from outlive.memory.tables import vectors
from outlive.runs import tables
from outlive.testing import stand_ins
from outlive_adk import OutliveArtifactService, OutliveMemoryService, OutliveSessionService
from outlive_agent_framework import (
    OutliveCheckpointStorage,
    OutliveHistoryProvider,
    OutliveSessionStore,
)
from outlive_langgraph import OutliveSaver, OutliveStore
from outlive_langgraph.private import TranscriptEntry, TranscriptWrite
from outlive_openai_agents import OutliveSession

MARKER = re.compile(rb"XQ_[a-z_]+_QX")
ANN = {"app_name": "app", "user_id": "ann"}
FILE = {**ANN, "session_id": "s", "filename": "XQ_file_name_QX"}


class Markers(set):
    def __call__(self, name):
        self.add(marker := f"XQ_{name}_QX")
        return marker


async def fill_core(ledger, mark):
    @ledger.effect(intent="refund:{order}", approval=True)
    def refund(order, note: Annotated[str, Field(description=mark("terms"))]):
        return mark("effect_result")

    @ledger.effect(intent="mail:{to}")
    def mail(to):
        raise TimeoutError(mark("effect_error"))

    @ledger.job
    def work(order):
        run = current_run()
        run.plan.set(mark("plan"), ["refund"])
        run.step("look", lambda: mark("compressed_step") + " " * 5000)
        run.ask(mark("question"))
        run.wait_for("paid")
        refund(mark("intent"), mark("argument"))
        return mark("output")

    @ledger.job
    def fail(_):
        raise ValueError(mark("run_error"))

    run = await work.run(mark("input"), data=mark("data"), run_id="r")
    ledger.waits.answer(run.waits[0], mark("answer"), by="ann")
    await work.resume("r")
    ledger.signal("paid", mark("signal"))
    run = await work.resume("r")
    ledger.waits.approve(run.waits[0], by="ann", args={"note": mark("edit")})
    assert (await work.resume("r")).status == "completed"

    for to in ("ann", "bob"):
        with pytest.raises(OutcomeUnknown):
            mail(to)
    unknown, _ = ledger.effects.list(state="unknown")
    ledger.effects.resolve(unknown, Applied(mark("verdict")), by="ann")
    long_ago = datetime(2020, 1, 1, tzinfo=UTC)
    await fail.schedule(mark("scheduled"), name="once", at=long_ago, data=mark("schedule_data"))
    await ledger.worker(fail, poll=0.01).run(until_idle=True)

    ledger.memory.remember(mark("old_memory"), user="ann", ref="m")
    ledger.memory.remember(mark("memory"), user="ann", ref="m", metadata={"k": mark("metadata")})
    ledger.memory.remember_many([mark("batch")], user="ann", key="batch")
    ledger.settings.update("work", {"k": mark("setting")}, secrets={"k": mark("secret")}, by="ann")
    tasks = OutliveTaskStore(ledger)
    task = new_task_from_user_message(new_text_message(mark("task"), role=a2a_pb2.Role.ROLE_USER))
    task.id = "task"
    await tasks.save(task, ServerCallContext())


async def read_core(ledger):
    runs, effects = ledger.runs.list(), ledger.effects.list()
    return [
        *[runs, effects, ledger.waits.list(), ledger.schedules.list()],
        *(ledger.runs.steps(run.id) for run in runs),
        *(ledger.effects.trail(effect) for effect in effects),
        ledger.settings.get("work").values,
        ledger.settings.get("work").secrets["k"].get_secret_value(),
        ledger.memory.list(user="ann"),
        ledger.memory.versions(ref="m", user="ann"),
        await OutliveTaskStore(ledger).get("task", ServerCallContext()),
    ]


async def fill_stream(ledger, mark):
    """A run whose process has died in the middle of its second reply."""
    store = ledger._store
    claim = await flow.arun(store.write(lambda tx: stand_ins._claim(tx, store, {})))
    replay = Replay(Attempt(store, claim, emit=print))
    await CurrentRun(replay.attempt).cite.aio("doc")
    first, second = [await replay.speech.aio([], Items()) for _ in range(2)]
    said = first.said([Message(role="assistant", text=mark("said"))])
    await replay.attempt.record.aio("reply", mark("said"), said=said)
    second.add(mark("draft"))
    await anext(e async for e in ledger.runs.events(claim.run.id) if e.text == mark("draft"))
    await flow.arun(
        store.write(lambda tx: tx.update(tables.runs, {"key": claim.run.key}, due_at=0))
    )


async def read_streams(ledger):
    return [list(ledger.runs.events(run.id, until="now")) for run in ledger.runs.list()]


async def fill_adk(ledger, mark):
    sessions = OutliveSessionService(ledger)
    state = {"app:a": mark("app_state"), "user:u": mark("user_state"), mark("state_name"): 1}
    session = await sessions.create_session(**ANN, session_id="s", state=state)
    event = Event(
        author="user",
        content=types.UserContent(mark("adk_message")),
        actions=EventActions(state_delta={"s": mark("session_state")}),
    )
    await sessions.append_event(session, event)
    await OutliveMemoryService(ledger).add_session_to_memory(session)
    mark("file_name")
    await OutliveArtifactService(ledger).save_artifact(
        **FILE, artifact=types.Part(text=mark("file")), custom_metadata={"k": mark("file_details")}
    )


async def read_adk(ledger):
    artifacts = OutliveArtifactService(ledger)
    return [
        await OutliveSessionService(ledger).get_session(**ANN, session_id="s"),
        await OutliveSessionService(ledger).list_sessions(**ANN),
        await artifacts.list_artifact_keys(**ANN, session_id="s"),
        await artifacts.load_artifact(**FILE),
        await artifacts.list_artifact_versions(**FILE),
    ]


async def fill_openai_agents(ledger, mark):
    await OutliveSession("s", ledger).add_items([{"role": "user", "content": mark("item")}])


async def read_openai_agents(ledger):
    return await OutliveSession("s", ledger).get_items()


def thread(name):
    return {"configurable": {"thread_id": name, "checkpoint_ns": ""}}


async def fill_langgraph(ledger, mark):
    saver, graph = OutliveSaver(ledger), StateGraph(MessagesState)
    graph.add_node("reply", lambda _: {"messages": [AIMessage(mark("reply"))]})
    graph.add_edge(START, "reply").compile(checkpointer=saver).invoke(
        {"messages": [HumanMessage(mark("graph_message"))]},
        {**thread("t"), "metadata": {"k": mark("checkpoint_metadata")}},
    )
    saver.copy_thread("t", "copy")
    entries = [TranscriptEntry(1, "id", mark("transcript") + " " * 99)]
    values = {"log": TranscriptWrite("log", 0, 1, entries), "short": mark("inline")}
    versions = dict.fromkeys(values, saver.get_next_version(None, None))
    checkpoint = {**empty_checkpoint(), "channel_values": values, "channel_versions": versions}
    saver.put(thread("u"), checkpoint, {}, versions)
    OutliveStore(ledger).put(("notes",), "k", {"text": mark("store")})


async def read_langgraph(ledger):
    saver = OutliveSaver(ledger)
    values = saver.get(thread("u"))["channel_values"]
    return [
        list(saver.list(thread("copy"))),
        values,
        saver.get_transcript(config=thread("u"), ref=values["log"]),
        OutliveStore(ledger).get(("notes",), "k"),
    ]


def agent_framework_stores(ledger):
    kinds = OutliveHistoryProvider, OutliveSessionStore, OutliveCheckpointStorage
    return [kind(ledger, user="ann") for kind in kinds]


async def fill_agent_framework(ledger, mark):
    history, sessions, checkpoints = agent_framework_stores(ledger)
    await history.save_messages("s", [af.Message("user", [mark("provided")])])
    session = af.AgentSession(session_id="s")
    session.state["note"] = mark("session_snapshot")
    await sessions.set("s", session)
    state = {"long": mark("workflow_piece") + "." * 600, "short": mark("workflow_state")}
    await checkpoints.save(af.WorkflowCheckpoint("w", "graph", state=state))


async def read_agent_framework(ledger):
    history, sessions, checkpoints = agent_framework_stores(ledger)
    session = await sessions.get("s")
    return [
        [message.text for message in await history.get_messages("s")],
        session and session.state,
        [one.state for one in await checkpoints.list_checkpoints(workflow_name="w")],
    ]


async def fill(ledger):
    """Store something in every payload column, and return the markers that it holds."""
    markers = Markers()
    stores = fill_adk, fill_openai_agents, fill_langgraph, fill_agent_framework
    for filler in (fill_core, fill_stream, *stores):
        await filler(ledger, markers)

    def unused(tx):
        declared = [c for table in metadata.sorted_tables for c in payloads.columns(table)]
        # Only an encrypted ledger with an embedder fills this one: see test_keyed_memory.py.
        declared = [column for column in declared if column is not vectors.c.sealed]
        return [str(column) for column in declared if not tx.scalar(select(func.count(column)))]

    assert flow.run(ledger._store.read(unused)) == [], "Store something in these too."
    return markers


async def read(ledger):
    """The markers that can be read back through the public API."""
    stores = read_adk, read_openai_agents, read_langgraph, read_agent_framework
    readers = read_core, read_streams, *stores
    return found_in(repr([await reader(ledger) for reader in readers]).encode())


def found_in(data):
    """The markers in `data`, also beneath zlib and base64."""
    found = {marker.decode() for marker in MARKER.findall(data)}
    for start in re.finditer(rb"\x78\x01", data):
        with contextlib.suppress(zlib.error):
            found |= found_in(zlib.decompressobj().decompress(data[start.start() :][:4096]))
    for word in re.findall(rb'"=([\w+/]+=*)"', data):
        with contextlib.suppress(ValueError):
            found |= found_in(base64.b64decode(word))
    return found

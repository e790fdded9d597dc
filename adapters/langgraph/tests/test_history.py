"""`OutliveSaver` under real graphs: what the conformance suite does not reach."""

import asyncio
import operator
import os
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt

from outlive import Ledger
from outlive.errors import UnreadableValue
from outlive.history.checkpoints import tables
from outlive.history.checkpoints.model import ThreadDeleted
from outlive.history.threads import ThreadOwnedByAnother
from outlive_langgraph import OutliveSaver

try:
    from langgraph.channels.transcript import TranscriptChannel
except ModuleNotFoundError:
    TranscriptChannel = None

pytestmark = pytest.mark.slow

T = {"configurable": {"thread_id": "t"}}
TABLES = [tables.checkpoints, tables.writes, tables.pieces, tables.logs]


def add_batches(state, batches):
    for batch in batches:
        state = add_messages(state, batch)
    return state


class Delta(TypedDict):
    messages: Annotated[list, DeltaChannel(add_batches, snapshot_frequency=5)]


class DeltaWithoutSnapshot(TypedDict):
    messages: Annotated[list, DeltaChannel(add_batches, snapshot_frequency=1000)]


class Transcript(TypedDict):
    messages: Annotated[list, TranscriptChannel]


def with_transcripts(case):
    lacking = pytest.mark.skipif(TranscriptChannel is None, reason="It came in LangGraph 1.3.")
    return pytest.param(case, marks=lacking)


every_channel = pytest.mark.parametrize(
    "schema", [MessagesState, Delta, DeltaWithoutSnapshot, with_transcripts(Transcript)]
)


@dataclass
class Order:
    id: int


class Cipher:
    """Like any good cipher, it never gives the same bytes twice."""

    fernet = Fernet(Fernet.generate_key())

    def encrypt(self, plaintext):
        return "fernet", self.fernet.encrypt(plaintext)

    def decrypt(self, name, ciphertext):
        return self.fernet.decrypt(ciphertext)


def echo(state):
    last = state["messages"][-1]
    return {"messages": [AIMessage(last.content[::-1], id=f"re-{last.id}")]}


def chat(saver, schema=MessagesState, node=echo):
    return StateGraph(schema).add_node("n", node).add_edge(START, "n").compile(checkpointer=saver)


def say(graph, text, config=T):
    return graph.invoke({"messages": [HumanMessage(text, id=text[:12])]}, config)


def texts(graph, config=T):
    return [message.content for message in graph.get_state(config).values.get("messages", [])]


def stored(ledger):
    """Every bytes column of the saver's tables, joined."""

    def op(tx):
        return [row for table in TABLES for row in tx.tuples(sa.select(table))]

    rows = ledger._store.database.backend.read(op, False)
    return b"".join(value for row in rows for value in row if isinstance(value, bytes))


def test_a_graph_that_was_killed_continues_in_another_process(url):
    def reply(state):
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return echo(state)

    parent = os.getpid()
    if (child := os.fork()) == 0:
        try:
            graph = chat(OutliveSaver(Ledger(url)), node=reply)
            graph.invoke({"messages": ["abc"]}, T, durability="sync")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL

    with Ledger(url) as ledger:
        graph = chat(OutliveSaver(ledger), node=reply)
        graph.invoke(None, T)
        assert texts(graph) == ["abc", "cba"]


def test_four_processes_open_one_empty_database_at_once_and_write(url):
    gate, opener = os.pipe()
    children = []
    for number in range(4):
        if (child := os.fork()) == 0:
            status = 1
            try:
                os.read(gate, 1)
                say(chat(OutliveSaver(Ledger(url))), "abc", {"configurable": {"thread_id": number}})
                status = 0
            finally:
                os._exit(status)
        children.append(child)
    os.write(opener, b"4444")

    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
    with Ledger(url) as ledger:
        graph = chat(OutliveSaver(ledger))
        found = [texts(graph, {"configurable": {"thread_id": number}}) for number in range(4)]
    assert found == [["abc", "cba"]] * 4


@every_channel
def test_edits_removals_and_forks_give_the_history_that_the_in_memory_saver_gives(ledger, schema):
    def story(saver):
        graph = chat(saver, schema)
        for text in ("one", "two"):
            say(graph, text)
        earlier = graph.get_state(T).config
        graph.update_state(T, {"messages": [HumanMessage("edited", id="one")]})
        graph.update_state(T, {"messages": [RemoveMessage("re-one")]})
        say(graph, "three")
        say(graph, "fork", earlier)
        return [(state.values, state.next) for state in graph.get_state_history(T)]

    assert story(OutliveSaver(ledger)) == story(InMemorySaver())


def test_a_message_that_a_node_changes_in_place_is_stored_as_changed(ledger):
    def stamp(state):
        state["messages"][0].additional_kwargs["seen"] = len(state["messages"])
        return echo(state)

    graph = chat(OutliveSaver(ledger), node=stamp)
    for text in ("one", "two"):
        graph.invoke({"messages": [text]}, T, durability="sync")

    ends = [state for state in graph.get_state_history(T) if not state.next]
    seen = [state.values["messages"][0].additional_kwargs for state in ends]
    assert seen == [{"seen": 3}, {"seen": 1}]


def test_a_reader_gets_messages_of_its_own_and_sees_another_processs_changes(ledger, url):
    graph = chat(OutliveSaver(ledger))
    say(graph, "one")
    first = graph.get_state(T).values["messages"]
    second = graph.get_state(T).values["messages"]
    assert [m.__getstate__() for m in second] == [m.__getstate__() for m in first]
    second[0].additional_kwargs["scribble"] = True
    assert graph.get_state(T).values["messages"] == first

    with Ledger(url) as elsewhere:
        other = OutliveSaver(elsewhere)
        chat(other).update_state(T, {"messages": [HumanMessage("edited", id="one")]})
        assert texts(graph) == ["edited", "eno"]
        other.delete_thread("t")
    assert texts(graph) == []
    say(graph, "one")
    assert texts(chat(OutliveSaver(ledger))) == ["one", "eno"]


async def test_a_subgraph_pauses_and_is_resumed_by_sync_and_async_calls(ledger):
    def ask(state):
        return {"messages": [AIMessage(interrupt("first?") + interrupt("second?"))]}

    graph = chat(OutliveSaver(ledger), node=chat(None, node=ask))
    await graph.ainvoke({"messages": ["hi"]}, T)
    await asyncio.to_thread(graph.invoke, Command(resume="a"), T)
    [paused] = (await graph.aget_state(T, subgraphs=True)).tasks
    assert [question.value for question in paused.state.interrupts] == ["second?"]

    await graph.ainvoke(Command(resume="b"), T)
    assert texts(graph) == ["hi", "ab"]


def test_the_functional_api_keeps_finished_tasks_and_the_previous_value(ledger):
    calls = []

    @task
    def double(number):
        calls.append(number)
        return 2 * number

    @entrypoint(checkpointer=OutliveSaver(ledger))
    def flow(number, *, previous=None):
        return [*(previous or []), double(number).result(), interrupt("and?")]

    for number in (1, 2):
        flow.invoke(number, T)
        result = flow.invoke(Command(resume="ok"), T)

    assert (result, calls) == ([2, "ok", 4, "ok"], [1, 2])


@every_channel
def test_pruning_shortens_the_history_and_leaves_the_state(ledger, schema):
    saver = OutliveSaver(ledger)
    graph = chat(saver, schema)
    for _ in range(2):
        for turn in range(3):
            say(graph, f"{len(texts(graph))} turn {turn}")
        before, size = texts(graph), len(stored(ledger))

        saver.prune(["t"])

        assert texts(chat(OutliveSaver(ledger), schema)) == before
        assert len(list(graph.get_state_history(T))) == 1
        assert len(stored(ledger)) < size
    assert len(before) == 12


@every_channel
def test_deleting_runs_leaves_later_state_and_removes_what_nothing_else_holds(ledger, schema):
    saver = OutliveSaver(ledger)
    graph = chat(saver, schema)
    for run in ("first", "second", "third"):
        config = {**T, "metadata": {"run_id": run}}
        graph.invoke({"messages": [HumanMessage(f"said in the {run} run")]}, config)
    before = texts(graph)

    saver.delete_for_runs(["first"])
    assert texts(graph) == before
    assert {state.metadata["run_id"] for state in graph.get_state_history(T)} == {"second", "third"}

    assert b"third run" in stored(ledger)
    saver.delete_for_runs(["third"])
    assert texts(graph) == before[:4]
    assert b"third run"[::-1] not in stored(ledger)


@every_channel
def test_a_copy_goes_on_by_itself_after_its_source_is_deleted(ledger, schema):
    saver, copy = OutliveSaver(ledger), {"configurable": {"thread_id": "copy"}}
    graph = chat(saver, schema)
    say(graph, "one")
    saver.copy_thread("t", "copy")
    saver.delete_thread("t")
    say(graph, "two", copy)
    assert texts(graph, copy) == ["one", "eno", "two", "owt"]

    saver.delete_thread("copy")
    assert stored(ledger) == b""


@pytest.mark.parametrize("schema", [MessagesState, Delta, with_transcripts(Transcript)])
def test_pruning_beside_a_running_conversation_loses_nothing(ledger, schema):
    def talk():
        graph = chat(OutliveSaver(ledger), schema)
        for turn in range(8):
            say(graph, f"turn {turn} " + "padding " * 9)

    with ThreadPoolExecutor(1) as pool:
        talking = pool.submit(talk)
        while not talking.done():
            OutliveSaver(ledger).prune(["t"])
            OutliveSaver(ledger).get(T)
        talking.result()

    assert len(texts(chat(OutliveSaver(ledger), schema))) == 16


def test_a_missing_piece_is_an_error_and_never_a_shorter_conversation(ledger):
    say(chat(OutliveSaver(ledger)), "one")
    ledger._store.database.backend.write(lambda tx: tx.execute(tables.pieces.delete()))

    with pytest.raises(UnreadableValue, match="missing from the database"):
        OutliveSaver(ledger).get(T)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_run_that_is_still_going_does_not_bring_a_deleted_thread_back(ledger, durability):
    saver = OutliveSaver(ledger)
    say(chat(saver), "one")

    def delete(state):
        saver.delete_thread("t")
        return echo(state)

    with pytest.raises(ThreadDeleted, match="Start a new run"):
        chat(saver, node=delete).invoke({"messages": ["two"]}, T, durability=durability)
    assert list(saver.list(T)) == []

    say(chat(saver), "anew")
    assert texts(chat(saver)) == ["anew", "wena"]


def test_nothing_is_readable_under_an_encrypting_serializer(ledger):
    class State(MessagesState):
        note: str

    def write(saver):
        config = {"configurable": {"thread_id": "t", "customer": "secret-name"}}
        graph = chat(saver, State)
        graph.invoke({"messages": ["secret-message"], "note": "secret-note " * 9}, config)
        assert graph.get_state(T).values["note"] == "secret-note " * 9
        return stored(ledger)

    words = [b"secret-name", b"secret-message", b"secret-note"]
    clear = write(OutliveSaver(ledger))
    assert all(word in clear for word in words)
    OutliveSaver(ledger).delete_thread("t")

    hidden = write(OutliveSaver(ledger, serde=EncryptedSerializer(Cipher())))
    assert not any(word in hidden for word in words)


def test_a_custom_serializer_decides_what_comes_back(ledger):
    class State(TypedDict):
        log: Annotated[list, operator.add]

    graph = chat(OutliveSaver(ledger, serde=pickle), State, lambda _: {"log": [(1,), 2**70, 1j]})
    graph.invoke({"log": [[1]]}, T)

    assert graph.get_state(T).values == {"log": [[1], (1,), 2**70, 1j]}


def test_a_copy_with_an_allowlist_reads_with_its_own_serializer(ledger):
    class State(TypedDict):
        orders: list

    strict = OutliveSaver(ledger, serde=JsonPlusSerializer(allowed_msgpack_modules=None))
    allowed = strict.with_allowlist([(__name__, "Order")])
    chat(allowed, State, lambda _: {"orders": [AIMessage("x"), Order(7)]}).invoke({"orders": []}, T)

    assert allowed.get(T)["channel_values"]["orders"][1] == Order(7)
    assert strict.get(T)["channel_values"]["orders"][1] == {"id": 7}


@pytest.mark.parametrize(
    "kind", ["plain", "encrypted", "subgraph", "delta", with_transcripts("transcript")]
)
def test_bytes_grow_linearly_with_the_turns(sqlite_url, kind):
    schema = {"delta": Delta, "transcript": Transcript}.get(kind, MessagesState)
    serde = EncryptedSerializer(Cipher()) if kind == "encrypted" else None
    node = chat(None) if kind == "subgraph" else echo
    noise, sizes = random.Random(1), []
    with Ledger(sqlite_url) as ledger:
        for _ in range(2):
            for _ in range(17):
                # A saver for each turn, as if each were served by another process.
                graph = chat(OutliveSaver(ledger, serde=serde), schema, node)
                say(graph, noise.randbytes(1000).hex())
            sizes.append(len(stored(ledger)))
        assert len(texts(graph)) == 68

    assert sizes[1] < 2.2 * sizes[0]


def test_each_message_is_stored_once(ledger):
    graph = chat(OutliveSaver(ledger))
    said = [f"number {turn} " + "padding " * 9 for turn in range(18)]
    for text in said:
        say(graph, text)

    everything = stored(ledger)
    assert [everything.count(text.encode()) for text in texts(graph)] == [1] * 36


def test_tenants_do_not_see_or_delete_each_others_threads(ledger):
    ann, bob = (OutliveSaver(ledger.scoped(name)) for name in ("ann", "bob"))
    config = {**T, "metadata": {"run_id": "r"}}
    say(chat(ann), "ann", config)
    assert (bob.get(T), list(bob.list(None))) == (None, [])

    say(chat(bob), "bob", config)
    bob.delete_for_runs(["r"])
    bob.delete_thread("t")
    assert texts(chat(ann)) == ["ann", "nna"]


def test_a_thread_belongs_to_the_first_user_that_it_names(ledger):
    saver = OutliveSaver(ledger)
    ann, bob = ({"configurable": {"thread_id": "t", "user_id": id}} for id in (7, "bob"))
    say(chat(saver), "one", ann)

    with pytest.raises(ThreadOwnedByAnother):
        say(chat(saver), "two", bob)
    with pytest.raises(ThreadOwnedByAnother):
        list(saver.list(bob))
    assert texts(chat(saver), ann) == texts(chat(saver)) == ["one", "eno"]


def test_a_saver_without_arguments_uses_the_database_in_the_environment(ledger, url, monkeypatch):
    monkeypatch.setenv("OUTLIVE_URL", url)
    saver = OutliveSaver()

    with saver.ledger:
        say(chat(saver), "one")
    assert texts(chat(OutliveSaver(ledger))) == ["one", "eno"]

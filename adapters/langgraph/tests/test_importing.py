"""`outlive import langgraph`, from both stock savers."""

import operator
import os
import signal
import sys
import tempfile
import traceback
import types
from dataclasses import dataclass
from typing import Annotated

import pytest
import sqlalchemy as sa
import typer
from cryptography.fernet import Fernet
from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from typer.testing import CliRunner

from outlive import Ledger
from outlive.cli.importing import import_
from outlive.errors import ConfigurationError, UsageError
from outlive.history.threads import ThreadOwnedByAnother
from outlive.operating.importing import SourceError
from outlive_conformance import postgres
from outlive_langgraph import OutliveSaver
from outlive_langgraph.importing import Importer

pytestmark = pytest.mark.slow

A, B = ({"configurable": {"thread_id": name, "user_id": "ann"}} for name in "ab")


@dataclass
class Order:
    id: int


class State(MessagesState):
    order: Order
    trail: Annotated[list, DeltaChannel(lambda old, new: sum(new, old), snapshot_frequency=2)]
    answers: Annotated[list, operator.add]


def build(saver):
    def ask(state):
        return {"answers": [interrupt("refund?"), interrupt("sure?")]}

    inner = StateGraph(State).add_node(ask).add_edge(START, "ask").compile()
    builder = StateGraph(State).add_node("inner", lambda s: {"answers": inner.invoke(s)["answers"]})
    for name in "xyz":
        builder.add_node(name, lambda _, n=name: {"trail": [n], "messages": [AIMessage(n)]})
        builder.add_edge(START, name)
    return builder.add_edge(["x", "y", "z"], "inner").compile(checkpointer=saver)


def pause(graph, config):
    graph.invoke({"messages": ["hello"], "order": Order(7)}, config)
    graph.invoke(Command(resume="yes"), config)


def history(graph, config):
    return [(s.values, s.next, s.metadata, s.interrupts) for s in graph.get_state_history(config)]


@pytest.fixture
def sqlite_source(tmp_path):
    with SqliteSaver.from_conn_string(str(tmp_path / "stock.db")) as stock:
        yield str(tmp_path / "stock.db"), stock


@pytest.fixture
def postgres_source(postgres_server):
    with (
        postgres.scratch_database(postgres_server) as url,
        PostgresSaver.from_conn_string(url) as stock,
    ):
        stock.setup()
        yield url, stock


@pytest.fixture(params=["sqlite", "postgres"])
def source(request):
    return request.getfixturevalue(f"{request.param}_source")


def outlive_import(source, url, *more):
    app = typer.Typer()
    app.command()(import_)
    arguments = ["langgraph", source, "--url", url, *more]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_thread_paused_at_an_interrupt_resumes_after_the_import(source, url, ledger, monkeypatch):
    where, stock = source
    pause(build(stock), A)
    before = history(build(stock), A)

    with monkeypatch.context() as patch:
        patch.delitem(globals(), "Order")  # the command runs without the application's classes
        result = outlive_import(where, url)

    assert (result.exit_code, "1 match, 0 do not" in result.output) == (0, True)
    graph = build(OutliveSaver(ledger))
    assert history(graph, A) == history(build(stock), A) == before
    done = graph.invoke(Command(resume="quite"), A)
    assert (done["answers"], done["trail"]) == (["yes", "quite"], ["x", "y", "z"])
    assert done["order"] == Order(7)
    with pytest.raises(ThreadOwnedByAnother):
        graph.get_state({"configurable": {"thread_id": "a", "user_id": "bob"}})

    again = outlive_import(where, url)
    assert (again.exit_code, "Copied 0 of 1" in again.output) == (0, True)
    assert graph.get_state(A).values == done


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_import_is_finished_by_running_it_again(sqlite_source, url, stop):
    where, stock = sqlite_source
    for config in (A, B):
        pause(build(stock), config)

    if (child := os.fork()) == 0:
        status = 99
        try:
            copy, calls = Importer._copy, iter(range(99))

            def copy_until_stopped(*arguments):
                if next(calls) == 2:
                    os.kill(os.getpid(), stop)
                copy(*arguments)

            Importer._copy = copy_until_stopped
            signal.signal(signal.SIGINT, signal.default_int_handler)
            tempfile.tempdir = os.path.dirname(where)
            status = outlive_import(where, url).exit_code
        finally:
            os._exit(status)
    ended = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert ended == (130 if stop == signal.SIGINT else -signal.SIGKILL)

    with Ledger(url) as ledger:
        saver = OutliveSaver(ledger)
        assert 2 <= len(list(saver.list(None))) < len(list(stock.list(None)))
        assert outlive_import(where, url).exit_code == 0
        for config in (A, B):
            assert history(build(saver), config) == history(build(stock), config)


def test_a_second_import_adds_what_the_source_has_gained(source, sqlite_url):
    where, stock = source
    pause(build(stock), A)
    outlive_import(where, sqlite_url)
    done = build(stock).invoke(Command(resume="quite"), A)

    result = outlive_import(where, sqlite_url)
    assert result.exit_code == 0, result.output
    with Ledger(sqlite_url) as ledger:
        assert build(OutliveSaver(ledger)).get_state(A).values == done


def test_an_answer_given_in_the_ledger_is_never_overwritten(sqlite_source, sqlite_url):
    where, stock = sqlite_source
    build(stock).invoke({"messages": ["hello"]}, A)
    outlive_import(where, sqlite_url)
    with Ledger(sqlite_url) as ledger:
        graph = build(OutliveSaver(ledger))
        graph.invoke(Command(resume="no"), A)
        assert outlive_import(where, sqlite_url).exit_code == 0

        build(stock).invoke(Command(resume="yes"), A)
        result = outlive_import(where, sqlite_url)

        assert (result.exit_code, "answered in the ledger and" in result.output) == (1, True)
        assert graph.invoke(Command(resume="quite"), A)["answers"] == ["no", "quite"]


def test_a_thread_of_the_ledgers_own_is_left_alone_and_reported(sqlite_source, url, ledger):
    where, stock = sqlite_source
    graph = build(OutliveSaver(ledger))
    for each, config in ((graph, A), (build(stock), A), (build(stock), B)):
        pause(each, config)
    before = history(graph, A)

    result = outlive_import(where, url)

    assert result.exit_code == 1
    assert "'a': The ledger's thread of this id has a history of its own" in result.output
    assert "1 match, 1 do not" in result.output
    assert (history(graph, A), history(graph, B)) == (before, history(build(stock), B))


def test_the_comparison_finds_a_state_that_differs(sqlite_source, sqlite_url):
    where, stock = sqlite_source
    pause(build(stock), A)
    outlive_import(where, sqlite_url)
    head = stock.get_tuple(A)
    head.checkpoint["channel_values"]["order"] = Order(8)
    stock.put(head.parent_config, head.checkpoint, head.metadata, {})

    result = outlive_import(where, sqlite_url)

    assert (result.exit_code, "differs in its state" in result.output) == (1, True)


def test_an_encrypted_source_needs_its_serializer_and_stays_encrypted(
    sqlite_source, sqlite_url, monkeypatch
):
    where, stock = sqlite_source
    fernet = Fernet(Fernet.generate_key())
    cipher = types.SimpleNamespace(
        encrypt=lambda data: ("fernet", fernet.encrypt(data)),
        decrypt=lambda _, data: fernet.decrypt(data),
    )
    stock.serde = EncryptedSerializer(cipher)
    monkeypatch.setitem(sys.modules, "my_app", types.SimpleNamespace(serde=stock.serde))
    monkeypatch.setattr(sys, "path", [*sys.path])
    pause(build(stock), A)

    refused = outlive_import(where, sqlite_url)
    assert (refused.exit_code, "--option serde=" in refused.output) == (1, True)
    assert outlive_import(where, sqlite_url, "--option", "serde=my_app:serde").exit_code == 0

    with Ledger(sqlite_url) as ledger:
        graph = build(OutliveSaver(ledger, serde=stock.serde))
        assert history(graph, A) == history(build(stock), A)
        with pytest.raises(NotImplementedError, match="fernet"):
            OutliveSaver(ledger).get(A)


def test_the_source_file_is_left_as_it_is(tmp_path, sqlite_url):
    path = tmp_path / "stock.db"
    with SqliteSaver.from_conn_string(str(path)) as stock:
        pause(build(stock), A)
        stock.conn.execute("ALTER TABLE writes DROP COLUMN task_path")  # as older releases had it
    before = path.read_bytes()

    assert outlive_import(str(path), sqlite_url).exit_code == 0
    assert path.read_bytes() == before


def test_a_wrong_source_is_refused_and_no_file_is_created(tmp_path, sqlite_url):
    with pytest.raises(SourceError, match="There is no file"):
        outlive_import(str(tmp_path / "mistyped.db"), sqlite_url)
    assert list(tmp_path.iterdir()) == []

    (tmp_path / "empty.db").touch()
    with pytest.raises(SourceError, match="is not a LangGraph saver's database"):
        outlive_import(str(tmp_path / "empty.db"), sqlite_url)
    with pytest.raises(UsageError, match="takes: serde"):
        outlive_import(str(tmp_path / "empty.db"), sqlite_url, "--option", "table=x")


def test_no_message_shows_the_sources_password(postgres_server, sqlite_url):
    source = sa.make_url(postgres_server).set(password="hunter2", database="no_such_database")

    with pytest.raises(SourceError, match="cannot be read") as refused:
        outlive_import(source.render_as_string(hide_password=False), sqlite_url)

    assert "hunter2" not in "".join(traceback.format_exception(refused.value, limit=0))


def test_a_missing_package_is_named_with_its_install_command(
    sqlite_source, sqlite_url, monkeypatch
):
    where, stock = sqlite_source
    stock.setup()
    monkeypatch.setitem(sys.modules, "langgraph.checkpoint.sqlite", None)
    with pytest.raises(ConfigurationError, match="pip install langgraph-checkpoint-sqlite"):
        outlive_import(where, sqlite_url)

    monkeypatch.delitem(sys.modules, "outlive_langgraph.importing")
    monkeypatch.setitem(sys.modules, "langgraph.checkpoint.base", None)
    with pytest.raises(ConfigurationError, match=r"pip install .*\[langgraph\]"):
        outlive_import(where, sqlite_url)

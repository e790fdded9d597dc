"""The manual's adapter gives events, threads and revocation, and one without them still runs."""

from pathlib import Path

import pytest
from desk import Desk, completed, failed, named, use, words
from reading import outline, page

from outlive import current_run
from outlive.adapter import Items, Replies, Results
from outlive.history import archives

pytestmark = pytest.mark.slow


async def _read() -> str:
    await current_run().cite.aio("doc:42")
    return "Zanzibar"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")
    import loop_adapter

    return loop_adapter


@pytest.fixture
def desk(example, ledger):
    return Desk("loop_harness:Loop", ledger)


def test_it_gives_events_forks_and_notices(desk, example, monkeypatch):
    monkeypatch.setitem(archives.known, "loop", example.ARCHIVE)  # as its entry point would
    streamed, ledger = [], desk.ledger
    desk.pieces = lambda text: streamed.append(text) or words(text)
    agent = desk.agent(named("read", _read), live=True)
    run = completed(desk.start(agent, use("read")))
    events = list(ledger.runs.events("r1"))
    assert outline(events)[:2] == [("tool_call", "read"), ("tool_result", "read")]
    assert page(events) == streamed[-1:] == [run.text]
    assert ledger.threads.fork("t1", to="t2").preview == run.text
    ledger.revoke("doc:42", user="ann")
    completed(desk.start(agent, text="Again", run_id="r2", thread="t2"))
    assert [m.withheld for m in ledger.threads.messages("t2")][:4] == [False, False, True, True]
    assert "Zanzibar" in run.text and "Zanzibar" not in repr(desk.requests[-1])


def test_without_them_it_runs_and_sends_nothing_that_is_revoked(desk, example, monkeypatch):
    monkeypatch.setattr(example.LoopMessages, "read", Items.read)
    monkeypatch.setattr(example.LoopMessages, "said", Replies.said)
    monkeypatch.setattr(example.Texts, "text", Results.text)
    agent, ledger = desk.agent(named("read", _read)), desk.ledger
    completed(desk.start(agent, use("read")))
    assert outline(ledger.runs.events("r1")) == [("end", "completed")]
    assert [thread.id for thread in ledger.threads.list()] == ["t1"]
    ledger.revoke("doc:42", user="ann")
    failed(desk.start(agent, text="Again", run_id="r2"))
    assert len(desk.requests) == 2
    assert ledger.threads.delete("t1").runs == 2

"""docs/examples/chatkit, through the real ChatKit server."""

import importlib
import json
import re
import shlex
import sys
from datetime import datetime
from pathlib import Path

import pytest
from agents.testing import ModelStep, ScriptedModel
from chatkit.types import ThreadMetadata

from outlive import Ledger

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "docs/examples/chatkit"


@pytest.fixture
def chat(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    before = set(sys.modules)
    module = importlib.import_module("chat")
    monkeypatch.setattr(module, "MODEL", ScriptedModel([ModelStep.respond(module.reply)] * 3))
    yield module
    for name in {"chat", "server", "store"} - before:
        del sys.modules[name]


async def page(chat):
    store = chat.SqliteStore("chatkit.db")
    server = chat.SupportServer(store, ledger := Ledger("agent.db"), chat.MODEL)
    with ledger:
        [thread] = (await store.load_threads(1, None, "desc", "ann")).data
        request = {"type": "threads.get_by_id", "params": {"thread_id": thread.id}}
        items = json.loads((await server.process(json.dumps(request), "ann")).json)["items"]["data"]
    return [item["content"][0]["text"] if "content" in item else item["type"] for item in items]


async def test_a_reply_a_tool_and_an_approval_go_as_the_readme_says(chat, capsys):
    session = re.findall(
        r"^\$ python chat.py (.*)\n((?:[^$`].*\n)+)", (EXAMPLE / "README.md").read_text(), re.M
    )
    assert len(session) == 2
    for arguments, printed in session:
        await chat.main(*shlex.split(arguments))
        assert capsys.readouterr().out == printed
    assert await page(chat) == ["Refund order 17", "Let me see.", "widget", "Order 17: Refunded."]


async def test_a_rejection_reaches_the_model_and_not_the_bank(chat, capsys):
    await chat.main("say", "Refund order 17")
    await chat.main("reject")
    assert "bank" not in capsys.readouterr().out
    assert "rejected" in (await page(chat))[-1]


async def test_what_a_tool_streamed_to_nobody_does_not_come_with_a_later_request(chat, capsys):
    store, thread = (
        chat.SqliteStore("chatkit.db"),
        ThreadMetadata(id="t", created_at=datetime.now()),
    )
    await store.save_thread(thread, "ann")
    async with Ledger("agent.db") as ledger:
        server = chat.SupportServer(store, ledger, chat.MODEL)
        run = await server.support.run("Refund order 17", thread="t", user="ann")
        await ledger.waits.approve.aio(run.waits[0], by="bob")
        stream = server.support.resume_stream(run.id)
        kinds = [event.type async for event in server.relay(stream, thread, "ann")]
    assert kinds.count("thread.item.done") == 2 and "progress_update" not in kinds

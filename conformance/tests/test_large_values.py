"""On every adapter, a ledger grows by one copy of a large value, and loses it with its holders."""

import base64
import random

import pytest
from desk import Desk, completed, named, use
from sqlalchemy import func, select

from outlive import Ledger
from outlive.base import flow
from outlive.db import payloads
from outlive.db.declared import metadata
from outlive.db.large.tables import parts

pytestmark = pytest.mark.slow

SIZE = 300_000
IMAGE = random.Random(1).randbytes(SIZE)
URL = f"data:image/png;base64,{base64.b64encode(IMAGE).decode()}"
# Escapes differ between JSON's writers, and multiply in JSON inside JSON.
TEXT = "".join(random.Random(2).choices('abcdefghijklmnopqrstuvwxyzé😀 \n"\\', k=SIZE)) + "."


def stored(ledger):
    """Bytes, by column."""
    columns = [one for table in metadata.sorted_tables for one in payloads.columns(table)]

    def measure(tx):
        sizes = {
            c: tx.scalar(select(func.sum(func.length(c)))) for c in [*columns, parts.c.content]
        }
        return {str(column): size for column, size in sizes.items() if size}

    return flow.run(ledger._store.read(measure))


def count_parts(ledger):
    return len(flow.run(ledger._store.read(lambda tx: tx.find(parts))))


def expect_one_copy(ledger):
    sizes = stored(ledger)
    assert sum(sizes.values()) < 1.1 * SIZE, sizes
    assert count_parts(ledger) == 1


def with_image(framework):
    if framework == "adk":
        from google.genai import types

        image = types.Part.from_bytes(data=IMAGE, mime_type="image/png")
        return types.Content(role="user", parts=[types.Part(text="Look"), image])
    if framework == "langgraph":
        image = {"type": "image_url", "image_url": {"url": URL}}
        return {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "Look"}, image]}]
        }
    if framework == "openai-agents":
        image = {"type": "input_image", "image_url": URL, "detail": "auto"}
        return [{"role": "user", "content": [{"type": "input_text", "text": "Look"}, image]}]
    if framework == "agent-framework":
        from agent_framework import Content, Message

        return Message("user", [Content.from_text("Look"), Content.from_data(IMAGE, "image/png")])
    from pydantic_ai import BinaryContent

    return ["Look", BinaryContent(IMAGE, media_type="image/png")]


def go_on_and_fork(desk, agent):
    expect_one_copy(desk.ledger)
    completed(desk.start(agent, text="More", run_id="r2"))
    before = desk.requests[-1]
    desk.ledger.threads.fork("t1", to="t2")
    expect_one_copy(desk.ledger)
    desk.ledger.threads.delete("t1")
    completed(desk.start(agent, text="Again", run_id="r3", thread="t2"))
    assert desk.requests[-1][: len(before)] == before
    expect_one_copy(desk.ledger)
    desk.ledger.threads.delete("t2")
    assert count_parts(desk.ledger) == 0


def test_an_image_in_a_message_is_stored_once(desk):
    async def model(shown):
        desk.script(shown[-1].text)
        return await desk.reply(shown)

    agent = desk.agent(model=model)
    completed(agent.run_sync(with_image(desk.framework), thread="t1", user="ann"))
    go_on_and_fork(desk, agent)


def test_a_long_message_is_stored_once(desk):
    agent = desk.agent()
    completed(desk.start(agent, text=TEXT))
    go_on_and_fork(desk, agent)


def test_a_result_that_the_model_repeats_is_stored_once(desk):
    async def model(shown):
        reply = await desk.reply(shown)
        return type(reply)("model", TEXT) if shown[-1].role == "tool" else reply

    agent = desk.agent(desk.ledger.effect(named("scan", lambda: TEXT)), model=model)
    assert completed(desk.start(agent, use("scan"))).text == TEXT
    assert TEXT in [getattr(event, "text", None) for event in desk.ledger.runs.events("r1")]
    go_on_and_fork(desk, agent)


async def test_an_artifact_shares_its_object_with_the_message_that_it_came_in(url, tmp_path):
    from outlive_adk import OutliveArtifactService

    with Ledger(url, blobs=tmp_path / "blobs") as ledger:
        desk, service = Desk("adk", ledger), OutliveArtifactService(ledger)
        desk.script("Look")
        message = with_image("adk")
        completed(await desk.agent().run(message, thread="t1", user="ann"))
        file = {"app_name": "shop", "user_id": "ann", "filename": "user:photo.png"}
        await service.save_artifact(**file, artifact=message.parts[1])
        [object] = (tmp_path / "blobs").glob("*/*")
        assert sum(stored(ledger).values()) < SIZE / 10
        await ledger.threads.delete.aio("t1")
        assert await service.load_artifact(**file) == message.parts[1]
        await service.delete_artifact(**file)
        assert not object.exists()

import asyncio
import math
import multiprocessing
import random
import threading
from collections import OrderedDict
from contextlib import closing
from enum import StrEnum

import pytest
from agents import Agent, Runner, Session, SQLiteSession, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from outlive import Ledger
from outlive.db.envelope import MAX_BYTES
from outlive.errors import UnstorableValue, UsageError
from outlive.history import transcripts
from outlive.history.threads import ThreadOwnedByAnother
from outlive_conformance.proxy import Proxy
from outlive_openai_agents import OutliveSession


def say(*texts):
    return [{"role": "user", "content": text} for text in texts]


@function_tool
def weather() -> str:
    return "sunny"


def forecaster():
    steps = [[function_call("weather", {}, call_id="c1")], *[[assistant_message("Sunny.")]] * 2]
    return Agent(name="forecaster", tools=[weather], model=ScriptedModel(steps))


async def ask(agent, text, session, streamed=False):
    if not streamed:
        return await Runner.run(agent, text, session=session)
    result = Runner.run_streamed(agent, text, session=session)
    async for _ in result.stream_events():
        pass
    return result


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("limit", [None, 2], ids=["whole", "cut-after-a-call"])
async def test_the_model_sees_what_it_sees_with_the_stock_session(ledger, streamed, limit):
    async def converse(session):
        agent = forecaster()
        await ask(agent, "Weather?", session, streamed)
        await ask(agent, "Sure?", session, streamed)
        return agent.model.last_call.input, await session.get_items(100)

    settings = {"session_settings": {"limit": limit}}
    with closing(SQLiteSession("t1", **settings)) as stock:
        expected = await converse(stock)
    assert await converse(OutliveSession("t1", ledger, **settings)) == expected
    assert [len(part) for part in expected] == [5 if limit is None else 2, 6]


async def test_a_session_opens_by_path_and_closing_it_leaves_the_others_working(tmp_path):
    first, second = (OutliveSession("t1", tmp_path / "agent.db") for _ in range(2))
    assert isinstance(first, Session)
    with first.ledger:
        await first.add_items(say("hello"))
        first.close()
        assert await second.get_items() == say("hello")
        second.session_id = "t2"
        assert await second.get_items() == []


async def test_a_limit_of_zero_or_less_gives_nothing(ledger):
    session = OutliveSession("t1", ledger, session_settings={"limit": -1})
    await session.add_items(say("a", "b"))
    assert [await session.get_items(limit) for limit in (0, -1, None)] == [[], [], []]
    assert await session.get_items(10**30) == say("a", "b")
    with pytest.raises(UsageError, match="limit must be a whole number"):
        await session.get_items("2")


async def test_awkward_values_and_a_long_id_come_back_as_from_the_stock_session(ledger):
    class Role(StrEnum):
        USER = "user"

    name = "".join(map(chr, random.Random(1).choices(range(0x4E00, 0x9FFF), k=500)))
    items = [
        *say("a\0b", "\ud800", "🙂", '{"$":"bytes"}'),
        {"nan": math.nan, "big": 2**64 + 1, "zero": -0.0, "z": 1, "a": 1.0},
        {"$": "bytes", "v": "AA=="},
        None,
        OrderedDict(role=Role.USER, content=("a", "b"), extra={1: 2}),
    ]
    session = OutliveSession(name, ledger)
    with closing(SQLiteSession(name)) as stock:
        for store in (session, stock):
            await store.add_items(items)
        theirs = [item for item in await stock.get_items() if item is not None]  # kept by 0.26
        assert repr(await session.get_items()) == repr(theirs)


async def test_values_that_the_stock_session_changes_or_refuses_come_back_exactly(ledger):
    session, items = OutliveSession("t1", ledger), [*say("\ud83d\ude42"), {"data": b"\xff"}]
    await session.add_items(items)
    assert await session.get_items() == items


@pytest.mark.parametrize("name", ["a\0", "\ud800", "x" * 1025, None, 7], ids=range(5))
def test_an_id_that_cannot_be_stored_is_refused_at_once(name):
    with pytest.raises(UsageError, match="The thread's id"):
        OutliveSession(name, ":memory:")


async def test_a_batch_with_one_bad_value_is_refused_by_place_and_none_of_it_is_stored(ledger):
    session, circle = OutliveSession("t1", ledger), {}
    circle["self"] = circle
    await session.add_items(say("kept"))
    for bad, place in [
        ({"content": ["a", object()]}, r"items\[1\]\['content'\]\[1\] is a builtins.object"),
        (circle, r"items\[1\] contains itself"),
    ]:
        with pytest.raises(UnstorableValue, match=place):
            await session.add_items([*say("lost"), bad])
    with pytest.raises(UsageError, match="list of items"):
        await session.add_items(say("not in a list")[0])
    assert await session.get_items() == say("kept")


@pytest.mark.slow
async def test_an_item_of_64_mb_is_stored(ledger):
    session, items = OutliveSession("t1", ledger), say("x" * 64 * 2**20)
    await session.add_items(items)
    same = await session.get_items() == items
    assert same


async def test_an_item_past_the_limit_is_refused_with_its_batch(sqlite_url):
    with Ledger(sqlite_url) as ledger:
        session = OutliveSession("t1", ledger)
        with pytest.raises(UnstorableValue, match=r"items\[1\] takes .* the limit for one value"):
            await session.add_items(say("lost", "x" * MAX_BYTES))
        assert await session.get_items() == []


async def test_a_tenant_sees_and_changes_only_its_own_session(ledger):
    ours, theirs = OutliveSession("t1", ledger), OutliveSession("t1", ledger.scoped("acme"))
    await ours.add_items(say("ours"))
    assert (await theirs.get_items(), await theirs.pop_item()) == ([], None)
    await theirs.add_items(say("theirs"))
    assert await theirs.get_items() == say("theirs")
    await theirs.clear_session()
    assert await ours.get_items() == say("ours")


async def test_a_session_belongs_to_the_first_user_who_writes_even_once_cleared(ledger):
    nobody, ann, bob = (OutliveSession("t1", ledger, user=u) for u in (None, "ann", "bob"))
    await nobody.add_items(say("a"))
    assert await bob.get_items() == say("a")
    await ann.add_items(say("b"))
    for items in (say("a", "b"), []):
        for attempt in (bob.get_items, bob.pop_item, bob.clear_session):
            with pytest.raises(ThreadOwnedByAnother):
                await attempt()
        with pytest.raises(ThreadOwnedByAnother):
            await bob.add_items(say("c"))
        assert await ann.get_items() == await nobody.get_items() == items
        await ann.clear_session()


async def test_concurrent_pops_each_get_an_item_of_their_own(ledger):
    session = OutliveSession("t1", ledger)
    await session.add_items(say(*"abcdef"))
    popped = await asyncio.gather(*(session.pop_item() for _ in range(8)))
    assert sorted(item["content"] for item in popped if item) == list("abcdef")


def test_four_processes_open_an_empty_database_at_once_and_their_batches_stay_whole(url):
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(4)

    async def write(writer):
        together.wait(60)
        for n in range(5):
            await OutliveSession("t1", url).add_items(say(*[f"{writer}{n}"] * 2))

    children = [fork.Process(target=lambda w=w: asyncio.run(write(w))) for w in "abcd"]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
    with Ledger(url) as ledger:
        texts = [item["content"] for item in asyncio.run(OutliveSession("t1", ledger).get_items())]
    assert texts[::2] == texts[1::2]
    by_writer = sorted(texts[::2], key=lambda text: text[0])
    assert by_writer == [f"{writer}{n}" for writer in "abcd" for n in range(5)]


@pytest.mark.parametrize("fault", [Proxy.drop_commit_reply, Proxy.drop_commit])
async def test_a_write_whose_acknowledgement_is_lost_happens_once(postgres_url, fault):
    with Proxy(postgres_url) as proxy, Ledger(proxy.url) as ledger:
        session = OutliveSession("t1", ledger)
        await session.add_items(say("a"))
        struck = fault(proxy)
        await session.add_items(say("b", "c"))
        assert struck.is_set()
        assert await session.get_items() == say("a", "b", "c")
        struck = fault(proxy)
        assert [await session.pop_item()] == say("c")
        assert struck.is_set()
        assert await session.get_items() == say("a", "b")


async def test_a_run_that_is_cancelled_while_it_saves_keeps_the_finished_tool(ledger, monkeypatch):
    saving, release, append = threading.Event(), threading.Event(), transcripts.append

    def held(tx, ref, payloads):
        if any(b"sunny" in payload for payload in payloads):
            saving.set()
            release.wait(60)
        append(tx, ref, payloads)

    monkeypatch.setattr(transcripts, "append", held)
    session = OutliveSession("t1", ledger)
    running = asyncio.create_task(ask(forecaster(), "Weather?", session))
    assert await asyncio.to_thread(saving.wait, 60)
    for _ in range(2):
        running.cancel()
        await session.get_items()
    still_waiting = not running.done()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert still_waiting
    kinds = [item.get("type", "input") for item in await session.get_items()]
    assert kinds == ["input", "function_call", "function_call_output"]

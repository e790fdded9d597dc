"""`ledger.runs.events`: cursors, live text and the shared poll. Adapters are in conformance."""

import asyncio
import random

import pytest
from chatting import Chat, calls, says
from reading import page

from outlive import Ledger, NotFound, UsageError, current_run, generate_key
from outlive.adapter import store_of
from outlive.streams import entry_events
from outlive.streams.reading import PAGE

pytestmark = pytest.mark.slow


async def first(events, kind):
    return await anext(event async for event in events if event.kind == kind)


async def look():
    return "seen"


@pytest.mark.parametrize("page_size", [2, PAGE])
async def test_a_reader_that_reconnects_after_every_event_gets_what_one_that_stays_gets(
    ledger, monkeypatch, page_size
):
    monkeypatch.setattr("outlive.streams.reading.PAGE", page_size)
    pick, tries = random.Random(page_size), iter(range(99))
    texts = [f"Reply {n}: " + "ü\0\ud800😀" * 9 for n in range(4)]

    async def model(request, add):
        text = texts[count := sum(message.role == "tool" for message in request)]
        for start in range(0, len(text), 8):
            add(text[start : start + 8])
            await asyncio.sleep(pick.random() * 0.03)
        if next(tries) in (1, 4):
            raise ConnectionError
        reply = calls("look", f"c{count}") if count < 3 else says("")
        return reply.model_copy(update={"text": text})

    async def reconnecting():
        seen = []
        while not seen or seen[-1].kind != "end":
            events = ledger.runs.events("r1", after=seen[-1].cursor if seen else None)
            seen.append(await anext(aiter(events)))
        return seen

    async def staying():
        return [event async for event in ledger.runs.events("r1")]

    chat = Chat(ledger, model, look, live=True, retries=2, backoff=0)
    await chat.enqueue("Go", run_id="r1")
    async with ledger.worker(chat, poll=0.01):
        both = await asyncio.gather(reconnecting(), staying())
    late = await staying()
    for seen in both:
        assert page(seen) == texts == page(late)
        assert len({event.cursor for event in seen if event.kind != "discard"}) == sum(
            event.kind != "discard" for event in seen
        )
        rest = [(e.kind, e.call, e.status) for e in seen if e.kind not in ("text", "discard")]
        assert rest == [(e.kind, e.call, e.status) for e in late if e.kind != "text"]


async def test_pieces_that_are_not_the_start_of_the_reply_are_discarded(ledger):
    gate = asyncio.Event()

    async def model(request, add):
        add("Yes")
        await gate.wait()
        return says("No")

    chat = Chat(ledger, model, live=True)
    await chat.enqueue("Go", run_id="r1")
    async with ledger.worker(chat, poll=0.01):
        begun = await first(events := ledger.runs.events("r1"), "text")
        gate.set()
        assert page([begun, *[event async for event in events]]) == ["No"]


async def test_a_cancellation_discards_the_half_and_a_stale_owner_adds_nothing(ledger):
    gate = asyncio.Event()

    async def model(request, add):
        add("Half")
        await gate.wait()
        add(" and the rest")
        return says("Half and the rest")

    chat = Chat(ledger, model, live=True)
    await chat.enqueue("Go", run_id="r1")
    async with ledger.worker(chat, poll=0.01):
        begun = await first(ledger.runs.events("r1"), "text")
        await ledger.runs.cancel.aio("r1")
        gate.set()
    rest = [event async for event in ledger.runs.events("r1", after=begun.cursor)]
    assert [(e.kind, e.status) for e in rest] == [("discard", None), ("end", "cancelled")]


def test_a_cursor_from_the_end_of_a_failed_run_goes_on_with_its_retry(ledger):
    replies = iter([ConnectionError(), says("Now")])

    def model(request, add):
        if isinstance(reply := next(replies), Exception):
            raise reply
        return reply

    chat = Chat(ledger, model)
    with pytest.raises(ConnectionError):
        chat.run_sync("Go", run_id="r1")
    *_, end = ledger.runs.events("r1")
    chat.resume_sync("r1")
    rest = list(ledger.runs.events("r1", after=end.cursor))
    assert (end.status, page(rest), rest[-1].status) == ("failed", ["Now"], "completed")
    assert [event.kind for event in ledger.runs.events("r1")].count("end") == 1


def test_a_job_has_its_waits_and_its_end_and_a_reader_can_stop_at_a_wait(ledger):
    job = ledger.job(name="job")(lambda: current_run().ask("Sure?"))
    job.run_sync(run_id="r1")
    running, asked, waiting = ledger.runs.events("r1", until="waiting")
    assert (running.status, asked.wait.payload, waiting.run.waits) == (
        "running",
        "Sure?",
        (asked.wait,),
    )
    ledger.waits.answer(asked.wait, "yes", by="ann")
    job.resume_sync("r1")
    assert list(ledger.runs.events("r1", after=waiting.cursor))[-1].run.text == "yes"


def test_a_model_streams_for_a_reader_unless_the_agent_forbids_it(ledger):
    for live, expected in ((None, True), (False, False)):
        asked = []
        chat = Chat(
            ledger,
            lambda _, add, asked=asked: asked.append(add.__self__.is_live) or says("Hi"),
            live=live,
        )
        run = chat.enqueue_sync("Go")
        assert list(ledger.runs.events(run.id, until="now")) == []
        chat.resume_sync(run.id)
        assert (asked, page(ledger.runs.events(run.id))) == ([expected], ["Hi"])


async def test_idle_readers_share_one_poll(ledger, monkeypatch):
    job = ledger.job(name="job")(lambda: "done")
    runs = [await job.enqueue() for _ in range(50)]
    readers = [ledger.runs.events(run.id) for run in runs]
    for run in runs:
        assert [event async for event in ledger.runs.events(run.id, until="now")] == []
    backend, reads, polled = store_of(ledger).database.backend, [], asyncio.Event()
    read, loop = backend.read, asyncio.get_running_loop()

    def counted(apply, *args):
        op = apply.__self__.op
        reads.append(getattr(op, "func", op).__module__.rpartition(".")[2])
        if reads.count("poller") == 5:
            loop.call_soon_threadsafe(polled.set)
        return read(apply, *args)

    monkeypatch.setattr(backend, "read", counted)
    ends = asyncio.gather(*(first(reader, "end") for reader in readers))
    await polled.wait()
    assert reads.count("events") == 50
    await ledger.worker(job).run(until_idle=True)
    assert {event.run.text for event in await ends} == {"done"}


@pytest.mark.parametrize("after", ["x", "1", "1-1_", "9" * 30 + "-1", 7, "99-1"])
def test_a_made_up_cursor_is_refused(ledger, after):
    ledger.job(name="job")(lambda: None).run_sync(run_id="r1")
    with pytest.raises(UsageError, match="cursor"):
        list(ledger.runs.events("r1", after=after))
    with pytest.raises(NotFound):
        list(ledger.scoped("acme").runs.events("r1"))


@pytest.mark.parametrize("words", [0, 200, 200_000])
def test_a_saying_takes_little_beside_its_value_however_long_it_is(sqlite_ledger, words):
    store, pick = store_of(sqlite_ledger), random.Random(0)
    saying = {"text": " ".join(f"{pick.getrandbits(24):x}" for _ in range(words))}
    value = store.pack({"reasoning": "r" * 900, "output": [saying]}, "value")
    entry = type("Row", (), {"value": value, "said": entry_events.pack(store, saying, value)})
    assert entry_events.unpack(store, entry) == saying
    assert len(entry.said) < 40 + len(saying["text"]) / 50


async def test_live_text_is_encrypted_and_survives_a_rotation(url):
    old, new, gate = generate_key("old"), generate_key("new"), asyncio.Event()

    async def model(request, add):
        await current_run().cite.aio("doc")
        add("Sec")
        await gate.wait()
        return says("Secret")

    with Ledger(url, keys=f"{new},{old}") as rotator, Ledger(url, keys=old, encrypt=True) as ledger:
        await Chat(ledger, model).enqueue("Go", run_id="r1")
        async with rotator.worker(Chat(rotator, model, live=True), poll=0.01):
            begun = await first(rotator.runs.events("r1"), "text")
            assert set(await rotator.key_usage.aio()) == {"old"}
            await rotator.reencrypt.aio()
            gate.set()
            await first(rotator.runs.events("r1"), "end")
    with Ledger(url, keys=new) as ledger:
        assert page([begun, *ledger.runs.events("r1", after=begun.cursor)]) == ["Secret"]

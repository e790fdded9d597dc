"""Storing memories: refs, versions, batches, lifetimes, replays and erasure."""

import asyncio
import random
import string
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import func, select

from outlive import (
    LeaseLost,
    Ledger,
    MemoryConflict,
    NotFound,
    UnstorableValue,
    UsageError,
    generate_key,
)
from outlive.base import flow
from outlive.db.declared import metadata
from outlive.memory import erasing


def texts(memories):
    return [memory.text for memory in memories]


def rows(ledger):
    """How many rows each of memory's tables has, where it has any."""
    tables = [t for name, t in metadata.tables.items() if "memor" in name]
    counts = flow.run(
        ledger._store.read(
            lambda tx: {t.name: tx.scalar(select(func.count()).select_from(t)) for t in tables}
        )
    )
    return {name: n for name, n in counts.items() if n and not name.endswith("embedders")}


def test_a_memory_comes_back_as_it_was_stored_after_a_restart(url):
    odd = "NUL \0 surrogate \ud800 emoji 🍵"
    long = "".join(random.Random(1).choices(string.ascii_letters + "é茶", k=500))
    fields = {
        "ref": long + odd,
        "category": "preference",
        "importance": 0.9,
        "metadata": {"big": 2**70, "odd": odd, "day": datetime(2026, 1, 2).date()},
        "happened_at": datetime(2023, 5, 8, tzinfo=UTC),
        "thread": "t1",
    }
    with Ledger(url) as ledger:
        stored = ledger.memory.remember(odd, user=long, space=long * 4, ttl=3600, **fields)
    assert {name: getattr(stored, name) for name in fields} == fields
    assert (stored.text, stored.user, stored.version) == (odd, long, 1)
    assert round((stored.expires_at - stored.created_at).total_seconds()) == 3600
    with Ledger(url) as ledger:
        memory, where = ledger.memory, {"user": long, "space": long * 4}
        assert memory.get(stored.id) == memory.get(ref=stored.ref, **where) == stored
        assert memory.list(**where) == [stored]
        (found,) = memory.recall("surrogate\0\ud800", **where)
        assert found.score > 0
        assert found.model_copy(update={"score": None}) == stored


def test_no_other_user_space_or_tenant_reaches_a_memory(ledger):
    mine = ledger.memory.remember("Drinks green tea", user="ann", ref="drink")
    for memory, where in [
        (ledger.memory, {"user": "bob"}),
        (ledger.memory, {"user": "ann", "space": "work"}),
        (ledger.scoped("acme").memory, {"user": "ann"}),
    ]:
        assert memory.recall("tea", **where) == memory.list(**where) == []
        assert not memory.forget(mine.id, **where)
        assert not memory.forget(ref="drink", **where)
        for read in (memory.get, memory.versions):
            with pytest.raises(NotFound):
                read(mine.id, **where)
    assert not ledger.scoped("acme").memory.forget(mine.id)
    assert ledger.memory.list(user="ann") == [mine]
    assert rows(ledger)["outlive_memory_shelves"] == 1


def test_a_ref_written_again_is_one_memory_that_keeps_its_earlier_texts(ledger):
    memory = ledger.memory
    first = memory.remember("Lives in Oslo", user="ann", ref="home")
    assert memory.remember("Lives in Oslo", user="ann", ref="home") == first
    moved = memory.remember("Lives in Lisbon", user="ann", ref="home")
    assert (moved.id, moved.version, moved.created_at) == (first.id, 2, first.created_at)
    last = memory.remember("Lives in Lisbon", user="ann", ref="home", importance=1)
    assert memory.list(user="ann") == [last]
    assert memory.versions(first.id) == [first, last]
    assert memory.recall("Oslo", user="ann") == []
    assert texts(memory.recall("Lisbon", user="ann")) == ["Lives in Lisbon"]

    assert memory.forget(ref="home", user="ann")
    assert not memory.forget(first.id)
    assert rows(ledger) == {}


def test_concurrent_writers_lose_no_update(url):
    def count_up(_):
        with Ledger(url) as own:
            done = 0
            while done < 5:
                try:
                    seen = own.memory.get(ref="visits", user="ann")
                    version, visits = seen.version, int(seen.text)
                except NotFound:
                    version = visits = 0
                try:
                    own.memory.remember(
                        f"{visits + 1}", user="ann", ref="visits", if_version=version
                    )
                except MemoryConflict:
                    continue
                own.memory.remember("came by", user="ann")
                done += 1

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count_up, range(4)))
    with Ledger(url) as ledger:
        versions = ledger.memory.versions(ref="visits", user="ann")
        assert texts(versions) == [str(n) for n in range(1, 21)]
        assert len(ledger.memory.recall("came", user="ann", limit=50)) == 20


async def test_a_batch_is_stored_whole_and_once_for_its_key(ledger):
    memory, batch = ledger.memory, ["Has a dog", {"text": "Lives in Oslo", "ref": "home"}]
    first, *repeats = await asyncio.gather(
        *(memory.remember_many.aio(batch, user="ann", key="import-1") for _ in range(4))
    )
    assert repeats == [first] * 3
    assert memory.list(user="ann") == first

    memory.forget(first[0].id)
    memory.remember("Lives in Lisbon", user="ann", ref="home")
    assert memory.remember_many(batch, user="ann", key="import-1") == first
    with pytest.raises(MemoryConflict, match="its own key"):
        memory.remember_many(["Has a cat"], user="ann", key="import-1")
    with pytest.raises(MemoryConflict, match="version 2, not 1"):
        stale = {"text": "Lives in Rome", "ref": "home", "if_version": 1}
        memory.remember_many(["Has a cat", stale], user="ann")
    assert texts(memory.list(user="ann")) == ["Lives in Lisbon"]
    assert len(memory.remember_many(["Has a cat"], user="bob", key="import-1")) == 1


def test_a_batch_may_write_one_ref_twice(ledger):
    batch = [{"text": f"Lives in {city}", "ref": "home"} for city in ("Oslo", "Rome", "Bern")]
    assert [m.version for m in ledger.memory.remember_many(batch, user="ann")] == [1, 2, 3]
    assert ledger.memory.recall("Oslo Rome", user="ann") == []
    assert texts(ledger.memory.recall("lives", user="ann")) == ["Lives in Bern"]


def test_lists_come_in_pages_and_by_category(ledger):
    batch = [{"text": f"note {n}", "category": "odd" if n % 2 else None} for n in range(5)]
    stored = ledger.memory.remember_many(batch, user="ann")
    page = ledger.memory.list(user="ann", limit=3)
    rest = ledger.memory.list(user="ann", limit=3, after=page.cursor)
    assert ([*page, *rest], rest.cursor) == (stored, None)
    assert ledger.memory.list(user="ann", category="odd") == stored[1::2]


def test_an_expired_memory_is_gone_before_it_is_purged(ledger, age):
    memory = ledger.memory
    for user in ("ann", "bob", "cy"):
        brief = memory.remember("In Paris this week", user=user, ref="trip", ttl=timedelta(days=7))
    age(6 * 86400)
    memory.remember("In Paris this week", user="ann", ref="trip", ttl=timedelta(days=7))
    age(2 * 86400)
    assert len(memory.recall("Paris", user="ann")) == 1
    assert memory.recall("Paris", user="cy") == memory.list(user="cy") == []
    with pytest.raises(NotFound):
        memory.get(brief.id)

    def purge(limit):
        return flow.run(ledger._store.write(lambda tx: erasing.purge_expired(tx, limit)))

    assert [purge(1), purge(5), purge(5)] == [1, 1, 0]
    age(7 * 86400)
    again = memory.remember("In Rome", user="ann", ref="trip", if_version=0)
    assert memory.versions(again.id) == [again]
    memory.forget(again.id)
    assert rows(ledger) == {}


async def test_a_replayed_run_stores_once_and_undoes_nobody_elses_change(ledger):
    memory, answers = ledger.memory, []

    @ledger.job
    def learn():
        memory.forget(ref="home")
        stored = [memory.remember("Lives in Oslo", ref="home", if_version=0)]
        for _ in range(2):
            stored.append(memory.remember("Called us", metadata={"attempt": len(answers)}))
        answers.append([(m.id, m.version, m.run_id, m.thread, m.user) for m in stored])
        if len(answers) == 1:
            raise RuntimeError("429")

    with pytest.raises(RuntimeError):
        await learn.run(user="ann", tenant="acme", thread="t1", run_id="r1")
    acme = ledger.scoped("acme")
    acme.memory.remember("Lives in Rome", user="ann", ref="home")
    (await learn.resume("r1", tenant="acme")).raise_for_status()
    assert answers[0] == answers[1]
    assert answers[0][0][1:] == (1, "r1", "t1", "ann")
    assert texts(acme.memory.list(user="ann")) == ["Lives in Rome", "Called us", "Called us"]
    assert memory.list(user="ann") == []


async def test_a_run_that_was_erased_can_store_nothing_more(ledger):
    reached, erased, outcome = asyncio.Event(), asyncio.Event(), asyncio.Future()

    async def late():
        await erased.wait()
        await ledger.memory.remember.aio("Too late")

    @ledger.job
    async def learn():
        await ledger.memory.remember.aio("In time")
        outcome.set_result(asyncio.create_task(late()))
        reached.set()
        await erased.wait()

    running = asyncio.create_task(learn.run(user="ann"))
    await reached.wait()
    assert (await ledger.erase.aio(user="ann")).memories == 1
    erased.set()
    with pytest.raises(LeaseLost):
        await outcome.result()
    await asyncio.gather(running, return_exceptions=True)
    assert rows(ledger) == {}


def test_erasure_leaves_nothing_of_one_user_and_all_of_the_others(url):
    def fill(memory, user):
        memory.remember_many(["Has a dog"], user=user, key="import-1", space="work")
        for city in ("Oslo", "Rome"):
            memory.remember(f"Lives in {city}", user=user, ref="home")

    with Ledger(url, embed=lambda texts: [[1, len(text)] for text in texts]) as ledger:
        fill(ledger.memory, "bob")
        fill(ledger.scoped("acme").memory, "ann")
        others = rows(ledger)
        assert len(others) == 6
        fill(ledger.memory, "ann")
        assert ledger.erase(user="ann").memories == 2
        assert rows(ledger) == others
        assert len(ledger.scoped("acme").memory.recall("Rome", user="ann")) == 1


def test_an_encrypted_ledger_searches_memories_that_its_files_do_not_show(tmp_path):
    with Ledger(tmp_path / "x.db", keys=generate_key(), encrypt=True) as ledger:
        for city in ("tromso", "lisbon"):
            ledger.memory.remember_many([{"text": city, "ref": "abode"}], user="ann", key=city)
        assert texts(ledger.memory.recall("lisbon", user="ann")) == ["lisbon"]
        assert texts(ledger.memory.versions(ref="abode", user="ann")) == ["tromso", "lisbon"]
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    assert b"ann" in stored
    assert [word for word in (b"tromso", b"lisbon", b"abod") if word in stored] == []


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda m: m.remember("x"), "whose memory"),
        (lambda m: m.remember(" ", user="ann"), "must not be empty"),
        (lambda m: m.remember(5, user="ann"), "must be a string"),
        (lambda m: m.remember("x", user=7), "user must be a string"),
        (lambda m: m.remember("x", user="ann", importance=3), "from 0 to 1"),
        (lambda m: m.remember("x", user="ann", ttl=-1), "ttl"),
        (lambda m: m.remember("x", user="ann", if_version=1), "needs the ref"),
        (lambda m: m.remember("x", user="ann", metadata={"f": object()}), "metadata"),
        (lambda m: m.remember_many("x", user="ann"), "takes a list"),
        (lambda m: m.remember_many(["x", {"text": "y", "tll": 1}], user="ann"), "ttl"),
        (lambda m: m.recall(None, user="ann"), "query"),
        (lambda m: m.recall("x", user="ann", limit=0), "limit"),
        (lambda m: m.forget(user="ann"), "id or by ref"),
        (lambda m: m.unembedded(), "no embedder"),
    ],
)
def test_bad_input_is_named_before_the_database_is_opened(tmp_path, call, complaint):
    with pytest.raises((UsageError, UnstorableValue), match=complaint):
        call(Ledger(tmp_path / "x.db").memory)
    assert list(tmp_path.iterdir()) == []

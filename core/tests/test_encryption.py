"""Encryption at rest: rows, keys and rotation. The search of whole files is in conformance/."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from sqlalchemy import Column, LargeBinary, MetaData, Table, Text, func, literal, select

from outlive import Ledger, UnreadableValue, UsageError, WrongKey, current_run, generate_key
from outlive.base import flow
from outlive.db import Payload, Query, Secret, marking, payloads, rotation
from outlive.db.cipher import Encryption, place
from outlive.db.declared import metadata
from outlive.db.keys import NoKey, keyring
from outlive.db.query import dialect_insert
from outlive.db.schema import meta
from outlive.errors import DatabaseError
from outlive.history.tables import items
from outlive.history.transcripts import Transcript
from outlive.ledger import as_ledger
from outlive.operating.doctor import examine
from outlive.runs.tables import contents, run_key, runs

OLD, NEW = generate_key("old"), generate_key("new")


def chat(ledger, name="t"):
    return Transcript(ledger._store, "test", name)


def raw(ledger, op):
    """Run `op` on the bytes as they are stored."""
    return ledger._store.database.backend.migrate(op)


def write(ledger, op):
    return flow.run(ledger._store.write(op))


def test_encryption_needs_a_key(sqlite_url):
    with pytest.raises(NoKey, match="encrypt=True needs a key"):
        Ledger(sqlite_url, encrypt=True)
    with pytest.raises(UsageError, match="keys="):
        Ledger(sqlite_url, encrypt=OLD)
    with Ledger(sqlite_url) as ledger, pytest.raises(NoKey):
        ledger.reencrypt()
    with Ledger(sqlite_url, keys=OLD) as ledger, pytest.raises(UsageError, match="not scoped"):
        ledger.scoped("acme").reencrypt()


def test_the_stored_format_does_not_change():
    stored = bytes.fromhex(
        "03b745cde15b78016bdb56fdc114b5c890ae9d202686af95d7e1188e3d915ae1e234d9dd0b0bec064a830f985f"
    )
    keys = Encryption(keyring("k:" + "A" * 43))
    assert keys.decrypt(stored, place(b"outlive_items.payload", [b"\0t", 7])) == b'\x01"hello"'


def test_processes_that_were_open_follow_when_another_turns_encryption_on(connect):
    reader, writer, keyless = connect(OLD), connect(OLD), connect()
    chat(writer).append(["plain"])
    assert chat(reader).read() == chat(keyless).read() == ["plain"]
    assert keyless.key_usage() == {None: 1}

    assert connect(OLD, encrypt=True).runs.list() == []  # opening is enough
    with pytest.raises(WrongKey, match="key 'old', and this process has no keys"):
        chat(keyless).append(["lost"])
    chat(writer).append(["hidden"])
    assert chat(reader).read() == ["plain", "hidden"]
    assert keyless.key_usage() == {None: 1, "old": 1}


def test_a_ledger_made_from_a_url_encrypts_with_the_keys_of_the_environment(
    connect, url, monkeypatch
):
    connect(OLD, encrypt=True).signal("first")
    monkeypatch.setenv("OUTLIVE_KEYS", OLD)
    with as_ledger(url) as ledger:
        ledger.signal("second")
        assert ledger.key_usage() == {"old": 2}


async def test_a_process_without_the_key_changes_and_sends_nothing(connect):
    sent = []

    def declare(ledger):
        refund = ledger.effect(lambda order: sent.append(order), intent="{order}", name="refund")
        return refund, ledger.job(lambda order: refund(order), name="job")

    def everything(tx):
        ours = [table for table in metadata.sorted_tables if table.name != "outlive_commits"]
        return {table.name: set(tx.find(table)) for table in ours}

    ledger = connect(OLD, encrypt=True)
    refund, job = declare(ledger)
    chat(ledger).append(["kept"])
    refund("done")
    await job.enqueue("queued", run_id="r", user="ann")
    before = raw(ledger, everything)

    for wrong, has in [
        (connect(), "no keys"),
        (connect(NEW, encrypt=True), "only 'new'"),
        (connect(generate_key("old")), "another secret under that id"),
    ]:
        its_refund, its_job = declare(wrong)
        for attempt, *args in [
            (chat(wrong).read,),
            (chat(wrong).pop,),
            (chat(wrong).clear,),
            (its_refund, "done"),
            (its_refund, "fresh"),
            (wrong.runs.get, "r"),  # which is lenient with values that it cannot rebuild
            (wrong.runs.cancel, "r"),
            (partial(wrong.erase, user="ann"),),
            *([(wrong.reencrypt,)] if wrong._keys else []),
        ]:
            with pytest.raises(WrongKey, match=has):
                attempt(*args)
        with pytest.raises(WrongKey, match=has):
            await its_job.resume("r")
        with pytest.raises(WrongKey, match=has):
            await wrong.worker(its_job).run(until_idle=True)

    assert raw(ledger, everything) == before
    assert (await job.resume("r")).status == "completed"
    assert (sent, chat(ledger).pop()) == (["done", "queued"], "kept")


async def test_a_worker_that_loses_the_key_in_a_run_stops_and_the_effect_is_not_repeated(connect):
    sent, both = [], connect(NEW, OLD)

    def declare(ledger):
        refund = ledger.effect(lambda: sent.append(1), intent="refund", name="refund")

        def work():
            refund()
            both.reencrypt()
            ledger.signal("rotated")

        return ledger.job(work)

    behind = connect(OLD, encrypt=True, lease=0.5)
    job = declare(behind)
    await job.enqueue(run_id="r")
    with pytest.raises(WrongKey, match="key 'new'"):
        await behind.worker(job, poll=0.01).run()
    assert both.runs.get("r").status == "running"
    await both.worker(declare(both), poll=0.01).run(until_idle=True)
    assert (both.runs.get("r").status, sent) == ("completed", [1])


def test_ciphertext_is_refused_in_any_other_place_and_when_changed(connect):
    ledger = connect(OLD, encrypt=True)
    source, other, theirs = chat(ledger), chat(ledger, "u"), chat(ledger.scoped("acme"))
    for transcript in (source, source, other, theirs):
        transcript.append(["text"])
    stored = raw(ledger, lambda tx: tx.get(items, thread=source.ref.key, seq=1).payload)

    def put(transcript, seq, value):
        where = {"thread": transcript.ref.key, "seq": seq}
        raw(ledger, lambda tx: tx.update(items, where, payload=value))

    for transcript, seq in [(other, 1), (theirs, 1), (source, 2)]:
        put(transcript, seq, stored)
        for read in (transcript.read, transcript.pop):
            with pytest.raises(UnreadableValue, match="moved here from another row"):
                read()
    raw(ledger, lambda tx: tx.delete(items, thread=source.ref.key, seq=2))
    flipped = [stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :] for at in (1, 8, 12, 30)]
    for damaged in [*flipped, stored[:-1], stored[:14], stored[:1]]:
        put(source, 1, damaged)
        with pytest.raises(UnreadableValue, match="damaged"):
            source.pop()
    put(source, 1, stored)
    assert source.pop() == "text"


async def test_a_run_with_swapped_columns_holds_up_neither_other_runs_nor_its_erasure(connect):
    ledger = connect(OLD, encrypt=True)
    seen = []
    job = ledger.job(seen.append, name="job")
    await job.enqueue("input", data="data", run_id="bad", user="ann")
    await job.enqueue("fine", run_id="good")
    where = {"run": run_key("default", "bad")}
    raw(ledger, lambda tx: tx.update(contents, where, input=tx.get(contents, **where).data))

    await ledger.worker(job, poll=0.01).run(until_idle=True)
    assert (seen, ledger.runs.get("good").status) == (["fine"], "completed")
    assert raw(ledger, lambda tx: tx.get(runs, id="bad").status) == "failed"
    with pytest.raises(UnreadableValue):
        ledger.runs.get("bad")
    assert ledger.erase(user="ann").runs == 1


def test_a_new_key_writes_only_from_reencrypt_on_and_then_the_old_one_can_go(connect):
    chat(connect()).append(["plain"])
    behind, ahead = connect(OLD, encrypt=True), connect(NEW, OLD, encrypt=True)
    for ledger in (behind, ahead, behind):
        chat(ledger).append(["old"])
    assert ahead.key_usage() == {None: 1, "old": 3}
    tail = chat(ahead).tail(2)

    assert (ahead.reencrypt(), ahead.reencrypt()) == (4, 0)
    assert chat(ahead).replace_tail(tail, 0, ["new"])
    chat(connect(OLD, NEW)).append(["new"])
    after = connect(NEW)
    chat(after).append(["new"])
    assert chat(after).read() == ["plain", "old", "new", "new", "new"]
    assert after.key_usage() == {"new": 5}
    with pytest.raises(WrongKey, match="key 'new'"):
        chat(behind).append(["lost"])


def interrupt(monkeypatch, batch, action):
    """Call `action` before that batch of a rotation whose batches have two rows."""
    batches, count = rotation._batches, iter(range(1, 1000))

    def counted(stale):
        for rows in batches(stale):
            if next(count) == batch:
                action()
            yield rows

    monkeypatch.setattr(rotation, "BATCH_ROWS", 2)
    monkeypatch.setattr(rotation, "_batches", counted)


def test_an_interrupted_rotation_keeps_both_keys_in_use_and_goes_on_later(connect, monkeypatch):
    chat(connect(OLD, encrypt=True)).append(list(range(7)))
    interrupt(monkeypatch, 3, lambda: 1 / 0)
    both = connect(NEW, OLD)
    with pytest.raises(ZeroDivisionError):
        both.reencrypt()
    assert (both.key_usage(), chat(both).read()) == ({"new": 4, "old": 3}, list(range(7)))
    with pytest.raises(WrongKey, match="key 'old'"):
        chat(connect(NEW)).append(["too soon"])
    assert connect(NEW, OLD).reencrypt() == 3


def test_of_two_rotations_to_different_keys_the_earlier_gives_way(connect, monkeypatch):
    chat(connect(OLD, encrypt=True)).append(list(range(7)))
    interrupt(monkeypatch, 2, connect(OLD, NEW).reencrypt)
    with pytest.raises(UsageError, match="Another reencrypt"):
        connect(NEW, OLD).reencrypt()
    assert chat(connect(OLD)).pop() == 6
    assert connect().key_usage() == {"old": 6}


def test_rotation_rewrites_the_rest_and_reports_a_damaged_value(connect):
    both = connect(OLD, NEW, encrypt=True)
    chat(both).append([1, 2, 3])
    raw(both, lambda tx: tx.update(items, {"seq": 1}, payload=tx.get(items, seq=2).payload))
    with pytest.raises(UnreadableValue, match=r"1 in outlive_items\.payload"):
        connect(NEW, OLD).reencrypt()
    assert (both.key_usage(), chat(both).read(2)) == ({"old": 1, "new": 2}, [2, 3])


def plant(ledger, transcript, value):
    """What someone can do who writes to the database without the key."""
    where, plain = {"thread": transcript.ref.key, "seq": 1}, ledger._store.pack(value, "")
    raw(ledger, lambda tx: tx.update(items, where, payload=plain))


@pytest.mark.slow
@pytest.mark.parametrize("history", ["from the first write", "reencrypted"])
def test_a_plain_payload_is_refused_once_all_are_encrypted(connect, history):
    early = connect(OLD, encrypt=history != "reencrypted")
    chat(early).append(["true"])
    if history == "reencrypted":
        assert chat(early).read() == chat(connect(OLD, encrypt=True)).read() == ["true"]
        connect(OLD).reencrypt()
    plant(early, chat(early), "forged")
    for ledger in (early, connect(OLD), connect(OLD, encrypt=True)):
        with pytest.raises(UnreadableValue, match="not encrypted"):
            chat(ledger).read()
    with pytest.raises(UnreadableValue, match="not encrypted"):
        chat(connect(OLD)).pop()
    with pytest.raises(UnreadableValue, match=r"1 in outlive_items\.payload"):
        connect(NEW, OLD).reencrypt()
    both = connect(NEW, OLD)
    with pytest.raises(UnreadableValue, match="not encrypted"):
        chat(both).read()
    chat(both).clear()
    assert both.reencrypt() == 0


@pytest.mark.slow
def test_taking_the_marks_away_fools_neither_a_process_that_saw_them_nor_a_strict_one(connect):
    chat(connect(OLD, encrypt=True)).append(["true"])
    saw = connect(OLD)
    assert chat(saw).read() == ["true"]
    plant(saw, chat(saw), "forged")

    def said(ledger):
        return [(one.level, one.text[:20]) for one in examine(ledger) if one.check == "encryption"]

    assert said(saw) == [("ok", "A plain payload is r")]
    raw(saw, lambda tx: tx.update(meta, {"id": 1}, encryption=None))
    assert said(saw) == [("failed", "Encryption was on, a")]
    with pytest.raises(DatabaseError, match="no longer marked"):
        chat(saw).append(["in the clear"])
    with pytest.raises(UnreadableValue, match="not encrypted"):
        chat(connect(OLD, encrypt=True)).read()

    raw(saw, lambda tx: tx.update(meta, {"id": 1}, coverage=None))
    for ledger in (saw, connect(OLD, encrypt="strict")):
        with pytest.raises(UnreadableValue, match="not encrypted"):
            chat(ledger).read()
    assert said(saw) == [("warning", "Plain payloads are s")]
    assert chat(connect(OLD, encrypt=True)).read() == ["forged"]  # as an older build's ledger is


@pytest.mark.slow
def test_a_read_that_began_before_reencrypt_ended_still_gets_its_plain_payloads(connect):
    chat(ledger := connect(OLD)).append(["plain"])

    def slow_read(tx):
        tx.get(meta, id=1)
        ledger.reencrypt()
        return [ledger._store.unpack(row.payload) for row in tx.find(items)]

    assert flow.run(ledger._store.read(slow_read)) == ["plain"]


def test_rotation_under_live_writes_loses_none(connect, monkeypatch):
    monkeypatch.setattr(rotation, "BATCH_ROWS", 4)
    live, stop = connect(OLD, NEW, encrypt=True), threading.Event()
    store, rows = live._store, [bytes([n]) for n in range(8)]
    zero = store.pack(0, "")
    write(live, lambda tx: [tx.insert(contents, run=row, input=zero, data=zero) for row in rows])

    def add_one(tx):
        for key in reversed(rows):
            row = tx.get(contents, run=key, lock=True)
            tx.change(contents, row, input=store.pack(store.unpack(row.input) + 1, ""))

    def keep_writing(name):
        count = 0
        while not stop.is_set():
            write(live, add_one)
            chat(live, name).append([count])
            count += 1
        return count

    with ThreadPoolExecutor() as pool:
        writers = {name: pool.submit(keep_writing, name) for name in "ab"}
        try:
            for first, second in [(NEW, OLD), (OLD, NEW), (NEW, OLD)]:
                assert connect(first, second).reencrypt() >= len(rows)
        finally:
            stop.set()
    after, counts = connect(NEW), {name: writer.result() for name, writer in writers.items()}
    assert set(after.key_usage()) == {"new"}
    totals = {store.unpack(row.input) for row in write(after, lambda tx: tx.find(contents))}
    assert totals == {sum(counts.values())} != {0}
    for name, count in counts.items():
        assert chat(after, name).read() == list(range(count))


def test_rotation_waits_for_a_write_that_began_under_the_old_key(postgres_url):
    began = threading.Event()
    waiting = select(func.count()).select_from(Table("pg_locks", MetaData()))
    waiting = waiting.where(
        ~Column("granted").is_(True),
        Column("relation") == func.to_regclass("outlive_commits"),
    )

    def slow(tx):
        began.set()
        while not (rotated.done() or tx.scalar(waiting)):
            pass
        tx.insert(items, thread=b"t", seq=1, payload=live._store.pack("late", ""))

    with (
        Ledger(postgres_url, keys=[OLD, NEW], encrypt=True) as live,
        Ledger(postgres_url, keys=[NEW, OLD]) as rotating,
        ThreadPoolExecutor() as pool,
    ):
        rotated = pool.submit(lambda: began.wait() and rotating.reencrypt())
        write(live, slow)
        assert (rotated.result(), live.key_usage()) == (1, {"new": 1})


notes = Table(
    "notes",
    MetaData(),
    Column("id", Text, primary_key=True),
    Column("name", Text, unique=True),
    Column("body", Payload),
    Column("secret", Secret),
)


def test_a_secret_is_encrypted_in_a_plain_database(connect):
    keyless, keyed = connect(), connect(OLD)
    write(keyless, lambda tx: notes.create(tx.sqlalchemy()))
    value = keyed._store.pack("hunter2", "")
    with pytest.raises(NoKey):
        write(keyless, lambda tx: tx.insert(notes, id="a", secret=value))
    write(keyless, lambda tx: tx.insert(notes, id="b", secret=None))
    write(keyed, lambda tx: tx.insert(notes, id="a", body=value, secret=value))

    stored = write(keyless, lambda tx: tx.get(notes, id="a"))
    assert (stored.body, b"hunter2" in stored.secret) == (value, False)
    with pytest.raises(WrongKey):
        keyless._store.unpack(stored.secret, strict=False)
    assert write(connect(OLD), lambda tx: tx.get(notes, id="a")).secret == value
    assert write(keyed, marking.keys_in_use) is None


async def test_a_run_whose_secrets_a_process_cannot_read_is_left_to_one_that_can(connect):
    def declare(ledger):
        return ledger.job(lambda: len(current_run().settings.secrets), name="job")

    keyed = connect(OLD)
    keyed.settings.update("job", secrets={"token": "hunter2"}, by="ann")
    await declare(keyed).enqueue(run_id="r")
    for wrong in (connect(NEW), connect()):
        with pytest.raises(WrongKey, match="key 'old'"):
            await declare(wrong).resume("r")
        assert keyed.runs.get("r").status == "queued"
    assert (await declare(keyed).resume("r")).output == 1


def test_a_statement_is_encrypted_if_it_shows_the_row_and_otherwise_refused(connect):
    ledger, c = connect(OLD, encrypt=True), notes.c
    write(ledger, lambda tx: notes.create(tx.sqlalchemy()))
    value = ledger._store.pack("text", "")

    def upsert(by, body):
        return lambda dialect: (
            dialect_insert(dialect, notes)
            .values(id="a", name="n", body=value)
            .on_conflict_do_update(index_elements=[by], set_={"body": literal(body, c.body.type)})
        )

    other = notes.alias()
    for statement in [
        notes.insert().values(id="a", name="n", body=value),
        notes.update().where(c.name == "n", c.id == "a").values(body=value),
        upsert(c.id, value),
    ]:
        write(ledger, lambda tx, statement=statement: tx.execute(Query(statement)))
        assert b"text" not in raw(ledger, lambda tx: tx.get(notes, id="a").body)
        assert write(ledger, lambda tx: tx.get(notes, id="a")) == ("a", "n", value, None)
    for statement in [
        select(other.c.body.label("x")),
        select(select(c.id, c.body).subquery().c.body),
        notes.update().values(name="n").returning(c.body),
    ]:
        assert write(ledger, lambda tx, statement=statement: tx.all(statement)) == [(value,)]

    for statement in [
        notes.update().where(c.name == "n").values(body=value),
        notes.update().where((c.id == "a") | (c.id == "b")).values(body=value),
        notes.update().where(c.id == "a").values(secret=c.body),
        notes.update().where(c.id == "a").values(id="b"),
        notes.insert().from_select(["id", "body"], select(c.name, c.body)),
        notes.insert().values([{"id": "b", "body": value}, {"id": "c", "body": value}]),
        upsert(c.name, value),
        select(select(c.body).subquery()),
        select(func.coalesce(c.body, c.secret)),
    ]:
        with pytest.raises(UsageError, match="by this statement"):
            write(ledger, lambda tx, statement=statement: tx.tuples(Query(statement)))
    clearing = notes.update().where(c.name == "n").values(body=None)
    assert write(ledger, lambda tx: tx.execute(clearing)) == 1


def test_every_prebuilt_statement_can_be_decrypted():
    modules = [module for name, module in sys.modules.items() if name.startswith("outlive.")]
    built = [v._statement for module in modules for v in vars(module).values() if type(v) is Query]
    assert sum(bool(payloads.selected(statement)[1]) for statement in built) > 10


# Binary columns that hold no payload, besides primary keys and those named `key` or `..._key`.
READABLE = {
    "digests": "adopted alias claim context conversation effect exchange holder listening ref "
    "reconciler request run scope slot slots space tool_call turn folded folded_user "
    "awaits budget held parent undo undoer undoes within agent source about "
    "instant new_path declared_by caller name target met",
    "ids": "id header",
    "the parts of large values, which encrypt themselves": "content digest",
    "the search index": "entries probe terms vector",
}


def test_every_binary_column_is_a_payload_or_known_to_be_readable():
    """A new one is a `Payload`, or is added here and to the docstring of `db.cipher`."""
    known = {name for names in READABLE.values() for name in names.split()}
    undeclared = [
        str(column)
        for table in metadata.sorted_tables
        for column in table.c
        if type(column.type) is LargeBinary
        and not (column.primary_key or column.name in known or column.name.endswith("key"))
    ]
    assert undeclared == []
    assert all(table.primary_key for table in metadata.sorted_tables if payloads.columns(table))

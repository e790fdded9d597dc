"""Large values and `blobs=`. That each adapter stores one copy is shown in conformance/."""

import asyncio
import os
import random
import select
import shutil
import signal
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from sqlalchemy import make_url, text

from outlive import (
    Applied,
    ConfigurationError,
    DatabaseError,
    DatabaseUnavailable,
    Ledger,
    NotFound,
    OutcomeUnknown,
    UnreadableValue,
    UsageError,
    current_effect,
    generate_key,
)
from outlive.base import flow
from outlive.base.names import new_id
from outlive.db import envelope
from outlive.db.large import boundaries, hold_sync, objects
from outlive.db.large.tables import holds, loose, parts
from outlive.history.tables import items
from outlive.history.transcripts import Transcript
from outlive.operating.backup import back_up
from outlive.operating.blobs import adopt, large_values
from outlive.operating.moving import move_to_postgres
from outlive.runs.tables import contents
from outlive_conformance import postgres
from outlive_conformance.seaweed import BUCKET, seaweed
from outlive_conformance.servers import Missing

pytestmark = pytest.mark.slow

A, B, C = (random.Random(seed).randbytes(200_000) for seed in range(3))
OLD, NEW = generate_key("old"), generate_key("new")


class InFolder:
    kind = objects.Folder

    def __init__(self, path):
        self.location = path

    def all(self):
        return {path: path.read_bytes() for path in self.location.glob("*/*")}

    def set(self, name, data):
        name.unlink() if data is None else name.write_bytes(data)


class InBucket:
    kind = objects.Bucket

    def __init__(self, server):
        prefix = new_id()
        self.location, self.store = f"s3://{BUCKET}/{prefix}", server.store(prefix)

    def all(self):
        names = [one["path"] for one in self.store.list().collect()]
        return {name: bytes(self.store.get(name).bytes()) for name in names}

    def set(self, name, data):
        self.store.delete(name) if data is None else self.store.put(name, data)


@pytest.fixture(scope="module")
def server():
    try:
        with seaweed() as running:
            yield running
    except Missing as missing:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(missing))


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return InBucket(server)


@pytest.fixture
def folder(tmp_path):
    return InFolder(tmp_path / "blobs")


@pytest.fixture
def blobs(request, url):
    """Each database with one kind of store."""
    return request.getfixturevalue("folder" if url.startswith("sqlite") else "bucket")


@pytest.fixture
def connect(url, ledger):
    opened = []

    def connect(where=url, **options):
        opened.append(Ledger(where, **options))
        return opened[-1]

    yield connect
    for one in opened:
        one.close()


def chat(ledger, name="t", user="ann"):
    return Transcript(ledger._store, "test", name, user=user)


def say(ledger, content, **to):
    chat(ledger, **to).append([content.hex(" ")])


def heard(ledger, **to):
    return [bytes.fromhex(one) for one in chat(ledger, **to).read()]


def rows(ledger, table):
    return flow.run(ledger._store.read(lambda tx: tx.find(table)))


def as_released(ledger, op):
    """Like a release that knows nothing of parts."""
    return ledger._store.database.backend.write(op, ledger.tenant)


def troubles(ledger):
    return [said for level, said in large_values(ledger) if level != "ok"]


def after(monkeypatch, owner, name, action):
    """Call `action` once, when that method next returns."""
    method, once = getattr(owner, name), threading.Lock()

    def hooked(*args):
        result = method(*args)
        if once.acquire(blocking=False):
            action()
        return result

    monkeypatch.setattr(owner, name, hooked)


def echo(ledger):
    return ledger.job(lambda value: value, name="echo")


def test_a_part_goes_with_its_last_holder_and_is_never_another_tenants(ledger):
    acme = ledger.scoped("acme")
    for who, user in ((ledger, "ann"), (ledger, "bob"), (acme, "ann")):
        say(who, A, name=user, user=user)
    assert len({row.key for who in (ledger, acme) for row in rows(who, parts)}) == 2
    ledger.erase(user="ann")
    assert heard(ledger, name="bob", user="bob") == [A]
    chat(ledger, "bob", "bob").pop()
    assert heard(acme, name="ann") == [A]
    acme.prune(older_than=0)
    assert [rows(who, table) for who in (ledger, acme) for table in (parts, holds)] == [[]] * 4


def test_a_replaced_value_takes_its_object_along_and_a_refused_one_leaves_none(connect, blobs):
    ledger = connect(blobs=blobs.location)
    job = echo(ledger)
    for value in (A, B):
        job.schedule_sync(value, name="nightly", every=3600)
        assert [envelope.unseal(one) == value for one in blobs.all().values()] == [True]
    job.run_sync(B, run_id="r")
    row = {"thread": b"t", "seq": 1, "stamp": 0}
    for value in (b"small", C):
        row["payload"] = ledger._store.seal(value, "It")
        flow.run(ledger._store.write(lambda tx: tx.insert(items, "ignore", **row)))
    assert (len(blobs.all()), rows(ledger, loose)) == (1, [])


async def test_a_schedule_passes_its_large_input_to_a_run_of_its_own_tenant(connect, blobs):
    ledger = connect(blobs=blobs.location)
    acme, seen = ledger.scoped("acme"), []
    await acme.job(seen.append, name="job").schedule(A, name="soon", at=datetime.now(UTC))
    await ledger.worker(ledger.job(seen.append, name="job"), poll=0.01).run(until_idle=True)
    acme.schedules.delete("soon")
    assert (seen, [run.input for run in acme.runs.list()], len(blobs.all())) == ([A], [A], 1)


def test_a_writer_stores_anew_what_was_released_under_it(postgres_url, monkeypatch):
    with Ledger(postgres_url) as ledger, ThreadPoolExecutor(1) as other:
        say(ledger, A)
        lock = hold_sync.Holds.__init__

        def release_first(*args):
            monkeypatch.undo()
            other.submit(chat(ledger).pop).result()
            lock(*args)

        monkeypatch.setattr(hold_sync.Holds, "__init__", release_first)
        say(ledger, A, name="other")
        assert heard(ledger, name="other") == [A]


def test_writers_readers_and_pruning_of_one_content_lose_nothing(connect, blobs):
    ledger = connect(blobs=blobs.location)

    def churn(name):
        for _ in range(5):
            say(ledger, A, name=name)
            assert heard(ledger, name=name) == [A]
            assert heard(ledger, name="a") in ([], [A])
            chat(ledger, name).pop()
            ledger.prune(older_than=3600)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, "abc"))
    assert (blobs.all(), rows(ledger, parts), rows(ledger, loose)) == ({}, [], [])


def test_prune_collects_what_an_earlier_release_left_and_moves_parts_out(connect, blobs):
    for name, content in (("kept", A), ("deleted", B)):
        say(connect(), content, name=name)
    ledger = connect(blobs=blobs.location)
    as_released(ledger, lambda tx: tx.delete(items, thread=chat(ledger, "deleted").ref.key))
    ledger.prune(older_than=3600)
    assert [row.content for row in rows(ledger, parts)] == [None]
    assert (len(blobs.all()), heard(connect(), name="kept")) == (1, [A])


def test_a_kill_between_object_and_row_leaves_an_orphan_for_prune_or_erase(
    connect, blobs, spawn, monkeypatch
):
    ledger = connect(blobs=blobs.location)
    say(ledger, A, user="bob")

    def die_after_upload():
        after(monkeypatch, blobs.kind, "put", lambda: os.kill(os.getpid(), signal.SIGKILL))
        say(ledger, B, name="cut")

    for collect in (lambda: ledger.erase(user="ann"), lambda: ledger.prune(older_than=0)):
        (child := spawn(die_after_upload)).join()
        assert (child.exitcode, len(blobs.all())) == (-signal.SIGKILL, 2)
        assert (heard(ledger, name="cut"), troubles(ledger)) == ([], [])
        collect()
        assert len(blobs.all()) == len(rows(ledger, parts)) <= 1


@pytest.mark.parametrize("lands_late", [False, True])
def test_a_writer_whose_upload_is_collected_uploads_again(connect, blobs, monkeypatch, lands_late):
    ledger, put, pruned = connect(blobs=blobs.location), blobs.kind.put, []

    def slow(*args):
        monkeypatch.setattr(blobs.kind, "put", put)
        steps = [lambda: put(*args), lambda: pruned.append(connect().prune(older_than=0))]
        for step in steps[:: -1 if lands_late else 1]:
            step()

    monkeypatch.setattr(blobs.kind, "put", slow)
    say(ledger, A)
    assert (pruned[0].other, heard(ledger), len(blobs.all())) == ({"objects": 1}, [A], 1)


def test_a_deletion_that_is_killed_after_its_commit_is_finished_by_the_next(
    connect, folder, spawn, monkeypatch
):
    ledger = connect(blobs=folder.location)
    echo(ledger).run_sync(A, thread="t", user="ann")

    def die_before_removal():
        monkeypatch.setattr(folder.kind, "delete", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        ledger.threads.delete("t")

    spawn(die_before_removal).join()
    assert len(folder.all()) == 1 and "1 objects of removed records" in troubles(ledger)[0]
    with pytest.raises(NotFound):
        connect().threads.delete("t")
    assert folder.all() == {}


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_lost_object_fails_its_run_alone_and_the_same_content_mends_it(connect, blobs, fault):
    ledger = connect(blobs=blobs.location)
    job = echo(ledger)
    job.enqueue_sync(A, run_id="bad", user="ann")
    [(name, stored)] = blobs.all().items()
    blobs.set(name, None if fault == "missing" else stored[:-1] + bytes([stored[-1] ^ 1]))
    job.enqueue_sync(B, run_id="good")
    asyncio.run(ledger.worker(job, poll=0.01).run(until_idle=True))
    assert ledger.runs.get("good").output == B
    with pytest.raises(UnreadableValue, match=f"{os.path.basename(name)} .* is {fault}"):
        ledger._store.unseal(next(r.input for r in rows(ledger, contents) if r.input[0] != 1))
    [said] = troubles(ledger)
    assert os.path.basename(name) in said and said.endswith(f"is {fault}.")

    assert job.run_sync(A, user="ann").output == A
    assert (ledger.runs.get("bad").input, troubles(ledger), len(blobs.all())) == (A, [], 2)
    for name in blobs.all():
        blobs.set(name, None)
    assert ledger.erase(user="ann").runs == 2


def test_objects_are_encrypted_and_rotated_and_bound_to_their_part(connect, blobs):
    job = echo(connect(blobs=blobs.location))
    job.run_sync(A, run_id="a")
    digests = {row.digest for row in rows(job.ledger, parts)}
    for keys in ([OLD], [NEW, OLD]):
        before, ledger = blobs.all(), connect(keys=keys)
        usage = ledger.key_usage()
        assert ledger.reencrypt() == sum(usage.values())
        [(name, stored)] = blobs.all().items()
        assert name not in before and A[:64] not in stored
        digests |= {row.digest for row in rows(ledger, parts)}
    ledger = connect(keys=NEW)
    assert (ledger.key_usage(), len(digests)) == ({"new": sum(usage.values())}, 3)
    assert (echo(ledger).run_sync(A).output, len(blobs.all())) == (A, 1)

    say(ledger, B)
    [other] = blobs.all().keys() - {name}
    blobs.set(other, stored)
    with pytest.raises(UnreadableValue, match="is damaged"):
        heard(ledger)
    with pytest.raises(UnreadableValue, match="1 in outlive_parts"):
        connect(keys=[OLD, NEW]).reencrypt()


def test_an_effects_result_waits_for_a_store_that_is_down(connect, bucket, server, monkeypatch):
    down, events = threading.Event(), []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", server.port)) as far:
                other = {self.request: far, far: self.request}
                while data := (end := select.select(other, [], [])[0][0]).recv(2**16):
                    if down.is_set():
                        events.append("cut off")
                        down.clear()
                        break
                    other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_address[1]}")

        @connect(blobs=bucket.location).effect(intent="scan")
        def scan():
            events.append("scan")
            down.set()
            return A

        assert (scan(), scan(), events) == (A, A, ["scan", "cut off"])
        relay.shutdown()


@pytest.mark.parametrize(
    "during", [(boundaries, "cut"), (objects.Folder, "put")], ids=["try", "put"]
)
async def test_a_cancelled_write_ends_before_a_later_one(connect, folder, monkeypatch, during):
    ledger, loop = connect(blobs=folder.location), asyncio.get_running_loop()
    say(ledger, A)
    after(monkeypatch, *during, lambda: loop.call_soon_threadsafe(task.cancel))
    task = asyncio.create_task(chat(ledger).append.aio([B.hex(" ")]))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert heard(ledger) == [A, B]


def test_a_folder_that_is_away_fails_no_run_and_erases_nothing_by_halves(connect, folder):
    ledger = connect(blobs=folder.location, timeout=0.2)
    job, away = echo(ledger), folder.location.with_name("away")
    job.enqueue_sync(A, run_id="r")
    say(ledger, B)
    folder.location.rename(away)
    for call in (lambda: job.resume_sync("r"), lambda: ledger.erase(user="ann")):
        with pytest.raises(DatabaseUnavailable, match="object store"):
            call()
    with pytest.raises(DatabaseUnavailable):
        troubles(ledger)
    away.rename(folder.location)
    ledger.erase(user="ann")
    assert (job.resume_sync("r").output, len(folder.all())) == (A, 1)


def test_a_transactional_effect_runs_once_for_a_large_result(connect, folder):
    ledger, results = connect(blobs=folder.location), []

    @ledger.effect(intent="scan", transactional=True)
    def scan(page):
        current_effect().connection.execute(text("SELECT 1"))
        results.append(os.urandom(200_000))
        return results[-1]

    assert [scan(A)] == [scan(A)] == results
    ledger.prune(older_than=3600)
    assert len(folder.all()) == 2


def test_many_objects_take_few_tries(connect, folder):
    ledger, tries = connect(blobs=folder.location), []
    say(ledger, A)
    many = [ledger._store.seal(os.urandom(140_000), "It") for _ in range(20)]

    def write(tx):
        tries.append("write")
        for seq, payload in enumerate(many):
            tx.insert(items, thread=b"t", seq=seq, stamp=0, payload=payload)

    def read(tx):
        tries.append("read")
        return [tx.get(items, thread=b"t", seq=seq).payload for seq in range(20)]

    flow.run(ledger._store.write(write))
    assert flow.run(ledger._store.read(read)) == many
    assert tries == ["write", "write", "read", "read"]


def test_another_location_is_refused_until_the_objects_are_said_to_be_there(connect, folder):
    say(connect(blobs=folder.location.as_uri()), A)
    modes = {path.stat().st_mode & 0o077 for path in (folder.location, *folder.location.rglob("*"))}
    new = folder.location.with_name("new")
    for call in (lambda ledger: ledger.signal("small"), heard):
        with pytest.raises(DatabaseError, match=f"keeps its objects in {folder.location}"):
            call(connect(blobs=new))
    (new / next(folder.location.iterdir()).name).mkdir(parents=True)
    with pytest.raises(UsageError, match="lacks 1 of"):
        adopt(connect(), str(new))
    shutil.copytree(folder.location, new, dirs_exist_ok=True)
    adopt(connect(), str(new))
    shutil.rmtree(folder.location)
    assert (modes, heard(connect()), heard(connect(blobs=new))) == ({0}, [A], [A])


def test_a_copy_of_the_database_removes_none_of_its_originals_objects(
    request, url, connect, folder, tmp_path
):
    with Ledger(url, blobs=folder.location) as ledger:
        say(ledger, A)
    if url.startswith("sqlite"):
        copy = shutil.copy(make_url(url).database, tmp_path / "copy.db")
    else:
        copying = postgres.scratch_database(request.getfixturevalue("postgres_server"), url)
        copy = copying.__enter__()
        request.addfinalizer(lambda: copying.__exit__(None, None, None))
    say(ledger := connect(), B)
    stranger = connect(tmp_path / "other.db", blobs=folder.location)
    with Ledger(copy) as restored:
        stranger.prune(older_than=0)
        for remove in (lambda: restored.prune(older_than=0), lambda: restored.erase(user="ann")):
            with pytest.raises(DatabaseError, match="is a copy"):
                remove()
        assert heard(ledger) == [A, B] and "is a copy" in troubles(restored)[0]
        adopt(restored, str(folder.location))
        restored.erase(user="ann")
    assert len(folder.all()) == 1


def test_a_backup_holds_the_objects_of_its_snapshot(sqlite_url, folder, tmp_path, monkeypatch):
    with Ledger(sqlite_url, blobs=folder.location, keys=OLD, encrypt=True) as ledger:
        for name, content in (("a", A), ("b", B), ("c", C)):
            say(ledger, content, name=name)
        get = folder.kind.get

        def replace_first(*args):
            monkeypatch.undo()
            chat(ledger, "b").pop()
            return get(*args)

        monkeypatch.setattr(folder.kind, "get", replace_first)
        with Ledger(sqlite_url) as keyless:
            back_up(keyless, tmp_path / "backup.db")
    shutil.rmtree(folder.location)
    with Ledger(tmp_path / "backup.db", keys=OLD, blobs=folder.location) as restored:
        assert [heard(restored, name=name) for name in "abc"] == [[A], [], [C]]
        restored.prune(older_than=3600)
        assert (len(folder.all()), troubles(restored)) == (2, [])


def test_objects_follow_a_ledger_that_moves_to_postgres(sqlite_url, postgres_url, folder):
    with Ledger(sqlite_url, blobs=folder.location) as old, Ledger(postgres_url) as new:
        say(old, A)
        move_to_postgres(old, new)
        assert heard(new) == [A]
        new.erase(user="ann")
    assert folder.all() == {}


def test_every_shard_learns_of_the_store(postgres_url, folder):
    tenants = [f"tenant {number}" for number in range(6)]
    with Ledger(postgres_url, schema="s", shards=3, blobs=folder.location) as first:
        first.signal("hello")
    with Ledger(postgres_url, schema="s", keys=OLD) as ledger:
        for tenant in tenants:
            say(ledger.scoped(tenant), A)
        assert (ledger.reencrypt(), len(folder.all()), troubles(ledger)) == (13, 6, [])
        for tenant in tenants:
            assert heard(ledger.scoped(tenant)) == [A]
            ledger.scoped(tenant).erase(user="ann")
    assert folder.all() == {}


def test_a_ready_store_is_remembered_without_its_secret(sqlite_url, bucket, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with Ledger(sqlite_url, blobs=bucket.store) as ledger:
        say(ledger, A)
        [(recorded,)] = as_released(
            ledger, lambda tx: tx.tuples(text("SELECT large FROM outlive_meta"))
        )
    assert "http://127.0.0.1" in recorded and os.environ["AWS_SECRET_ACCESS_KEY"] not in recorded
    with Ledger(sqlite_url) as ledger:
        assert heard(ledger) == [A]


def test_a_mistyped_bucket_is_not_remembered(sqlite_url, bucket):
    with Ledger(sqlite_url, blobs="s3://mistyped/x", timeout=0) as ledger:  # noqa: SIM117
        with pytest.raises(DatabaseUnavailable, match="no such bucket"):
            ledger.signal("hello")
    with Ledger(sqlite_url, blobs=bucket.location) as ledger:
        say(ledger, A)
    assert len(bucket.all()) == 1


@pytest.mark.parametrize(
    "given", ["", 7, b"x", "s3://", "ftp://x/y", "s3://key:hunter2@b/p", "s3://b/p?key=hunter2"]
)
def test_what_is_no_location_is_refused(given):
    with pytest.raises(ConfigurationError, match="blobs=") as refusal:
        Ledger(":memory:", blobs=given)
    assert "hunter2" not in str(refusal.value)


def test_a_copy_that_is_moved_is_still_a_copy(sqlite_url, postgres_url, folder, tmp_path):
    with Ledger(sqlite_url, blobs=folder.location) as ledger:
        say(ledger, A)
    copy = shutil.copy(make_url(sqlite_url).database, tmp_path / "rehearsal.db")
    with Ledger(copy) as old, Ledger(postgres_url) as new:
        move_to_postgres(old, new)
        with pytest.raises(DatabaseError, match="is a copy"):
            new.erase(user="ann")
    with Ledger(sqlite_url) as ledger:
        assert heard(ledger) == [A]


def test_an_effects_result_stays_in_the_database_while_the_store_is_down(connect, folder):
    ledger, away = connect(blobs=folder.location, timeout=0.5), folder.location.with_name("away")
    echo(ledger).run_sync(A)

    @ledger.effect(intent="scan")
    def scan():
        folder.location.rename(away)
        return [A, B]

    assert scan() == scan() == [A, B]
    away.rename(folder.location)
    ledger.prune(older_than=3600)
    assert {row.content for row in rows(ledger, parts)} == {None}
    assert scan() == [A, B]


async def test_an_object_that_cannot_be_fetched_holds_up_no_other_run(connect, folder):
    ledger, seen = connect(blobs=folder.location, timeout=0.5), asyncio.Queue()

    @ledger.job(name="job")
    async def job(value):
        seen.put_nowait(value)

    await job.enqueue(A)
    await job.schedule(A, name="soon", at=datetime.now(UTC))
    [(name, stored)] = folder.all().items()
    name.unlink()
    name.mkdir()  # which not even root can read
    for value in (B, "small"):
        await job.enqueue(value)
    async with ledger.worker(job, poll=0.01):
        assert {await seen.get(), await seen.get()} == {B, "small"}
        name.rmdir()
        folder.set(name, stored)
        assert [await seen.get(), await seen.get()] == [A, A]


async def test_a_large_result_that_a_worker_reconciles_is_an_object(connect, folder):
    ledger = connect(blobs=folder.location)
    verdict = None

    @ledger.effect(intent="scan", reconcile=lambda effect: verdict)
    def scan():
        raise TimeoutError

    with pytest.raises(OutcomeUnknown):
        await asyncio.to_thread(scan)
    verdict = Applied(A)
    async with ledger.worker(echo(ledger), poll=0.01):
        while await ledger.effects.list.aio(state="unknown"):
            await asyncio.sleep(0.01)
    assert ([one.result for one in ledger.effects.list()], len(folder.all())) == ([A], 1)


def test_a_value_is_cut_while_others_write(connect, monkeypatch):
    ledger, huge = connect(timeout=1), os.urandom(2**19)
    say(ledger, A)
    after(monkeypatch, boundaries, "cut", lambda: say(ledger, b"small"))
    say(ledger, huge)
    assert heard(ledger) == [A, b"small", huge]


@pytest.mark.parametrize("value", [None, ["x", "y", "z"]])
def test_a_payload_that_passes_for_a_frame_is_damaged(ledger, value):
    echo(ledger).enqueue_sync(value, run_id="r", user="ann")
    [row] = rows(ledger, contents)
    wrong = envelope.FRAME + row.input[1:]
    as_released(ledger, lambda tx: tx.update(contents, {"run": row.run}, input=wrong))
    assert [run.damaged for run in ledger.runs.list()] == [("input",)]
    assert ledger.erase(user="ann").runs == 1

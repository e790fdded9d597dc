"""`outlive migrate --from` puts each tenant's records where a sharded ledger looks for them."""

import contextlib
import itertools
import json
import os
import random
import signal
import warnings

import pytest
import sqlalchemy as sa

from outlive import (
    ConfigurationError,
    DatabaseUnavailable,
    Ledger,
    OutliveError,
    SchemaMismatch,
    current_run,
    generate_key,
)
from outlive.base import flow
from outlive.db.layout import Layout
from outlive.db.postgres import Postgres
from outlive.db.schema import meta
from outlive.history.checkpoints.tables import tombstones
from outlive.operating import moving, row_copies, shard_placement
from outlive.operating.doctor import examine
from outlive.operating.survey import in_each_shard
from outlive.runs.tables import turns

pytestmark = pytest.mark.slow

TENANTS = ["default", "acme", "zeta", "omega", "initech", "hooli"]


def at(url, schema, shards):
    return f"{url.partition('?')[0]}?schema={schema}&shards={shards}"


def move(source, target):
    with Ledger(source) as old, Ledger(target) as new:
        return moving.move_to_postgres(old, new)


def bank(ledger, sent):
    return ledger.effect(intent="pay:{order}", name="pay")(lambda order: sent.append(order))


def stored(ledger, shard):
    """Every row of a shard, as it is stored, also while the shard is shut."""

    def read(tx):
        tables = shard_placement.record_tables()
        return {(t.name, repr(row)) for t in tables for row in tx.tuples(sa.select(t))}

    return ledger._store.database.backend.migrate(read, shard)


def shards_of(ledger):
    return flow.run(ledger._store.shards())


def test_every_table_has_a_rule_and_the_tenants_here_fill_every_shard():
    for table in shard_placement.record_tables():
        if "tenant" not in table.c and table.name != "outlive_memory_embedders":
            assert set(shard_placement.columns_to_follow(table)) <= set(table.c.keys())
    with pytest.raises(LookupError):
        shard_placement.columns_to_follow(sa.Table("new", sa.MetaData(), sa.Column("run", sa.Text)))
    for count in (2, 3):
        assert set(map(Layout("a", count).shard_of, TENANTS)) == set(range(count))


def embedder(scale):
    return lambda texts: [[1.0, scale * text.count("a"), text.count("e")] for text in texts]


def work(ledger, sent):
    pay = bank(ledger, sent)

    def order():
        pay(current_run().tenant)
        return current_run().ask("More?")

    return ledger.job(order, name="order")


def test_tenants_keep_their_records_as_shards_are_split_and_merged(
    sqlite_url, postgres_url, monkeypatch
):
    monkeypatch.setattr(row_copies, "_BATCH_ROWS", 5)
    monkeypatch.setattr(row_copies, "_BATCH_BYTES", 400)
    key, sent = generate_key(), []
    urls = [sqlite_url, *(at(postgres_url, f"of_{count}", count) for count in (3, 2, 1))]
    for step, url in enumerate(urls):
        if step:
            move(urls[step - 1], url)
        # Each shard makes shelves of its own, and meets the embedders in another order.
        for scale in (1, 9):
            with Ledger(url, keys=key, encrypt=True, embed=embedder(scale)) as ledger:
                for tenant in TENANTS[scale > 1 :: 2]:
                    own = ledger.scoped(tenant)
                    own.memory.remember_many([f"{tenant} tea"], user=f"u{step}", key="batch")
                    for user in (f"u{earlier}" for earlier in range(step + 1)):
                        own.memory.remember_many([f"{tenant} tea"], user=user, key="batch")
                        assert [one.text for one in own.memory.list(user=user)] == [f"{tenant} tea"]
                    assert own.memory.unembedded() == 0
                    assert own.settings.update("a", {"n": step}, by="ann").version == step + 1
                    job = work(own, sent)
                    if step:
                        own.waits.answer(*own.runs.get(f"r{step - 1}").waits, "no", by="ann")
                        assert job.resume_sync(f"r{step - 1}").output == "no"
                    assert job.run_sync(run_id=f"r{step}", thread="t").status == "waiting"
                assert None not in ledger.key_usage()
                failed = {found.check for found in examine(ledger) if found.level == "failed"}
                assert failed <= {"settings"}  # a test's server may not sync
                if step == 1 and scale == 1:
                    rows = [stored(ledger, shard) for shard in range(3)]
                    assert {table for table, _ in rows[0] & rows[1]} == {"outlive_settings"}
                    oldest = in_each_shard(ledger._store, lambda tx: tx.get(meta, id=1))
                    assert [row.oldest_build for row in oldest] == [2] * 3
    assert sorted(sent) == sorted(TENANTS)


def test_a_row_that_went_to_every_shard_comes_back_as_its_tenant_left_it(sqlite_url, postgres_url):
    sharded, plain = at(postgres_url, "a", 3), at(postgres_url, "b", 1)

    def write(store, position, slots):
        def op(tx):
            tx.insert(turns, "update", key=b"turn", framework="job", last_position=position)
            tx.insert(tombstones, "update", thread=b"thread", slots=slots)

        flow.run(store.write(op))

    with Ledger(sqlite_url) as ledger:
        write(ledger._store, 1, b"old")
    move(sqlite_url, sharded)
    with Ledger(sharded) as ledger:
        write(shards_of(ledger)[1], 2, b"new")
    move(sharded, plain)
    with Ledger(plain) as ledger:
        found = flow.run(ledger._store.read(lambda tx: (*tx.find(turns), *tx.find(tombstones))))
    assert (found[0].last_position, found[1].slots) == (2, b"oldnew")


def test_large_values_move_and_their_objects_become_the_targets(sqlite_url, postgres_url, tmp_path):
    image, folder = random.Random(1).randbytes(3_000_000), tmp_path / "blobs"
    with Ledger(sqlite_url, blobs=folder) as old:
        for tenant in TENANTS[:3]:
            old.job(lambda _: None, name="job").run_sync(image, run_id="r", tenant=tenant)
    assert len(list(folder.glob("*/*"))) == 3
    move(sqlite_url, target := at(postgres_url, "a", 3))
    with Ledger(target) as new:
        assert sum(table == "outlive_holds" for n in range(3) for table, _ in stored(new, n)) == 3
        for tenant in TENANTS[:3]:
            assert new.scoped(tenant).runs.get("r").input == image
            new.scoped(tenant).prune(older_than=0)
    assert list(folder.glob("*/*")) == []


@pytest.fixture
def ends(postgres_url):
    """A ledger of two shards in which each tenant has paid, and an empty one."""
    source, target = at(postgres_url, "old", 2), at(postgres_url, "new", 2)
    with Ledger(source) as ledger:
        for tenant in TENANTS:
            bank(ledger.scoped(tenant), [])("17")
    return source, target


def writable(ledger):
    """For each shard, whether a process that is connected could begin to send."""

    def can_write(store):
        with contextlib.suppress(SchemaMismatch):
            return flow.run(store.write(lambda _: True))
        return False

    return [can_write(store) for store in shards_of(ledger)]


def nothing_is_paid_again(url):
    sent = []
    with Ledger(url) as ledger:
        for tenant in TENANTS:
            bank(ledger.scoped(tenant), sent)("17")
    return not sent


@contextlib.contextmanager
def after_each_change(happen):
    """Call `happen` with a count, after each commit of a move that has changed something."""
    migrate, changes = Postgres.migrate, itertools.count(1)

    def watched(backend, op, shard=0):
        changed = sa.text("SELECT txid_current_if_assigned()")
        result, has_changed = migrate(backend, lambda tx: (op(tx), tx.scalar(changed)), shard)
        if has_changed:
            happen(next(changes))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Postgres, "migrate", watched)
        yield


def has_left(ledger):
    mark = ledger._store.database.backend.migrate(lambda tx: tx.get(meta, id=1).move)
    return json.loads(mark)[0] == "left"


def is_killed_at(change, source, target):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            with after_each_change(lambda n: n == change and os.kill(os.getpid(), signal.SIGKILL)):
                move(source, target)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def test_a_kill_after_any_commit_leaves_one_live_copy_at_most_and_is_finished(ends, postgres_url):
    source, target = ends
    with Ledger(source) as old, Ledger(target) as new:
        assert writable(old) == writable(new) == [True, True]
        whole, change, seen = [stored(old, 0), stored(old, 1)], 1, set()
        while is_killed_at(change, source, target):
            was, now = writable(old), writable(new)
            rows = [stored(new, 0), stored(new, 1)]
            if any(now):
                assert (rows, was) in (([set(), set()], [True, True]), (whole, [False, False]))
            seen.add((*was, *now))
            if not now[0]:
                with Ledger(target) as late, pytest.raises(SchemaMismatch, match="run it again"):
                    late.runs.list()
            if has_left(old) and not any(now):
                with pytest.raises(OutliveError, match="moved already"):
                    move(source, at(postgres_url, "second", 1))
            change = 1 if has_left(old) else change + 1
        assert (len(seen), writable(old), writable(new)) == (7, [False] * 2, [True] * 2)
    assert nothing_is_paid_again(target)


def test_a_failure_opens_the_source_again_unless_it_has_left(ends):
    source, target = ends
    with Ledger(source) as old, Ledger(target) as new:
        assert writable(old) == writable(new) == [True, True]
        for change in itertools.count(1):

            def lose_the_reply(number, change=change):
                if number == change:
                    raise DatabaseUnavailable("The connection is lost.")

            with after_each_change(lose_the_reply), pytest.raises(DatabaseUnavailable):
                move(source, target)
            if has_left(old):
                break
            assert writable(old) == writable(new) == [True, True]
            assert stored(new, 0) | stored(new, 1) == set()
        assert writable(old) == writable(new) == [False, False]
    move(source, target)
    assert nothing_is_paid_again(target)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_of_two_moves_at_once_only_the_later_opens_its_target(ends, postgres_url, elsewhere):
    source, target = ends
    later, leave = at(postgres_url, "other", 1) if elsewhere else target, moving._Source.leave

    def overtaken(self):
        patch.undo()
        move(source, later)
        leave(self)

    with pytest.MonkeyPatch.context() as patch, Ledger(source) as old:
        shards_of(old)
        patch.setattr(moving._Source, "leave", overtaken)
        with pytest.raises(OutliveError, match="taken this move over"):
            move(source, target)
        assert writable(old) == [False, False]
    assert nothing_is_paid_again(later)
    with Ledger(target) as first:
        assert len(first.effects.list()) == (0 if elsewhere else 1)


def test_what_is_refused_leaves_every_shard_in_use(ends, sqlite_url, postgres_url):
    source, target = ends
    second = next(tenant for tenant in TENANTS if Layout("a", 2).shard_of(tenant) == 1)

    def refused(why, source=source, target=target):
        with pytest.raises(OutliveError, match=why):
            move(source, target)

    with Ledger(source) as old, Ledger(sqlite_url) as file:
        busy = old.scoped(second).job(lambda: refused("runs: 1"), name="busy")
        busy.run_sync().raise_for_status()
        refused("same ledger", target=source)
        child = file.scoped("acme").job(lambda: None, name="child")
        file.job(lambda: current_run().start(child).id, name="parent").run_sync().raise_for_status()
        refused("already holds a ledger", source=sqlite_url, target=source)
        refused("shards would part them", source=sqlite_url)
        assert is_killed_at(2, source, target)
        refused("a part of another ledger", source=sqlite_url)
        assert writable(old) + writable(file) == [True] * 3


def test_a_schema_that_would_hide_the_source_from_its_processes_is_refused(postgres_url):
    with Ledger(postgres_url) as old:
        bank(old, [])("17")
        user = flow.run(old._store.read(lambda tx: tx.scalar(sa.text("SELECT current_user"))))
        with pytest.raises(ConfigurationError, match="search path"):
            move(postgres_url, at(postgres_url, user, 2))
        assert len(old.effects.list()) == 1

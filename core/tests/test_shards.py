"""A ledger in a schema of its own, and spread over several."""

import asyncio
import contextlib
import os
import re
import signal
import threading
from collections import defaultdict

import psycopg
import pytest
from sqlalchemy import text
from working import work_off

from outlive import (
    Applied,
    ConfigurationError,
    DatabaseError,
    Ledger,
    Limit,
    SchemaMismatch,
    UsageError,
    current_effect,
    current_run,
    generate_key,
)
from outlive.base import flow
from outlive.db import leases, migrations, shard_activity
from outlive.db.layout import Layout
from outlive.db.pipeline import Pipeline
from outlive.operating.opening import migrate
from outlive.runs.tables import runs
from outlive.worker import rounds
from outlive_conformance import postgres
from outlive_conformance.servers import pgbouncer

pytestmark = pytest.mark.slow

TENANTS = ["acme", "default", "initech"]
"""In the order of their shards."""


def sql(url, statement, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None


def schemas(url):
    listed = "SELECT schemaname FROM pg_tables WHERE tablename = 'outlive_runs' ORDER BY 1"
    return [name for (name,) in sql(url, listed)]


@pytest.fixture(scope="module")
def original(postgres_server):
    with postgres.scratch_database(postgres_server) as url:
        with Ledger(url, schema="agents", shards=3) as ledger:
            ledger.runs.list()
        yield url


@pytest.fixture
def url(postgres_server, original):
    with postgres.scratch_database(postgres_server, original) as url:
        yield url


@pytest.fixture
def ledger(url):
    with Ledger(url, schema="agents", shards=3) as ledger:
        yield ledger


@pytest.fixture
def other(url):
    """As another process has it, which was not told of the shards."""
    with Ledger(f"{url}?schema=agents") as ledger:
        yield ledger


@pytest.fixture
def transactions(monkeypatch):
    """The text of each one's statements, as they are sent to the server."""
    done, under_way, flush = [], defaultdict(list), Pipeline.flush

    def watch(self):
        under_way[self] += [text.decode() for (text, _), *_ in self._queued]
        try:
            flush(self)
        finally:
            if self.status == psycopg.pq.TransactionStatus.IDLE and under_way[self]:
                done.append(under_way.pop(self))

    def begin(self, schema):  # a rollback passes the pipeline by
        if self.status == psycopg.pq.TransactionStatus.IDLE and under_way[self]:
            done.append(under_way.pop(self))
        use_schema(self, schema)

    use_schema = Pipeline.use_schema
    monkeypatch.setattr(Pipeline, "flush", watch)
    monkeypatch.setattr(Pipeline, "use_schema", begin)
    return done


def test_a_tenants_shard_never_changes():
    assert [Layout("a", 3).shard_of(tenant) for tenant in TENANTS] == [0, 1, 2]
    assert [Layout("a", 64).shard_of(tenant) for tenant in TENANTS] == [45, 61, 4]


@pytest.mark.parametrize("name", ["agents", 'Odd "name" %(s)s :x; $1 é'])
def test_a_schema_holds_a_ledger_behind_a_pooler(postgres_url, name):
    sql(postgres_url, "CREATE TABLE credits (cents int)")
    with pgbouncer(postgres_url) as pooled, Ledger(pooled, schema=name, shards=2) as ledger:

        @ledger.effect(intent="credit:{cents}", transactional=True)
        def credit(cents):
            current_effect().connection.execute(text(f"INSERT INTO credits VALUES ({cents})"))

        job = ledger.job(name="job")(lambda cents: credit(cents))
        for run_id in "ab":
            assert job.run_sync(7, run_id=run_id).status == "completed"
    assert schemas(postgres_url) == [name, f"{name}_shard_1"]
    assert sql(postgres_url, "SELECT * FROM public.credits") == [(7,)]


def test_a_ledger_that_the_search_path_placed_opens_by_its_schema(postgres_url):
    sql(postgres_url, "CREATE SCHEMA agents")
    with Ledger(f"{postgres_url}?options=-csearch_path%3Dagents") as before:
        before.job(name="job")(lambda _: "done").run_sync(None, run_id="r")
    with Ledger(postgres_url, schema="agents") as after, Ledger(postgres_url) as beside:
        assert (after.runs.get("r").output, beside.runs.list()) == ("done", [])


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("agent.db", {"schema": "a"}, "need PostgreSQL"),
        ("agent.db", {"shards": 2}, "need PostgreSQL"),
        *(("", {"shards": n}, "from 1 to 1024") for n in (0, -1, 1025, 2.0, True, "2")),
        *((f"?shards={n}", {}, "from 1 to 1024") for n in ("two", "0", "9" * 5000, "2&shards=3")),
        ("?shards=2", {"shards": 3}, "the URL says 2"),
        ("?schema=a", {"schema": "b"}, "the URL says 'a'"),
        ("", {"schema": ""}, "empty"),
        ("", {"schema": "a\0"}, "NUL"),
        ("", {"schema": "pg_temp"}, "for itself"),
        ("", {"schema": "é" * 32}, "63 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_placement_is_refused_before_connecting(target, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Ledger(target if target.endswith(".db") else f"postgresql://host/db{target}", **options)


def test_shards_whose_names_would_be_cut_short_are_not_made(postgres_url):
    with Ledger(postgres_url, schema="s" * 60, shards=2) as ledger:
        with pytest.raises(ConfigurationError, match="63 bytes"):
            ledger.runs.list()
        assert schemas(postgres_url) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": "agents", "shards": 4}, "has 3 shards"),
        ({"schema": "agents", "shards": 1}, "has 3 shards"),
        ({"schema": "agents_shard_1"}, "is shard 1"),
        ({"shards": 2}, "has no shards"),
    ],
)
def test_another_number_of_shards_is_refused(url, options, cause):
    with Ledger(url) as plain:
        plain.runs.list()
    before = schemas(url)
    for use in (lambda ledger: ledger.signal("s"), migrate):
        with Ledger(url, **options) as ledger, pytest.raises(ConfigurationError, match=cause):
            use(ledger)
    assert schemas(url) == before


def test_a_build_that_knows_of_no_shards_is_shut_out_of_each(url):
    """It would take one for the whole ledger, and send the other tenants' effects again."""
    oldest = [sql(url, f"SELECT oldest_build FROM {one}.outlive_meta") for one in schemas(url)]
    assert oldest == [[(2,)]] * 3


def test_a_setup_that_is_killed_is_finished_by_whoever_comes_next(postgres_url, spawn):
    def set_up():
        upgrade = migrations.upgrade

        def die(tx, *args):
            return os.kill(os.getpid(), signal.SIGKILL) if tx.shard == 2 else upgrade(tx, *args)

        migrations.upgrade = die
        Ledger(postgres_url, shards=3).runs.list()

    child = spawn(set_up)
    child.join()
    assert (child.exitcode, schemas(postgres_url)) == (-9, ["public", "public_shard_1"])
    with Ledger(postgres_url) as ledger:
        assert [ledger.scoped(tenant).signal("s") for tenant in TENANTS] == [1, 1, 1]


def test_of_two_that_start_together_with_different_numbers_one_wins(postgres_url):
    opened, together = [], threading.Barrier(2)

    def start(count):
        with Ledger(postgres_url, shards=count) as ledger, contextlib.suppress(ConfigurationError):
            together.wait()
            ledger.runs.list()
            opened.append(count)

    threads = [threading.Thread(target=start, args=[count]) for count in (2, 3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert opened == [len(schemas(postgres_url))]


async def test_a_lost_shard_is_not_made_anew_and_holds_up_no_other(url, ledger):
    job = ledger.job(name="job")(lambda _: "done")
    for tenant in TENANTS:
        await job.enqueue(tenant=tenant, run_id="r")
    sql(url, "DROP SCHEMA agents_shard_1 CASCADE")
    await work_off(ledger, job)
    assert [ledger.scoped(t).runs.get("r").output for t in ("acme", "initech")] == ["done"] * 2
    with pytest.raises(DatabaseError, match="agents_shard_1"):
        ledger.runs.list()
    with pytest.raises(SchemaMismatch, match="agents_shard_1 is missing"):
        migrate(ledger)


def test_a_lost_shard_holds_up_a_handler_only_if_that_is_new(url):
    def start(handler):
        with Ledger(url, schema="agents") as ledger:
            ledger.on("run.ended", name=handler)(lambda notice: None)
            return ledger.scoped("acme").signal("s")

    start("old")
    sql(url, "ALTER SCHEMA agents_shard_1 RENAME TO away")
    assert start("old") == 2
    for _ in range(2):  # the shard would come back without it, and tell it nothing
        with pytest.raises(DatabaseError, match="agents_shard_1"):
            start("new")


def lose_node(url, schema):
    """Its runs and schedules are out of reach, with the error that a coordinator gives."""
    sql(
        url,
        f"""
        CREATE FUNCTION is_up() RETURNS bool STABLE LANGUAGE plpgsql
            AS 'BEGIN RAISE connection_failure; END';
        ALTER TABLE {schema}.outlive_runs RENAME TO away;
        CREATE VIEW {schema}.outlive_runs AS SELECT * FROM {schema}.away WHERE is_up();
        ALTER TABLE {schema}.outlive_schedules RENAME TO gone;
        CREATE VIEW {schema}.outlive_schedules AS SELECT * FROM {schema}.gone WHERE is_up()
        """,
    )


async def test_a_node_that_is_down_keeps_no_worker_from_the_other_shards(url):
    with Ledger(url, schema="agents", timeout=600) as ledger:
        job = ledger.job(name="job")(lambda _: "done")
        for tenant in TENANTS:
            await job.enqueue(tenant=tenant, run_id="r")
        lose_node(url, "agents_shard_1")
        await work_off(ledger, job)
        assert [ledger.scoped(t).runs.get("r").output for t in ("acme", "initech")] == ["done"] * 2


def test_a_node_that_is_down_costs_the_other_shards_no_lease(url):
    with Ledger(url, schema="agents", lease=0.4, timeout=600) as ledger:
        ledger.runs.list()
        lose_node(url, "agents_shard_1")
        heartbeat, looked_at = leases.heartbeat(ledger._store.database), threading.Semaphore(0)
        stuck = heartbeat.hold(leases.Lease(runs, b"run", 1, "default"))
        for _ in range(2):  # whichever shard a beat begins with
            heartbeat.hold(leases.Lease(runs, b"run", 1, "initech", on_lost=looked_at.release))
            looked_at.acquire()
        heartbeat.drop(stuck)


async def test_one_worker_serves_every_shard_and_no_transaction_touches_two(
    url, ledger, other, transactions
):
    sent, told = [], []

    @ledger.effect(intent="send:{what}", reconcile=lambda effect: Applied("found"), settle_after=0)
    def send(what):
        sent.append((current_run().tenant, what))
        raise TimeoutError

    @ledger.job(limits=[Limit(running=1, per="tenant")])
    def child(what):
        current_run().sleep(0.01)
        return send(what)

    @ledger.job()
    def parent(_):
        run = current_run()
        ledger.scoped("acme").memory.remember(f"{run.tenant} was here", user="ann")
        children = [run.start(child, what) for what in "ab"]
        return [one.result() for one in children], run.ask("Well?")

    ledger.on("wait.opened", name="tell")(lambda notice: told.append(notice.tenant))
    for tenant in TENANTS:
        await parent.enqueue(tenant=tenant, run_id="r")
    await work_off(ledger, parent, child)
    for tenant in TENANTS:
        [wait] = other.scoped(tenant).waits.list(status="open")
        other.waits.answer(wait, tenant, by="ann")
    await work_off(ledger, parent, child)

    assert sorted(sent) == [(tenant, what) for tenant in TENANTS for what in "ab"]
    assert sorted(told) == TENANTS
    assert len(other.scoped("acme").memory.list(user="ann")) == 3
    for tenant, schema in zip(TENANTS, schemas(url), strict=True):
        assert other.scoped(tenant).runs.get("r").output == (["found"] * 2, tenant)
        assert sql(url, f"SELECT DISTINCT tenant FROM {schema}.outlive_runs") == [(tenant,)]

    # What Citus needs.
    touched = [set(re.findall(r'"(agents\w*)"\.', " ".join(one))) for one in transactions]
    assert {len(names) for names in touched} - {0} == {1}
    assert set().union(*touched) == set(schemas(url))
    statements = {statement for one in transactions for statement in one}
    openings = [s for s in statements if re.match(r"INSERT INTO \S+outlive_commits", s)]
    assert openings and not any("SELECT" in statement for statement in openings)
    assert not any("clock_timestamp" in statement for statement in statements)


async def test_a_worker_hears_of_work_in_a_quiet_shard_from_any_process(
    ledger, other, monkeypatch, transactions
):
    monkeypatch.setattr(rounds, "_UNASKED", 0)
    monkeypatch.setattr(
        shard_activity, "STIR", shard_activity.STIR.replace(str(shard_activity.SPAN), "0.2")
    )
    monkeypatch.setattr(shard_activity, "SPAN", 0.2)
    done = asyncio.Queue()

    @ledger.job(name="job")
    async def job(what):
        done.put_nowait(what)

    async def until_quiet():
        while not all("outlive_shards" in one[0] for one in transactions[-10:]):
            await asyncio.sleep(0.02)

    theirs = other.job(name="job")(lambda _: None)
    async with ledger.worker(job, poll=0.01):
        await until_quiet()
        await theirs.enqueue("now", tenant="initech")
        await theirs.enqueue("later", tenant="default", delay=0.5)
        await theirs.schedule("scheduled", name="s", every=0.7, tenant="acme")
        assert {await done.get() for _ in range(3)} == {"now", "later", "scheduled"}


async def test_work_is_found_though_no_shard_is_stirred(ledger, other, monkeypatch):
    monkeypatch.setattr(shard_activity, "STIR", f"{shard_activity.STIR} AND false")
    done = asyncio.Event()

    @ledger.job(name="job")
    async def job(_):
        done.set()

    async with ledger.worker(job, poll=0.01):
        await asyncio.sleep(0.1)
        await other.job(name="job")(lambda _: None).enqueue(tenant="initech")
        await done.wait()


async def test_priority_and_turns_hold_across_shards(ledger):
    order = []
    job = ledger.job(name="job")(lambda what: order.append(what))
    for tenant in ["acme"] * 3 + ["default"] * 2:
        await job.enqueue(tenant, tenant=tenant)
    for _ in range(2):
        await job.enqueue("urgent", tenant="initech", priority=5)
    await work_off(ledger, job, concurrency=1)
    assert order == ["urgent", "urgent", "acme", "default", "acme", "default", "acme"]


async def test_leases_are_renewed_in_every_shard(url):
    with Ledger(url, schema="agents", lease=0.4) as ledger:
        go = asyncio.Event()

        @ledger.job()
        async def job(_):
            await go.wait()

        going = [asyncio.create_task(job.run(tenant=tenant)) for tenant in TENANTS]
        for schema in schemas(url):
            renewed = f"SELECT 1 FROM {schema}.outlive_runs WHERE due_at > updated_at + 0.6"
            while not sql(url, renewed):
                await asyncio.sleep(0.05)
        go.set()
        assert [(await run).attempt for run in going] == [1, 1, 1]


async def test_a_run_is_shown_as_served_by_a_worker_that_is_entered_in_the_first_shard(ledger):
    go = asyncio.Event()

    @ledger.job()
    async def job(_):
        await go.wait()

    for run_id in "ab":
        await job.enqueue(run_id=run_id)
    assert ledger.runs.get("b").reason == "unserved"
    async with ledger.worker(job, concurrency=1):
        assert (await ledger.runs.get.aio("b")).reason != "unserved"
        go.set()


def test_a_handler_is_stored_in_every_shard_and_removed_from_each(ledger, other):
    ledger.on("run.ended", name="tell")(lambda notice: None)
    ledger.signal("any write")
    job = other.job(name="job")(lambda _: None)

    def notices():
        for tenant in TENANTS:
            job.run_sync(None, tenant=tenant)
        return [len(other.scoped(tenant).runs.list(agent="tell")) for tenant in TENANTS]

    assert notices() == [1, 1, 1]
    assert other.handlers.remove("tell") and other.handlers.list() == []
    assert notices() == [1, 1, 1]


def test_encryption_and_rotation_cover_every_shard(url):
    old, new = generate_key("old"), generate_key("new")
    with Ledger(url, schema="agents", keys=old, encrypt=True) as first:
        first.runs.list()
    with Ledger(url, schema="agents", keys=[new, old]) as ledger:
        for tenant in TENANTS:
            ledger.scoped(tenant).signal("s", "secret")
        assert ledger.key_usage() == {"old": 3}
        assert (ledger.reencrypt(), ledger.key_usage()) == (3, {"new": 3})
    with Ledger(url, schema="agents", keys=new) as ledger:
        assert [ledger.scoped(tenant).signal("s") for tenant in TENANTS] == [2, 2, 2]


async def test_a_limit_that_would_count_across_tenants_is_refused(ledger, other):
    with pytest.raises(UsageError, match="counts no runs across tenants"):
        ledger.job(name="job", limits=[Limit(running=1)])(lambda _: None)
    unaware = other.job(name="job", limits=[Limit(running=1)])(lambda _: None)
    with pytest.raises(UsageError, match="counts no runs across tenants"):
        await work_off(other, unaware)

    async def run(per):
        job = ledger.job(name="job", limits=[Limit(running=1, per=per)])(lambda _: None)
        queued = await job.enqueue()
        await work_off(ledger, job)
        return ledger.runs.get(queued.id)

    assert "starts with run.tenant" in (await run(lambda run: "eu")).error
    assert (await run(lambda run: (run.tenant, "eu"))).status == "completed"


def test_a_run_reaches_another_tenant_as_it_would_another_ledger(ledger):
    calls = []
    inner = ledger.job(name="inner")(lambda _: calls.append(current_run().tenant))

    @ledger.job()
    def outer(_):
        with pytest.raises(UsageError, match="its parent's tenant"):
            current_run().start(inner, None, tenant="acme")
        inner.run_sync(None, tenant="acme")
        current_run().wait_for("go")

    assert outer.run_sync(None, run_id="r").status == "waiting"
    ledger.signal("go")
    assert (outer.resume_sync("r").status, calls) == ("completed", ["acme"])


def test_a_cancelled_run_writes_nothing_for_another_tenant(ledger, other):
    @ledger.job()
    def job(_):
        canceller = threading.Thread(target=other.runs.cancel, args=["r"])
        canceller.start(), canceller.join()
        ledger.scoped("acme").memory.remember("too late", user="ann")

    assert job.run_sync(None, run_id="r").status == "cancelled"
    assert ledger.scoped("acme").memory.list(user="ann") == []


def test_a_row_is_refused_in_another_tenants_shard(ledger):
    from outlive.waits import signals

    with pytest.raises(UsageError, match="cannot be written with another tenant's"):
        flow.run(ledger._store.write(lambda tx: signals.add(tx, "acme", "s", b"\x01null")))

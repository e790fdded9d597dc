"""What works across tenants gives on several shards what it gives on one."""

import asyncio
import re
import shutil

import pytest
import sqlalchemy as sa
from starlette.testclient import TestClient

from outlive import Ledger, current_run, generate_key
from outlive.base import flow
from outlive.console import create_app
from outlive.db import backend, migrations, schema
from outlive.db.layout import Layout
from outlive.memory.tables import memories
from outlive.operating.backup import back_up
from outlive.operating.doctor import examine
from outlive.operating.moving import move_to_postgres
from outlive.operating.opening import StillInUse, lay_out, migrate
from outlive.operating.overview import overview, tenants

pytestmark = pytest.mark.slow

TENANTS = ["default", "acme", "zeta", "omega", "initech", "hooli"]
IN_SHARD = {Layout("a", 3).shard_of(tenant): tenant for tenant in TENANTS}


@pytest.fixture
def url(postgres_url):
    """It does not say how many shards there are, which the database remembers."""
    url = f"{postgres_url.partition('?')[0]}?schema=a"
    with Ledger(url, shards=3) as ledger:
        migrate(ledger)
    return url


@pytest.fixture
def plain(tmp_path, url):
    """A file that holds the same records as the shards."""
    with Ledger(tmp_path / "moved.db") as ledger, Ledger(url) as sharded:
        ledger.on("wait.opened", name="tell")(lambda notice: None)
        ask = ledger.job(lambda: current_run().ask("Which?"), name="ask")
        refund = ledger.job(lambda: pay(), name="refund")

        @ledger.effect(name="pay")
        def pay():
            raise TimeoutError

        for tenant in TENANTS * 2:
            ask.run_sync(tenant=tenant)
            refund.run_sync(tenant=tenant)
            ask.enqueue_sync(tenant=tenant, delay=3600)
        back_up(ledger, tmp_path / "plain.db")
        move_to_postgres(ledger, sharded)
    return tmp_path / "plain.db"


def sql(ledger, shard, statement):
    lay_out(ledger._store.database)
    ledger._store.database.backend.migrate(lambda tx: tx.execute(sa.text(statement)), shard)


def said(ledger, level="failed"):
    found = (one for one in examine(ledger) if one.check != "settings")
    return [f"{one.check}: {one.text}" for one in found if one.level == level]


def test_status_lists_and_the_console_are_those_of_one_schema(outlive, plain, url):
    def both(line):
        return outlive(f"{line} --json").json, outlive(f"{line} --json --url {plain}").json

    for scope in ("", "--tenant acme"):
        ours, theirs = both(f"status {scope}")
        assert (ours.pop("shards"), theirs.pop("shards")) == (3, 1)
        assert {**ours, "at": None} == {**theirs, "at": None}
        assert ours["effects"]["unknown"]["count"] == (2 if scope else 12)
    assert outlive("status --check").has("3 shards, all tenants").code == 3
    for line in ("handlers list", "keys list", "runs list --tenant zeta"):
        ours, theirs = both(line)
        assert ours == theirs

    for order, limit in (("", 5), ("--oldest-first", 1), ("", 12)):
        ids, after = [], ""
        while after is not None:
            ours, theirs = both(f"waits list --all-tenants --limit {limit} {order} {after}")
            assert ours == theirs
            ids += [wait["id"] for wait in ours["items"]]
            after = ours["cursor"] and f"--after '{ours['cursor']}'"
        assert len(set(ids)) == len(ids) == 12

    def pages(target):
        with Ledger(target) as ledger:
            client = TestClient(create_app(ledger, who=lambda _: "ann"))
            shown = [client.get(page).text for page in ("/", "/?tenant=acme", "/runs?tenant=zeta")]
            return tenants(ledger), [re.sub(r'"ago">[^<]*|seen=[\d.]+', "", page) for page in shown]

    ours = pages(url)
    assert ours == pages(plain)
    assert (ours[0], ours[1][0].count("<strong>Tenant zeta:")) == (sorted(TENANTS), 3)

    outlive("handlers remove tell --cancel --yes").has("Cancelled: 12 notices")
    assert sorted(outlive("prune --older-than 1d --all-tenants --yes --json").json) == ours[0]


def test_a_worker_serves_the_tenants_of_every_shard(url):
    with Ledger(url) as ledger:
        echo = ledger.job(lambda: None, name="echo")

        @ledger.job
        def look():
            for tenant in IN_SHARD.values():
                echo.enqueue_sync(tenant=tenant)
            found = [overview(ledger), overview(ledger.scoped(IN_SHARD[2]))]
            return [[len(one.workers), len(one.concerns)] for one in found]

        look.enqueue_sync(run_id="look")
        asyncio.run(ledger.worker(look, echo, concurrency=1, poll=0.01).run(until_idle=True))
        assert ledger.runs.get("look").output == [[1, 0], [1, 0]]


def test_keys_are_counted_rotated_and_checked_in_every_shard(outlive, url, monkeypatch):
    old, new = generate_key("old"), generate_key("new")
    with Ledger(url, keys=old, encrypt=True) as ledger:
        for tenant in TENANTS:
            ledger.scoped(tenant).signal("paid", 1)
    monkeypatch.setenv("OUTLIVE_KEYS", f"{new},{old}")
    assert [one["values"] for one in outlive("keys list --json").json] == [0, 6]
    outlive("keys rotate --yes").has("Rewrote 6 values")
    assert [one["values"] for one in outlive("keys list --json").json] == [6, 0]
    with Ledger(url, keys=new) as ledger:
        assert said(ledger) == []
        sql(ledger, 2, """UPDATE outlive_meta SET encryption = '[9, {"other": "newer"}]'""")
        assert "newer" in said(ledger)[0]
        assert "do not all write with one key" in said(ledger, "warning")[0]


def test_pruning_frees_the_expired_memories_of_every_shard(url):
    with Ledger(url) as ledger:
        for tenant in IN_SHARD.values():
            own = ledger.scoped(tenant)
            own.memory.remember("tea", user="ann", ttl=3600)
            flow.run(
                own._store.write(lambda tx: tx.execute(memories.update().values(expires_at=1)))
            )
        assert ledger.prune(older_than=0).memories == 3


def test_doctor_names_the_shard_that_is_at_fault(outlive, url):
    with Ledger(url) as ledger:
        ledger.job(lambda: None, name="job").enqueue_sync(tenant=IN_SHARD[2], run_id="r")
        assert said(ledger) == []
        sql(ledger, 2, "DELETE FROM outlive_run_contents")
        assert said(ledger) == [
            "integrity: Shard 2 (a_shard_2): Open runs without their input: 1, such as r."
        ]
        for damage, fault in (
            ("UPDATE outlive_meta SET shard = 1", "another shard's"),
            ("DROP TABLE outlive_plans", "missing: outlive_plans"),
            ("UPDATE outlive_schema_version SET version_num = '0001'", "has schema 1"),
            ("DROP SCHEMA a_shard_2 CASCADE", "It is missing"),
        ):
            sql(ledger, 2, damage)
            (found,) = said(ledger)
            assert found.startswith("schema: Shard 2 (a_shard_2): ") and fault in found
        listed = outlive(f"runs list --tenant {IN_SHARD[1]}")
        assert (listed.code, "cannot be read" in listed.err, outlive("status").code) == (0, True, 1)
        sql(ledger, 0, "DELETE FROM outlive_shards")
        assert "Not all of its shards have been made" in said(ledger)[0]


def test_a_lease_in_the_first_shard_keeps_a_breaking_revision_from_all(url, tmp_path, monkeypatch):
    number = schema.BUILD + 1
    scripts = shutil.copytree(migrations.SCRIPTS, tmp_path / "scripts")
    (scripts / "versions" / "next.py").write_text(
        f'revision, down_revision, additive = "{number:04}", "{number - 1:04}", False\n'
        "def upgrade(): pass"
    )

    def older_work():
        with monkeypatch.context() as patch, Ledger(url) as newer:
            patch.setattr(migrations, "SCRIPTS", scripts)
            patch.setattr(schema, "BUILD", number)
            patch.setattr(backend, "BUILD", number)
            with pytest.raises(StillInUse, match="runs: 1"):
                migrate(newer)

    with Ledger(url) as ledger:
        ledger.job(older_work).run_sync(tenant=IN_SHARD[0]).raise_for_status()
        assert said(ledger) == []


def test_migrate_makes_shards_and_refuses_another_number(outlive, postgres_url):
    line = f"migrate --url {postgres_url} --schema b"
    outlive(f"{line} --shards 2").has("Made a new ledger", "?schema=b&shards=2")
    outlive(line).has("already has schema")
    assert "has 2 shards" in outlive(f"{line} --shards 3").err

"""`outlive migrate --from`: a SQLite ledger moves to PostgreSQL, and only one of them goes on."""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import every_record
import pytest
import sqlalchemy as sa
from released_agents import KEYS, Shop

from outlive import DatabaseError, Ledger, OutliveError, SchemaMismatch, generate_key
from outlive.cli import main
from outlive.db.declared import metadata
from outlive.db.schema import MOVED
from outlive.operating import moving
from outlive_conformance.postgres import scratch_database

pytestmark = pytest.mark.slow

RELEASE = Path(__file__).parent / "released" / "0001"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "agent.db"


@pytest.fixture
def move(file, postgres_url):
    def move(source=file, target=postgres_url):
        with Ledger(source) as old, Ledger(target) as new:
            return moving.move_to_postgres(old, new)

    return move


def bank(ledger, sent):
    return ledger.effect(intent="pay:{order}", name="pay")(lambda order: sent.append(order))


def rows(url):
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    skipped = ("outlive_meta", "outlive_commits", "outlive_workers", "outlive_memory_vectors")
    tables = [table for table in metadata.sorted_tables if table.name not in skipped]
    with engine.connect() as connection:
        found = {t.name: set(map(tuple, connection.execute(t.select()))) for t in tables}
    engine.dispose()
    return found


async def test_every_record_arrives_and_waiting_runs_finish(file, postgres_url, capsys):
    file.write_bytes(gzip.decompress((RELEASE / "sqlite.gz").read_bytes()))
    with pytest.raises(SystemExit) as ended:
        main(["migrate", "--from", str(file), "--url", postgres_url])
    assert (ended.value.code, capsys.readouterr().out[:5]) == (0, "Moved")
    assert rows(postgres_url) == rows(f"sqlite:///{file}")

    with Ledger(postgres_url, keys=KEYS) as ledger:
        markers = json.loads((RELEASE / "sqlite.json").read_text())["markers"]
        assert await every_record.read(ledger) == set(markers)
        shop = Shop(ledger, ["adk", "openai-agents", "langgraph"])
        for framework, agent in shop.agents.items():
            ledger.waits.approve(*ledger.runs.get(framework).waits, by="bob")
            shop.done.clear()
            run = await agent.resume(framework)
            assert (run.status, shop.done) == ("completed", ["refund 500", "model"]), framework


def test_an_encrypted_ledger_moves_without_its_key_and_stays_encrypted(file, postgres_url, move):
    key, sent = generate_key(), []
    with Ledger(file, keys=key, encrypt=True) as old:
        bank(old, sent)("17")
    move()
    with Ledger(postgres_url, keys=key) as new:
        pay = bank(new, sent)
        pay("17"), pay("18")
        assert (sent, None in new.key_usage()) == (["17", "18"], False)


def test_memory_keeps_its_vectors_and_takes_new_users(file, postgres_url, move):
    def embed(texts):
        return [[1.0, text.count("a") / 3, text.count("e") / 7] for text in texts]

    def scores(ledger):
        return [(m.text, pytest.approx(m.score)) for m in ledger.memory.recall("aaa", user="ann")]

    with Ledger(file, embed=embed) as old:
        old.memory.remember_many(["banana", "green tree", "tea"], user="ann")
        before = scores(old)
    move()
    with Ledger(postgres_url, embed=embed) as new:
        new.memory.remember("apple", user="bob")
        assert (len(before), scores(new), new.memory.unembedded()) == (3, before, 0)


def test_a_process_left_on_the_file_sends_nothing(file, move):
    sent = []
    with Ledger(file) as left_running, Ledger(file) as started_later:
        bank(left_running, sent)("17")
        move()
        for ledger in (left_running, started_later):
            with pytest.raises(SchemaMismatch, match="moved to PostgreSQL"):
                bank(ledger, sent)("18")
    assert sent == ["17"]


def test_a_refusal_leaves_the_file_in_use(file, postgres_url, move, tmp_path):
    def refused(why, **given):
        with pytest.raises(OutliveError, match=why):
            move(**given)

    with Ledger(file) as old:
        old.job(lambda: refused("hold leases"), name="busy").run_sync().raise_for_status()
        refused("no ledger", source=tmp_path / "mistyped.db")
        refused("moves to PostgreSQL", target=tmp_path / "other.db")
        with Ledger(postgres_url) as new:
            new.signal("in use")
        refused("already holds")
        assert old.signal("still mine") == 1
    assert sorted(path.name for path in tmp_path.glob("*.db")) == ["agent.db"]


def test_a_row_that_postgres_refuses_leaves_the_file_in_use(file, postgres_url, move):
    with Ledger(file) as old:
        old.job(lambda: None, name="job").run_sync()
    with closing(sqlite3.connect(file)) as damage, damage:
        damage.execute("UPDATE outlive_runs SET attempt = 1099511627776")
    with pytest.raises(DatabaseError):
        move()
    with Ledger(file) as old, Ledger(postgres_url) as new:
        assert (old.signal("still mine"), new.runs.list()) == (1, [])


def test_a_file_that_has_moved_is_not_moved_to_a_second_database(file, postgres_server, move):
    with Ledger(file) as old:
        old.job(lambda: None, name="job").enqueue_sync()
    move()
    with scratch_database(postgres_server) as second:
        with pytest.raises(OutliveError, match="moved already"):
            move(target=second)
        with Ledger(second) as new:
            assert new.runs.list() == []


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_file_that_the_first_release_has_shut_stays_shut(file, move, has_ended):
    file.write_bytes(gzip.decompress((RELEASE / "sqlite.gz").read_bytes()))
    with closing(sqlite3.connect(file)) as released, released:
        released.execute(f"UPDATE outlive_meta SET oldest_build = {MOVED}")
        if has_ended:
            released.execute("CREATE TABLE outlive_moved (id INTEGER)")
    for _ in range(2):
        with pytest.raises(OutliveError, match="moved already" if has_ended else "that began it"):
            move()
        with Ledger(file) as old, pytest.raises(SchemaMismatch):
            old.signal("which brings its schema up")

"""`outlive migrate --sql` under a real psql, and a role that has only what it was granted."""

import asyncio
import contextlib
import secrets
import shlex
import sqlite3
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import make_url

from outlive import DatabaseError, Ledger, SchemaMismatch, current_run, generate_key
from outlive.cli import main
from outlive.db import grants, migrations, schema
from outlive.db.layout import quoted
from outlive.operating.doctor import examine
from outlive_conformance import postgres

pytestmark = pytest.mark.slow

ODD = "A \"b\" 'c' $$ %s :x; --"


def placed(url, **query):
    return make_url(url).update_query_dict(query).render_as_string(hide_password=False)


def tool(name, *arguments, **options):
    command = [postgres.find_binaries() / name, *arguments]
    return subprocess.run(command, text=True, capture_output=True, check=False, **options)


def psql(url, script):
    """As a careless hand runs it: it goes on after an error."""
    return tool("psql", "-X", "-q", url, input=script).stderr


def dump(url):
    done = tool("pg_dump", "--exclude-table-data=*.outlive_commits", url)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stdout.splitlines() if "restrict " not in line]


@pytest.fixture
def migrate(capsys):
    def migrate(url, options="", *, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["migrate", "--url", url, *shlex.split(options)])
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return err if code else out

    return migrate


@pytest.fixture
def twin(postgres_server):
    with postgres.scratch_database(postgres_server) as url:
        yield url


@pytest.fixture
def role(postgres_url):
    """A role without rights, and the URL with which it connects."""
    name = f'App "{secrets.token_hex(4)}"; --'
    assert psql(postgres_url, f"CREATE ROLE {quoted(name)} LOGIN PASSWORD 'p'") == ""
    url = make_url(postgres_url).set(username=name, password="p")
    yield name, url.render_as_string(hide_password=False)
    assert psql(postgres_url, f"DROP OWNED BY {quoted(name)}; DROP ROLE {quoted(name)}") == ""


def first_revision(dialect):
    whole = migrations.as_sql(dialect, 0)
    first = whole[: whole.index("-- Running upgrade 0001")]
    return f"BEGIN; {first} INSERT INTO outlive_meta (id, oldest_build) VALUES (1, 1); COMMIT;"


@pytest.mark.parametrize("place", [{}, {"schema": ODD, "shards": "2"}])
def test_the_sql_for_a_new_ledger_makes_what_migrate_makes(postgres_url, twin, migrate, place):
    url, empty = placed(postgres_url, **place), dump(postgres_url)
    script = migrate(url, "--sql")
    assert dump(postgres_url) == empty
    assert migrate(placed("postgresql://127.0.0.1:1/db", **place), "--sql --new") == script
    assert psql(postgres_url, script) == ""
    migrate(placed(twin, **place))
    assert (made := dump(postgres_url)) == dump(twin)
    assert "nothing to migrate" in migrate(url, "--sql")
    assert "already exists" in psql(postgres_url, script)
    assert dump(postgres_url) == made


def test_the_sql_starts_from_the_stored_revision(postgres_url, twin, migrate, role):
    name, as_role = role
    for url in (postgres_url, twin):
        assert psql(url, first_revision("postgresql")) == ""
    psql(postgres_url, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {quoted(name)}")
    with Ledger(as_role) as ledger, pytest.raises(SchemaMismatch, match=r"has schema 1.*--sql"):
        ledger.runs.list()
    script = migrate(as_role, "--sql")
    assert psql(postgres_url, f"DROP OWNED BY {quoted(name)};\n{script}") == ""
    migrate(twin)
    ours, theirs = (
        [line for line in dump(url) if "ACL" not in line] for url in (postgres_url, twin)
    )
    assert ours == theirs
    assert "for another revision" in psql(postgres_url, script)


def test_a_shard_that_fails_stops_the_script_and_the_next_one_finishes(postgres_url, migrate):
    url = placed(postgres_url, schema="a", shards="3")
    script = migrate(url, "--sql")
    psql(postgres_url, "CREATE SCHEMA a_shard_2; CREATE TABLE a_shard_2.outlive_waits ()")
    assert "An earlier transaction" in psql(postgres_url, script)
    psql(postgres_url, "DROP TABLE a_shard_2.outlive_waits")
    rest = migrate(url, "--sql")
    assert (rest.count("CREATE TABLE outlive_meta"), psql(postgres_url, rest)) == (1, "")
    assert "nothing to migrate" in migrate(url, "--sql")
    psql(postgres_url, "DROP SCHEMA a_shard_1 CASCADE")
    assert "is missing" in migrate(url, "--sql", code=1)


@pytest.mark.parametrize("start", [0, 1])
def test_the_sql_for_sqlite_makes_what_migrate_makes(tmp_path, migrate, start):
    def run(path, script=""):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
            lines = ["".join(line.split()) for line in connection.iterdump()]
            return sorted(lines), connection.execute("PRAGMA journal_mode").fetchall()

    ours, theirs = tmp_path / "ours.db", tmp_path / "theirs.db"
    for path in (ours, theirs) if start else ():
        run(path, first_revision("sqlite"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    script = migrate(str(ours), "--sql")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    migrate(str(theirs))
    assert run(ours, script) == run(theirs)
    assert "nothing to migrate" in migrate(str(ours), "--sql")
    assert "needs PostgreSQL" in migrate(str(ours), "--sql --grant app", code=1)
    migrate(str(ours), "--grant app", code=2)


def failures(url, **options):
    with Ledger(url, **options) as ledger:
        found = examine(ledger)
    return [one.text for one in found if one.level == "failed" and one.check != "settings"]


@pytest.mark.parametrize("place", [{}, {"schema": "agents", "shards": "2"}])
def test_a_role_with_only_the_grants_does_everything(postgres_url, migrate, role, place):
    name, url = role[0], placed(role[1], **place)
    psql(postgres_url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    assert "--sql --grant" in migrate(url, code=1)
    assert psql(postgres_url, migrate(url, f"--sql --grant {shlex.quote(name)}")) == ""
    old, new = generate_key(), generate_key()
    with Ledger(url, keys=old, encrypt=True) as ledger:
        pay = ledger.effect(lambda order: order, name="pay", intent="pay:{order}")

        @ledger.job
        def work(order):
            ledger.memory.remember(f"Ordered {order}", user="ann")
            current_run().wait_for("go")
            return pay(order)

        for tenant in ("default", "acme", "zed"):
            work.enqueue_sync("tea", run_id="r", user="ann", tenant=tenant)
            work.schedule_sync("jam", name="once", at=datetime.now(UTC), tenant=tenant)
            ledger.scoped(tenant).signal("go")
        asyncio.run(ledger.worker(work).run(until_idle=True))
        assert ledger.runs.get("r").output == "tea"
        assert ledger.memory.recall("tea", user="ann")
    with Ledger(url, keys=[new, old]) as ledger:
        assert ledger.reencrypt() > 0
        assert ledger.erase(user="ann").runs == 1
        assert ledger.scoped("acme").prune(older_than=0).runs > 0
    assert failures(url, keys=[new, old]) == []
    assert "already has" in migrate(url)


def test_doctor_names_each_grant_that_is_lacking_in_any_shard(postgres_url, migrate, role):
    name, url = role[0], placed(role[1], schema="a", shards="2")
    psql(postgres_url, migrate(url, f"--sql --grant {shlex.quote(name)}"))
    with psycopg.connect(postgres_url) as connection:
        listed = (
            "SELECT relname FROM pg_class WHERE relname ~ '^outlive_' AND relkind IN ('r', 'S')"
        )
        stored = {name for (name,) in connection.execute(listed)}
    assert stored == {need.name for need in grants.needs()} - {""}
    sequence = grants.needs()[-1].name
    for right in [
        f'USAGE ON SEQUENCE "a_shard_1".{sequence}',
        'UPDATE, DELETE ON TABLE "a_shard_1".outlive_runs',
        'USAGE ON SCHEMA "a_shard_1"',
        'SELECT ON TABLE "a".outlive_meta',
        f'SELECT ON TABLE "a".{schema.VERSION_TABLE}',
        'USAGE ON SCHEMA "a"',
    ]:
        assert psql(postgres_url, f"REVOKE {right} FROM {quoted(name)}") == ""
        grant = f"GRANT {right} TO {quoted(name)};"
        assert failures(url)[0].endswith(f"or: {grant}")
        psql(postgres_url, grant)
    assert failures(url) == []


def test_the_manual_lists_the_rights_that_the_code_does():
    page = (Path(__file__).parents[3] / "docs" / "operating" / "postgres.md").read_text()
    table = page[page.index("| On | Rights |") :].split("\n\n")[0].splitlines()[2:]
    listed = [tuple(cell.strip() for cell in row.replace("`", "").split("|")[1:3]) for row in table]
    called = {"SCHEMA": "The schema", "TABLE": "Every other table", "SEQUENCE": "Every sequence"}
    assert set(listed) == {
        (name if name == schema.VERSION_TABLE else called[kind], ", ".join(rights))
        for kind, name, rights in grants.needs()
    }


def test_a_ledger_that_the_role_may_not_see_is_not_passed_over(postgres_url, migrate, role):
    migrate(placed(postgres_url, schema="agents"))
    psql(postgres_url, f"GRANT CREATE ON SCHEMA public TO {quoted(role[0])}")
    with (
        Ledger(placed(role[1], options="-csearch_path=agents,public")) as ledger,
        pytest.raises(DatabaseError, match='GRANT USAGE ON SCHEMA "agents"'),
    ):
        ledger.runs.list()
    assert "Made a new ledger" in migrate(role[1])


def test_the_sql_hides_no_ledger_behind_a_schema_named_after_its_role(postgres_url, migrate, role):
    name, as_role = role
    psql(postgres_url, migrate(postgres_url, f"--sql --grant {shlex.quote(name)}"))
    assert "would hide" in psql(postgres_url, migrate(placed(postgres_url, schema=name), "--sql"))
    assert psql(postgres_url, f"CREATE SCHEMA AUTHORIZATION {quoted(name)}") == ""
    assert "would hide" in migrate(as_role, "--sql", code=1)

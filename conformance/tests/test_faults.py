"""The faults other than a kill, each on one framework. `make sweep` tries them on all."""

import contextlib
import itertools
import os
import shutil
import unittest

import psycopg
import pytest

from outlive import Ledger
from outlive_conformance import harnesses, postgres, servers
from outlive_conformance.report import Report
from outlive_conformance.scenario import LEDGERS, SHARDED, Case, Cell, everything
from outlive_conformance.suite import Suite

pytestmark = pytest.mark.slow

FAULTS = [name for name, one in everything().items() if one.fault and not one.cluster]
ONLY_ON = {
    **dict.fromkeys(("server-crash", "connections-cut", "commit-reply-lost"), ("postgres",)),
    "behind-pooler": ("postgres",),
    **dict.fromkeys(("locked-file", "service-times-out", "service-throttles"), ("sqlite",)),
}
TURNS = itertools.cycle(harnesses.KNOWN)
SAMPLE = [
    Cell(name, framework, backend)
    for name, framework in zip(FAULTS, TURNS, strict=False)
    for backend in ONLY_ON.get(name, LEDGERS)
]
SAMPLE += [Cell(name, "openai-agents", SHARDED) for name in ("commit-reply-lost", "behind-pooler")]


def test_nothing_is_lost_or_repeated(suite):
    """All at once, since most of a fault is waiting."""
    passed = {result.cell for result in suite.check(*SAMPLE) if result.status == "passed"}
    assert passed == set(SAMPLE)


def test_the_reply_to_any_commit_of_a_run_can_be_lost(suite):
    if not postgres.find_binaries():
        pytest.skip("It needs PostgreSQL's server binaries.")
    cell, clean = Cell("commit-reply-lost", "openai-agents", "postgres"), "commit-reply-lost/brief"
    passed = suite.play(cell, Case.parse(clean)).next_points
    cases = [Case.parse(f"{clean}/{p}") for p in passed if str(p).startswith("before-commit")]
    assert len(cases) >= 6
    results = suite.run((cell, case) for case in cases)
    assert [result.explain() for result in results if result.status != "passed"] == []


def test_a_users_server_is_not_the_one_that_is_crashed(own_postgres_server):
    with (
        psycopg.connect(own_postgres_server.url) as theirs,
        Suite(own_postgres_server.url) as suite,
        suite.own_servers().lend(None) as site,
    ):
        site.server.stop()
        assert theirs.execute("SELECT 1").fetchone() == (1,)
        site.server.start()


def test_a_ledger_is_set_up_through_pgbouncer_and_leaves_nothing_in_its_sessions(suite):
    try:
        servers.find_pgbouncer()
        own = suite.own_servers()
    except servers.Missing as reason:
        # This keeps a machine without PgBouncer from passing the project's CI on skips.
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(reason))
    with (
        own.lend(None) as site,
        postgres.scratch_database(site.server.url) as direct,
        servers.pgbouncer(direct) as url,
        Ledger(url) as ledger,
    ):
        before = every_session(url)
        for number in range(8):
            ledger.memory.remember(f"Likes tea number {number}", user="ann")
        assert len(ledger.memory.recall("tea", user="ann")) == 8
        assert every_session(url) == before
    assert list(before.values()) == [[0, 0, "0", "0"]] * 3


def every_session(url):
    """Three open transactions hold all of the pooler's server connections."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(3)]
        rows = [client.execute(LEFT_IN_A_SESSION).fetchone() for client in clients]
    return {pid: left for pid, *left in rows}


LEFT_IN_A_SESSION = """
SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'),
    current_setting('lock_timeout'), current_setting('idle_in_transaction_session_timeout')
"""


def test_without_pgbouncer_its_cases_are_visibly_skipped_also_in_a_users_ci(suite, monkeypatch):
    if not postgres.find_binaries():
        pytest.skip("It needs PostgreSQL's server binaries.")
    which = shutil.which
    monkeypatch.setenv("CI", "true")
    monkeypatch.setattr(shutil, "which", lambda n, **kw: n != "pgbouncer" and which(n, **kw))
    cell = Cell("behind-pooler", "openai-agents", "postgres")
    report = Report(suite.run([cell]), [cell.framework], [cell.backend])
    assert report.passed
    assert "| behind-pooler | P1 P2 P4 | skip 3/3 |" in report.markdown()
    assert report.summary().startswith("SKIPPED: 3. PgBouncer is missing")
    with pytest.raises(unittest.SkipTest, match="apt-get install pgbouncer"):
        suite.check(cell)

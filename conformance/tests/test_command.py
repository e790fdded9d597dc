"""`outlive conformance` and `outlive demo`. The manual's harness stands in, as it loads quickly."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psycopg
import pytest
from sqlalchemy import make_url
from typer.testing import CliRunner

from outlive import Ledger, UsageError
from outlive.base.extras import install_command
from outlive.cli import build_app
from outlive.runs.tables import agent_key
from outlive_conformance import harnesses, postgres
from outlive_conformance.databases import File, Schema
from outlive_conformance.points import Point
from outlive_conformance.scenario import LEDGERS, Case, Cell, everything
from outlive_conformance.suite import Suite, cells

pytestmark = pytest.mark.slow

LOOP = "released_loop:Loop"
SUPPORT = Path(__file__).parent / "support"
EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def outlive(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


def test_the_demo_counts_two_refunds_on_each_stock_backend_and_one_on_outlive():
    result = outlive("demo")
    assert result.exit_code == 0
    assert re.findall(r"refunds made +(\d) +(\d)", result.output) == [("2", "1")] * 5
    assert result.output.count("refund:17, receipt-0001") == 5


def test_the_demo_names_the_command_that_installs_a_missing_framework(monkeypatch):
    monkeypatch.setattr(harnesses, "has", lambda *names: False)
    with pytest.raises(UsageError, match=re.escape(install_command("demo"))):
        outlive("demo")
    with pytest.raises(UsageError, match=re.escape(install_command("adk"))):
        outlive("demo", "--framework", "adk")


def test_other_commands_do_not_load_the_suite():
    code = "import sys, outlive.cli; outlive.cli.build_app(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name for name in loaded if name.startswith("outlive_conformance.")} == {
        "outlive_conformance.cli",
        "outlive_conformance.demo",
    }


def test_a_failure_is_reported_in_every_format_and_its_command_replays_it(tmp_path):
    files = {name: tmp_path / name for name in ("json", "junit", "markdown")}
    result = outlive(
        *("conformance", "--framework", LOOP, "--scenario", "parallel-calls"),
        *("--backend", "sqlite", "--backend", "file"),
        *(part for name, path in files.items() for part in (f"--{name}", path)),
    )
    assert result.exit_code == 1
    assert re.search(r"parallel-calls +P2 P4 +pass 2 +FAIL 2/2", result.output)
    assert "| parallel-calls | P2 P4 | pass 2 | FAIL 2/2 |" in files["markdown"].read_text()
    cases = json.loads(files["json"].read_text())["cases"]
    assert {(c["backend"], c["status"], c["refunds"]) for c in cases} == {
        ("sqlite", "passed", 2),
        ("file", "failed", 3),
    }
    counts = ElementTree.parse(files["junit"]).find("testsuite").attrib
    assert (counts["tests"], counts["failures"]) == ("4", "2")

    replayed = outlive(*shlex.split(re.search("Replay: outlive (.*)", result.output)[1]))
    assert replayed.exit_code == 1
    assert "Order 17 was refunded 2 times." in replayed.output
    assert "0 passed, 1 failed, 1 kills" in replayed.output


def test_a_users_database_is_left_as_it_was(url, tmp_path):
    def everything_there():
        if url.startswith("sqlite"):
            return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
        with psycopg.connect(url) as connection:
            return connection.execute(
                "SELECT nspname FROM pg_namespace UNION SELECT extname FROM pg_extension "
                "UNION SELECT t::text FROM outlive_runs AS t ORDER BY 1"
            ).fetchall()

    with Ledger(url) as ledger:
        ledger.job(lambda: None, name="support").enqueue_sync(run_id="r1")
    before = everything_there()
    case = "refund-once/resume/after-effect-1"
    result = outlive("conformance", "--framework", LOOP, "--url", url, "--case", case)
    assert (result.exit_code, "1 passed, 0 failed, 1 kills" in result.output) == (0, True)
    assert everything_there() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--framework", "crew"], "There is no framework 'crew'"),
        (["--framework", "no_such_module:Harness", "--backend", "sqlite"], "did not load"),
        (["--backend", "mysql"], "There is no backend 'mysql'"),
        (["--scenario", "refund"], "There is no scenario 'refund'"),
        (["--case", "refund-once/twice"], "has no variant 'twice'"),
        (["--case", "refund-once/resume/during-effect-1"], "is no crash point"),
        (["--json", "no/such/folder.json"], "does not exist"),
        (["--sample", "0.5"], "Add --sweep"),
        (["--url", "a.db", "--url", "b.db"], "at most one SQLite path"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(UsageError, match=message):
        outlive("conformance", *arguments)


def test_under_pytest_a_failure_names_the_users_database_for_its_replay(tmp_path):
    with (
        Suite(str(tmp_path / "mine.db")) as suite,
        pytest.raises(AssertionError, match=r"Replay: outlive .* --url \S*mine\.db"),
    ):
        suite.check(Cell("model-fails", LOOP, "file"))


def test_a_misspelt_backend_of_a_harness_is_no_pass():
    result = outlive("conformance", "--framework", LOOP, "--backend=fiel", "--scenario=sent-again")
    assert result.exit_code == 1
    assert "No case applies to fiel. The loop has no backend 'fiel'." in result.output


def test_a_command_that_is_terminated_removes_its_schemas(postgres_url):
    command = [sys.executable, "-m", "outlive.cli", "conformance", "--sweep", "--jobs=1"]
    command += ["--framework", LOOP, "--scenario=refund-once", "--url", postgres_url]
    made = "SELECT 1 FROM pg_tables WHERE schemaname LIKE 'outlive_conformance%'"
    with (
        psycopg.connect(postgres_url, autocommit=True) as theirs,
        subprocess.Popen(command, cwd=SUPPORT) as process,
    ):
        while not theirs.execute(made).fetchone():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.05)
        process.terminate()
        assert process.wait() != 0
        assert not theirs.execute(made).fetchone()


@pytest.mark.parametrize(
    ("harness", "fails"),
    # The second leaves a superseded run out of its transcript, and asks its model past a budget.
    [("loop_harness:Loop", set()), (LOOP, {"unknown-is-told", "over-budget"})],
    ids=["the manual's", "on the first release's hooks"],
)
def test_an_adapter_from_outside_keeps_the_promises(suite, harness, fails):
    chosen = cells([harness], ["sqlite"], [n for n, one in everything().items() if not one.fault])
    results = list(suite.run(chosen))
    assert {r.cell.scenario for r in results if r.status == "failed"} == fails
    assert len({r.cell.scenario for r in results if r.status == "passed"}) > 20


def test_a_sweep_kills_on_both_sides_of_every_commit_effect_and_model_call(suite):
    results = list(suite.run([Cell("undeclared-intent", LOOP, "sqlite")], sweep=True))
    assert [result.explain() for result in results if result.status != "passed"] == []
    # The claim, 3 replies, 2 effects that start and end, 2 tool results, and the run's end.
    counts = {"commit": 11, "effect": 2, "model": 3}
    assert {r.case.kills[0] for r in results if r.kills == 1} == {
        Point(when, what, number + 1)
        for when in ("before", "after")
        for what, count in counts.items()
        for number in range(count)
    }
    assert any(result.kills == 2 for result in results)


def test_both_databases_report_the_same_crash_points(suite):
    if not postgres.is_available():
        pytest.skip("There is no PostgreSQL.")
    case = Case.parse("undeclared-intent/plain")
    on_sqlite, on_postgres = (suite.play(Cell(case.scenario, LOOP, db), case) for db in LEDGERS)
    assert on_postgres.next_points == on_sqlite.next_points != ()


def test_a_crash_point_that_is_never_reached_fails_its_case(suite):
    case = Case.parse("refund-once/resume/after-effect-2")
    result = suite.play(Cell(case.scenario, LOOP, "sqlite"), case)
    assert result.problems == ("A crash point was never reached.",)


def test_the_integrity_check_finds_a_damaged_file(tmp_path):
    site = File(tmp_path / "outlive.db")
    with Ledger(site.url) as ledger:
        ledger.job(lambda: None, name="job").enqueue_sync(run_id="r1")
    assert site.faults() == []
    indexed = agent_key("job", "1")
    site.path.write_bytes(site.path.read_bytes().replace(indexed, indexed[::-1], 1))
    assert site.faults()


def test_the_integrity_check_finds_a_damaged_index_on_postgres(postgres_url):
    site = Schema(make_url(postgres_url))
    site.create()
    with psycopg.connect(postgres_url, autocommit=True, options=f"-csearch_path={site.name}") as db:
        if db.info.parameter_status("is_superuser") != "on":
            pytest.skip("amcheck needs a superuser.")
        define = "CREATE OR REPLACE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE sql RETURN {}"
        db.execute(define.format("n"))
        db.execute("CREATE TABLE t AS SELECT 1 AS n; CREATE INDEX ON t (f(n))")
        assert site.faults() == []
        db.execute(define.format("-n"))
    assert site.faults()

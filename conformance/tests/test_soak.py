import functools
from pathlib import Path

import pytest
import soak_faults
import typer
from typer.testing import CliRunner

from outlive import UsageError
from outlive_conformance import postgres
from outlive_conformance import soak as command
from outlive_conformance.soak import Load, soak

pytestmark = pytest.mark.slow


def test_a_small_soak_finishes_every_run_with_one_request_each(suite):
    if not postgres.find_binaries():
        pytest.skip("It needs PostgreSQL's server binaries.")
    tally = soak(suite, Load(["openai-agents"], workers=2, runs=24, kill_every=0.2))
    assert tally.problems == []
    assert (tally.finished, tally.requests, tally.restarts) == (24, 24, 1)
    assert tally.kills > 0


@pytest.mark.parametrize(
    ("fault", "status", "verdict"),
    [
        (None, 0, "4 runs finished and 4 requests"),
        (soak_faults.request_sent_twice, 1, "The bank got 2 requests for 3."),
        (soak_faults.run_fails, 1, "'failed': 1"),
        (soak_faults.run_never_ends, 1, "'waiting': 1"),
    ],
)
def test_the_command_fails_on_a_repeated_request_or_an_unfinished_run(
    monkeypatch, fault, status, verdict
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")
    monkeypatch.setattr(command, "soak", functools.partial(soak, setup=[fault] if fault else []))
    if fault is soak_faults.run_never_ends:
        monkeypatch.setattr(command, "_STUCK_AFTER", 5)
    app = typer.Typer()
    app.command()(command.main)
    arguments = "--framework loop_harness:Loop --backend sqlite --workers 1 --runs 4"
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (result.exit_code, verdict in result.stdout) == (status, True), result.output


@pytest.mark.parametrize(
    "load", [Load(["adk"], backend="stock"), Load([]), Load(["adk", "langgraph"], workers=1)]
)
def test_a_soak_that_could_not_finish_is_refused(suite, load):
    with pytest.raises(UsageError, match="The soak"):
        soak(suite, load)

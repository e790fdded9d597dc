"""The fixed cases of every scenario, on each framework and database."""

import itertools
import os

import pytest

from outlive_conformance import harnesses, postgres
from outlive_conformance.jobs import JOB
from outlive_conformance.scenario import LEDGERS, ON_DBOS, SHARDED, Case, Cell, everything, find
from outlive_conformance.suite import cells

pytestmark = pytest.mark.slow

FRAMEWORKS = list(harnesses.KNOWN)
SCENARIOS = [name for name, one in everything().items() if not one.fault]  # see test_faults.py


def forms_of(scenario):
    return [*FRAMEWORKS, JOB] if find(scenario).jobs else FRAMEWORKS


def expect_to_pass(suite, chosen):
    """All at once, so that their waits for leases overlap."""
    passed = {result.cell for result in suite.check(*chosen) if result.status == "passed"}
    assert passed == set(chosen)


@pytest.mark.swept
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_promise_holds(suite, scenario):
    backends = LEDGERS if postgres.is_available() else ["sqlite"]
    expect_to_pass(suite, cells(forms_of(scenario), backends, [scenario]))


@pytest.mark.skipif(not postgres.is_available(), reason="Shards need PostgreSQL.")
@pytest.mark.timeout(600)
def test_every_promise_holds_on_shards(suite):
    """Shards are core's matter, so the frameworks take turns."""
    turns = ((name, forms_of(name), turn) for turn, name in enumerate(SCENARIOS))
    expect_to_pass(suite, [Cell(name, forms[n % len(forms)], SHARDED) for name, forms, n in turns])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_in_memory_control_loses_its_state(suite, framework):
    cell = Cell("sent-again", framework, "memory")
    [result] = suite.run([cell])
    assert "The first message is no longer in the history." in result.problems
    assert result.refunds == 2


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_stock_control_is_sound_until_it_is_killed_after_the_effect(suite, framework):
    cell = Cell("approved", framework, "stock")
    clean = suite.play(cell, Case.parse("approved/framework"))
    killed = suite.play(cell, Case.parse("approved/framework/after-effect-1"))
    assert (clean.problems, clean.refunds) == ((), 1)
    assert "Order 17 was refunded 2 times." in killed.problems


@pytest.mark.parametrize("framework", ["adk", "openai-agents"])
def test_dbos_sends_a_refund_twice_if_it_is_killed_before_the_step_is_recorded(suite, framework):
    """Killed just after that record it is sound, so the harness is not to blame."""
    backends = ON_DBOS if postgres.is_available() else ["dbos"]
    cases = [Case.parse(f"refund-once/resume/after-{what}-1") for what in ("effect", "record")]
    chosen = itertools.product(cells([framework], backends, ["refund-once"]), cases)
    results = {(result.cell.backend, result.case): result for result in suite.run(chosen)}
    for backend in backends:
        unrecorded, recorded = (results[backend, case] for case in cases)
        if recorded.status == "skipped" and not os.environ.get("CI"):
            pytest.skip(recorded.problems[0])
        assert (recorded.problems, recorded.kills, recorded.refunds) == ((), 1, 1)
        # Two model calls: DBOS recovered the workflow, and served the first reply from its record.
        assert (unrecorded.kills, unrecorded.refunds, unrecorded.model_calls) == (1, 2, 2)
        assert unrecorded.problems == (
            "Order 17 was refunded 2 times.",
            "The model never heard of a refund of order 17.",
        )


def test_without_its_integration_a_control_on_dbos_is_skipped_with_the_remedy(suite, monkeypatch):
    monkeypatch.setattr(harnesses, "has", lambda *names: "dbos-google-adk" not in names)
    results = suite.run(cells(["adk", "langgraph"], ["dbos"], ["sent-again"]))
    found = {result.cell.framework: result for result in results}
    assert (found["adk"].status, found["langgraph"].status) == ("skipped", "not applicable")
    assert "pip install dbos-google-adk" in found["adk"].problems[0]


def test_a_run_whose_one_retry_is_killed_too_is_finished_by_a_verdict(suite):
    """A sweep meets this only with some seeds."""
    case = Case.parse("refund-once/resume/before-effect-1+before-effect-1")
    result = suite.play(Cell(case.scenario, "openai-agents", "sqlite"), case)
    assert (result.problems, result.kills, result.refunds) == ((), 2, 1)

"""The fixed cases of every scenario, on each framework and database."""

import pytest

from outlive_conformance import harnesses, postgres
from outlive_conformance.jobs import JOB
from outlive_conformance.scenario import LEDGERS, SHARDED, Case, Cell, everything, find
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


def test_a_run_whose_one_retry_is_killed_too_is_finished_by_a_verdict(suite):
    """A sweep meets this only with some seeds."""
    case = Case.parse("refund-once/resume/before-effect-1+before-effect-1")
    result = suite.play(Cell(case.scenario, "openai-agents", "sqlite"), case)
    assert (result.problems, result.kills, result.refunds) == ((), 2, 1)

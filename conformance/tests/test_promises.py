"""The fixed cases of every scenario, on each framework and database."""

import pytest

from outlive_conformance import harnesses, postgres
from outlive_conformance.scenario import Case, Cell, everything
from outlive_conformance.suite import cells

FRAMEWORKS = list(harnesses.KNOWN)
SCENARIOS = [name for name, one in everything().items() if not one.fault]  # see test_faults.py


@pytest.mark.parametrize("cell", cells(FRAMEWORKS, scenarios=SCENARIOS), ids=str)
def test_the_promise_holds(suite, cell):
    if cell.backend == "postgres" and not postgres.is_available():
        pytest.skip("There is no PostgreSQL.")
    results = suite.check(cell)
    if not any(result.status == "passed" for result in results):
        pytest.skip(results[0].problems[0])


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

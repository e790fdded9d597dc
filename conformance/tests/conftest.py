from collections import Counter

import pytest
from desk import JOB, Desk

from outlive_conformance import harnesses
from outlive_conformance.suite import Suite


def pytest_terminal_summary(terminalreporter):
    tally = Counter()
    for report in terminalreporter.getreports("passed"):
        tally.update(dict(report.user_properties).get("generated", {}))
    if tally:
        terminalreporter.write_line(f"Generated: {tally['programs']}, with {tally['kills']} kills.")


@pytest.fixture(scope="session")
def suite():
    with Suite() as suite:
        yield suite


@pytest.fixture(params=list(harnesses.KNOWN))
def desk(request, ledger):
    return Desk(request.param, ledger)


@pytest.fixture(params=[JOB, *harnesses.KNOWN])
def anywhere(request, ledger):
    return Desk(request.param, ledger)

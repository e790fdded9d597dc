import pytest

from outlive import UsageError
from outlive_conformance import postgres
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
    "load", [Load(["adk"], backend="stock"), Load([]), Load(["adk", "langgraph"], workers=1)]
)
def test_a_soak_that_could_not_finish_is_refused(suite, load):
    with pytest.raises(UsageError, match="The soak"):
        soak(suite, load)

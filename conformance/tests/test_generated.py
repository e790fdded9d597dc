"""P2 and P8 hold for generated programs, in every form.

To search longer, and shrink what fails:
    OUTLIVE_GENERATED_SEED=7 OUTLIVE_GENERATED_COUNT=500 pytest THIS_FILE
"""

import os
import sys
from collections import Counter

import programs
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from outlive_conformance.generated import oracle
from outlive_conformance.generated.forms import FORMS
from outlive_conformance.generated.grammar import (
    Apart,
    Both,
    Branch,
    Case,
    Outage,
    Retry,
    Send,
    Step,
    Then,
    Try,
)
from outlive_conformance.generated.trial import Trial
from outlive_conformance.generated.world import World
from outlive_conformance.protocol import Outcome

SEED = os.environ.get("OUTLIVE_GENERATED_SEED", "0")
COUNT = int(os.environ.get("OUTLIVE_GENERATED_COUNT", "8"))
"""How many programs each form gets on each database. A sixth as many more are killed."""
SHRINKS = "OUTLIVE_GENERATED_COUNT" in os.environ
"""Making a failing program small can take minutes."""

pytestmark = pytest.mark.slow


@pytest.mark.timeout(300 + 10 * COUNT)
@pytest.mark.parametrize("killed", [False, True], ids=["interrupted", "killed"])
@pytest.mark.parametrize("form", FORMS)
def test_a_program_sends_one_path_once(form, killed, ledger, url, tmp_path, request):
    usual = getattr(sys.modules.get(programs.TRAIL), "PATIENCE", None)
    tally = Counter()

    @seed(f"{SEED} {request.node.name}")
    @settings(
        max_examples=1 + (COUNT // 6 if killed else COUNT),  # the first is always the simplest
        phases=[Phase.generate, Phase.shrink] if SHRINKS else [Phase.generate],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs.cases(killed=killed))
    def holds(case):
        trial = Trial(case, form, url, tmp_path, programs.lose_patience)
        try:
            faults = trial.faults(ledger)
        finally:
            programs.set_patience(usual)
        tally.update(programs=1, kills=len(trial.world.all("killed")))
        assert not faults, "\n".join([*faults, repr(case), *trial.world.lines()])

    holds()
    request.node.user_properties.append(("generated", dict(tally)))


@pytest.mark.parametrize("form", FORMS)
def test_a_fallback_in_a_unit_of_its_own_is_left_behind(form, ledger, url, tmp_path):
    part = Then(Try(Step(failures=1), Apart(Then(Step(), Outage()))), Outage())
    trial = Trial(Case(((part,),)), form, url, tmp_path, programs.lose_patience)
    assert trial.faults(ledger) == []


DIVERGED = Outcome("failed", "diverged")
COMPLETED = Outcome("completed")
FORK = Branch("unrecorded", Then(Send(), Send()), Send())


@pytest.mark.parametrize(
    ("node", "sent", "outcome", "flipped", "fault"),
    [
        (FORK, ["0.0", "0.1"], COMPLETED, False, None),
        (FORK, ["0.0"], DIVERGED, True, None),
        (FORK, ["0.0"], DIVERGED, False, "should have completed"),
        (FORK, ["0.0"], COMPLETED, True, "no whole path"),
        (FORK, ["0.0", "1"], DIVERGED, True, "no one path"),
        (Both(Send(), Send()), ["0", "1", "0"], COMPLETED, False, "sent 2 times"),
        (Try(Send(failures=1), Send()), ["0", "1"], COMPLETED, False, "no one path"),
        (Retry(Then(Step(failures=1), Send())), ["0.1", "0'.1"], COMPLETED, False, "no one path"),
    ],
)
def test_the_oracle_tells_right_from_wrong(tmp_path, node, sent, outcome, flipped, fault):
    world = World(tmp_path / "world.log")
    for label in sent:
        world.note("sent", f"r0p0.{label}")
    if flipped:
        world.note("flipped", "r0p0")
    faults = oracle.faults(((node,),), world, outcome)
    assert [fault in each for each in faults] == ([True] if fault else [])

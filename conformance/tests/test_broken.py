"""The suite can fail: each ledger that lacks a safeguard breaks an invariant of a named case."""

import pytest

from outlive_conformance import broken
from outlive_conformance.scenario import Case, Cell

TWICE = "Order 17 was refunded 2 times."
CAUGHT = [
    (broken.no_commit_before_the_effect, "refund-once/resume/after-effect-1", TWICE),
    (broken.no_fencing, "frozen-owner/in-model-call", "The old owner wrote to"),
    (broken.unknown_is_retryable, "refund-once/resume/after-effect-1", TWICE),
    (broken.unknown_is_retryable, "service-times-out/person", TWICE),
    (broken.doubt_is_forgotten, "doubt-is-sticky/plain", TWICE),
    (broken.key_from_all_arguments, "sent-again/plain/after-effect-1", TWICE),
    (broken.approval_usable_twice, "approval-is-spent/effect", TWICE),
    (
        broken.lost_reply_is_a_rollback,
        "commit-reply-lost/brief/before-commit-2",
        "The history has the message 2 times.",
    ),
    (broken.each_process_has_its_own_clock, "skewed-clocks/plain", "A fast clock ended"),
]
ON_POSTGRES = {"commit-reply-lost", "skewed-clocks"}


@pytest.mark.parametrize(
    ("breakage", "name", "violation"), CAUGHT, ids=[f"{b.__name__}-{n}" for b, n, _ in CAUGHT]
)
def test_a_broken_ledger_fails_a_case_that_a_sound_one_passes(suite, breakage, name, violation):
    case = Case.parse(name)
    backend = "postgres" if case.scenario in ON_POSTGRES else "sqlite"
    cell = Cell(case.scenario, "openai-agents", backend)
    sound = suite.play(cell, case)
    if sound.status == "not applicable":
        pytest.skip(sound.problems[0])
    assert sound.problems == ()
    problems = suite.play(cell, case, setup=[breakage]).problems
    assert any(problem.startswith(violation) for problem in problems), problems
    assert not any("Traceback" in problem or "raised" in problem for problem in problems), problems

"""The suite can fail: each ledger that lacks a safeguard breaks an invariant of a named case."""

import pytest

from outlive_conformance import broken
from outlive_conformance.jobs import JOB
from outlive_conformance.scenario import Case, Cell, find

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
        broken.a_replay_forgets_that_it_asked_again,
        "asked-again/effect/after-effect-1",
        "The approver was asked 3 times.",
    ),
    (
        broken.lost_reply_is_a_rollback,
        "commit-reply-lost/brief/before-commit-2",
        "The history has the message 2 times.",
    ),
    (broken.each_process_has_its_own_clock, "skewed-clocks/plain", "A fast clock ended"),
    (broken.any_signal_wakes, "woken-by-signal/in-effect", "The run does not wait"),
    (broken.any_signal_wakes, "signalled-while-dead/plain/after-model-1", "The run does not wait"),
    (broken.signals_are_not_kept, "signalled-while-dead/plain/after-model-1", "The run did not"),
    (broken.timers_begin_anew, "woken-by-timer/plain", "The run did not finish: waiting (timer)"),
    (broken.streams_start_afresh, "streamed/plain/after-effect-1", "A recorded model reply was"),
    (broken.followers_leave_early, "streamed/plain/after-effect-1", "The follower saw"),
    (broken.no_tombstone_for_an_effect, "removed/pruned", TWICE),
    (broken.no_tombstone_for_an_effect, "erased-in-doubt/plain/after-effect-1", TWICE),
    (broken.no_tombstone_for_a_run, "removed/erased/after-commit-2", "The removed run was run"),
    (broken.any_version_is_served, "other-version/plain/after-effect-1", "Another version took"),
    (broken.any_build_may_write, "newer-schema/in-model-call", "The old build wrote or sent"),
]
CAUGHT_AS_JOBS = [
    (
        broken.children_start_anew,
        "fanned-out/plain/after-effect-1",
        "'Refund order 18' was started",
    ),
    (broken.order_is_not_recorded, "fanned-out/plain/after-effect-1", "A replay had its children"),
    (broken.parents_do_not_park, "one-slot/plain/after-effect-1", "The parent does not wait"),
    (
        broken.cancelling_stops_at_the_parent,
        "tree-cancelled/plain/after-commit-1",
        "'17' was sent 1",
    ),
    (broken.undone_oldest_first, "undone/asked/after-effect-2", "The requests came in the wrong"),
    (broken.unknown_is_retryable, "undone/on-failure/after-effect-1", "'undo 19' was sent 2"),
    (broken.undone_runs_go_on, "undone/on-failure/after-effect-1", "'Refund all three' is not"),
    (broken.undone_is_free_to_its_replay, "undoes-itself/plain/after-effect-2", "'19' was sent 2"),
    (
        broken.unknown_is_not_undone,
        "undone-in-doubt/reconcile/after-effect-2",
        "'undo 18' was sent 0",
    ),
    (broken.each_process_counts_its_own_runs, "running-limited/plain", "3 runs were at work"),
    (broken.the_dead_keep_their_slots, "running-limited/plain", "'Hello 0' is not completed"),
    (
        broken.starts_are_counted_in_memory,
        "starts-limited/plain/before-model-2",
        "'Hello 2' is not",
    ),
    (
        broken.each_attempt_has_its_own_budget,
        "over-budget/amount/after-effect-1",
        "'18' was sent 1",
    ),
    (broken.declaring_ends_a_pause, "schedule-paused/plain/after-commit-1", "Paused, the schedule"),
    (
        broken.notices_follow_their_change,
        "noticed/plain/after-effect-1",
        "'wait.closed r1 approved' was sent 0",
    ),
    (broken.unknown_is_retryable, "noticed/plain/after-effect-3", "A key was used for two"),
]
ON_POSTGRES = {"commit-reply-lost", "skewed-clocks"}


@pytest.mark.parametrize(
    ("breakage", "name", "violation"),
    [
        pytest.param(*row, id=f"{row[0].__name__}-{row[1]}", marks=marks)
        for rows, marks in ((CAUGHT, []), (CAUGHT_AS_JOBS, [pytest.mark.slow]))
        for row in rows
    ],
)
def test_a_broken_ledger_fails_a_case_that_a_sound_one_passes(suite, breakage, name, violation):
    case = Case.parse(name)
    backend = "postgres" if case.scenario in ON_POSTGRES else "sqlite"
    cell = Cell(case.scenario, JOB if find(case.scenario).jobs else "openai-agents", backend)
    if find(case.scenario).fault or case not in cell.cases():  # or test_promises.py plays it
        sound = suite.play(cell, case)
        if sound.status == "skipped":
            pytest.skip(sound.problems[0])
        assert sound.status == "passed", sound.explain()
    problems = suite.play(cell, case, setup=[breakage]).problems
    assert any(problem.startswith(violation) for problem in problems), problems
    assert not any("Traceback" in problem or "raised" in problem for problem in problems), problems

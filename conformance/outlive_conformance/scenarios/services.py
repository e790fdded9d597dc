"""The bank's answer does not say whether it made the refund."""

from typing import Literal

from outlive import Applied
from outlive_conformance import child
from outlive_conformance.child import Agent
from outlive_conformance.errand import Errand, expect_refunds
from outlive_conformance.outage import expect_intact
from outlive_conformance.points import Event
from outlive_conformance.scenario import scenario
from outlive_conformance.script import ask, refund
from outlive_conformance.service import NO_ANSWER, ServiceError
from outlive_conformance.stage import Stage

Settle = Literal["reconcile", "keys", "person"]

ONE = ask("Refund order 17", refund("17"))
SETTLING = {settle: {"settle": settle} for settle in ("reconcile", "keys", "person")}
_QUICKLY = {"backoff": 0.01}


def _answer(stage: Stage, *failures: tuple[str, int]) -> None:
    """Fail the next refunds with these statuses, each "before" or "after" the bank makes it."""
    left = list(failures)

    def fail(event: Event) -> None:
        if left and event.is_at(left[0][0], "effect"):
            raise ServiceError(left.pop(0)[1])

    stage.service.hooks.append(fail)


def _commits_and_answers(stage: Stage, status: int, settle: Settle) -> None:
    _answer(stage, ("after", status))
    errand = Errand(stage, Agent(settle=settle, policy=_QUICKLY), ONE)
    outcome = errand.drive()
    if settle == "person":
        stage.expect(outcome.reason == "unknown", f"The run did not wait, but is {outcome}.")
        for effect in errand.unknown():
            stage.ledger.effects.resolve(effect, Applied(stage.bank.find(effect.key)), by="bea")
        errand.drive(child.resume)
    errand.expect_finished()
    sent, due = len(stage.bank.requests), 2 if settle == "keys" else 1
    stage.expect(sent == due, f"The bank got {sent} requests, not {due}.")
    expect_intact(stage)


@scenario("P2", "P3", variants=SETTLING, fault=True)
def service_times_out(stage: Stage, settle: Settle) -> None:
    """The bank makes the refund, and the call then times out."""
    _commits_and_answers(stage, NO_ANSWER, settle)


@scenario("P2", "P3", variants=SETTLING, fault=True)
def service_throttles(stage: Stage, settle: Settle) -> None:
    """The bank makes the refund, and answers 429 all the same."""
    _commits_and_answers(stage, 429, settle)


@scenario("P2", "P3", fault=True)
def doubt_is_sticky(stage: Stage) -> None:
    """A refund times out and its resend is turned away: it stays unknown, and is not made anew."""
    _answer(stage, ("after", NO_ANSWER), ("before", 429))
    policy = {**_QUICKLY, "retry_on": ServiceError, "attempts": 2}
    insistent = ask("Refund order 17, and try again if need be", refund("17"), refund("17"))
    errand = Errand(stage, Agent(settle="keys", policy=policy), insistent)
    outcome = errand.drive()
    expect_refunds(stage, "17")
    stage.expect(outcome.reason == "unknown", f"The run did not wait, but is {outcome}.")
    stage.expect(errand.unknown(), "The refund is not listed as unknown.")
    errand.drive(child.resume)
    errand.expect_finished()
    expect_intact(stage)

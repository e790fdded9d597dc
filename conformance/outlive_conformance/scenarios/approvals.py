"""An approval outlives the process that asked for it, and is used once."""

from typing import Literal

from outlive_conformance import child
from outlive_conformance.child import Agent
from outlive_conformance.errand import Errand, expect_refunds, race, results_shown
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.scenario import scenario
from outlive_conformance.script import ask, refund
from outlive_conformance.stage import Stage

Asker = Literal["effect", "framework"]

ONE = ask("Refund order 17", refund("17"))
ASKERS = {"effect": {"asker": "effect"}, "framework": {"asker": "framework"}}


def _asked(stage: Stage, asker: Asker, *, validates: bool = False) -> Errand:
    """A run that waits for its approval, and whose process is gone."""
    if stage.site is None and asker == "effect":
        raise NotApplicable("It needs a ledger.")
    errand = Errand(stage, Agent(approval=asker, validates=validates), ONE)
    outcome = errand.drive()
    errand.process.end()
    if (outcome.status, outcome.reason) != ("waiting", "approval") or stage.bank.requests:
        raise AssertionError(f"The run did not wait for an approval. It is {outcome}.")
    if stage.site is not None:
        shown = [(w.tool, w.args) for w in stage.ledger.waits.list(status="open")]
        call = errand.model_calls[-1].reply.calls[0]
        stage.expect(shown == [(call.tool, call.args)], f"The approver is shown: {shown}")
    return errand


def _expect_asked_once(stage: Stage, status: str) -> None:
    if stage.site is not None:
        waits = [wait.status.value for wait in stage.ledger.waits.list()]
        stage.expect(waits == [status], f"There is not just one {status} wait, but: {waits}")


@scenario("P2", "P5", variants=ASKERS, kills=["after-effect-1"], sweep=True, native=True)
def approved(stage: Stage, asker: Asker) -> None:
    """Asked before a restart, approved after it, killed after the refund: nobody is asked again."""
    errand = _asked(stage, asker)
    errand.drive(child.decide, child.decide, True)
    errand.expect_finished()
    _expect_asked_once(stage, "approved")


@scenario("P2", "P5", variants=ASKERS)
def approved_twice(stage: Stage, asker: Asker) -> None:
    """Two processes approve at once, with the same edit: one refund, of the edited amount."""
    errand = _asked(stage, asker)
    outcomes = race(stage, errand.agent, 2, child.decide, ONE, True, {"cents": 300})
    stage.expect(len(set(outcomes)) == 1, f"They got different outcomes: {outcomes}")
    errand.process, errand.outcome = stage.processes[max(stage.processes)], outcomes[0]
    errand.expect_finished()
    _expect_asked_once(stage, "approved")
    sent = [request.cents for request in stage.bank.requests]
    stage.expect(sent == [300], f"300 cents were approved, and the bank was sent {sent}.")


@scenario("P2", "P5", variants=ASKERS, kills=["after-effect-1"], sweep="after")
def asked_again(stage: Stage, asker: Asker) -> None:
    """An edit that the tool's validator refuses is asked about once more, and is never sent."""
    errand, waits = _asked(stage, asker, validates=True), stage.ledger.waits
    outcome = errand.drive(child.decide, child.decide, True, {"cents": 350})
    if not stage.expect(outcome.reason == "approval", f"Nobody was asked again: {outcome}"):
        return
    [second] = waits.list(status="open")
    stage.expect(child.NO_COINS in str(second.problem), f"The approver is told: {second.problem}")
    waits.approve(second, by="bea", args={"cents": 300})
    errand.drive(child.resume)
    errand.expect_finished()
    asked, sent = len(waits.list()), {request.cents for request in stage.bank.requests}
    stage.expect(asked == 2, f"The approver was asked {asked} times.")
    stage.expect(sent == {300}, f"300 cents were approved, and the bank was sent {sent}.")
    edits = len(stage.ledger.decisions.list(run_id=ONE.run_id, by="bea", action="wait.approve"))
    stage.expect(edits == 2, f"Two approvals were given, and the audit has {edits}.")


@scenario("P2", "P5", variants=ASKERS)
def approval_is_spent(stage: Stage, asker: Asker) -> None:
    """An approval covers one call: the same call again is asked about again."""
    twice = ask("Refund order 17 twice", refund("17"), refund("17"))
    errand = Errand(stage, Agent(approval=asker, intent=False), twice)
    errand.drive()
    outcome = errand.drive(child.decide, child.decide, True)
    expect_refunds(stage, "17")
    if stage.expect(outcome.reason == "approval", f"Nobody was asked again. The run is {outcome}."):
        [second] = stage.ledger.waits.list(status="open")
        stage.ledger.waits.reject(second, by="bea")
        errand.drive(child.resume)
        errand.expect_finished()


@scenario("P5", variants=ASKERS, sweep=True, native=True)
def rejected(stage: Stage, asker: Asker) -> None:
    """A rejected call is not sent, and the model is told why."""
    errand = _asked(stage, asker)
    errand.drive(child.decide, child.decide, False)
    errand.expect_finished(refunds=0)
    _expect_asked_once(stage, "rejected")
    if stage.site is not None:  # `Native.decide` carries no reason
        told = results_shown(errand.model_calls[-1])
        stage.expect(told and child.REJECTION in told[-1], f"The model was told: {told}")


@scenario("P5", variants=ASKERS)
def expired(stage: Stage, asker: Asker) -> None:
    """Past its deadline an approval counts as rejected: a worker goes on, and nothing is sent."""
    errand = _asked(stage, asker)
    stage.let_pass(49 * 3600)
    errand.drive(child.leave_to_worker)
    errand.expect_finished(refunds=0)
    _expect_asked_once(stage, "expired")
    told = results_shown(errand.model_calls[-1])
    stage.expect(told and "deadline" in told[-1], f"The model was told: {told}")

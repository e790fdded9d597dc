"""A refund is made once, however its run is killed, restarted or repeated."""

from typing import Any

from outlive import Applied, NotApplied
from outlive_conformance import child, harnesses
from outlive_conformance.child import Agent
from outlive_conformance.errand import (
    Command,
    Errand,
    expect_answered,
    expect_refunds,
    kill_first_attempt,
    results_shown,
)
from outlive_conformance.points import PATIENCE, Event
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.scenario import scenario
from outlive_conformance.script import Ask, ask, refund
from outlive_conformance.service import ServiceError
from outlive_conformance.stage import Stage

ONE = ask("Refund order 17", refund("17"))
TWO = ask("Refund orders 17 and 18", [refund("17"), refund("18")])
AGAIN = ask("Refund order 17, I said", refund("17"), run_id="r2")

RESTARTS = {"resume": {"restart": child.resume}, "resend": {"restart": child.send}}
MOMENTS = ["before-effect-1", "after-effect-1", "after-record-1", "after-model-2"]
BETWEEN = ["before-effect-2"]

# Each way to settle meets every moment, and the two ways to restart share them out.
_SETTLING: dict[str, dict[str, Any]] = {
    **RESTARTS,
    "parallel": {"restart": child.resume, "message": TWO},
}
_SETTLING_KILLS = {"resume": MOMENTS[::2], "resend": MOMENTS[1::2], "parallel": BETWEEN}


def _one_after_the_other(stage: Stage) -> None:
    """Keep the second of two parallel refunds from the bank until the first is recorded."""
    if not stage.kills or str(stage.kills[0]) not in BETWEEN:
        return
    arrived: list[Event] = []

    def first_is_recorded() -> bool:
        return any(event.is_at("after", "record") for event in stage.service.events)

    def hold(event: Event) -> None:
        if event.is_at("before", "effect") and not stage.deaths:
            arrived.append(event)
            if arrived[0] is not event:
                # A stock backend may store nothing until both have returned.
                patience = PATIENCE if stage.site else 2
                stage.wait_until(lambda: stage.service.dead or first_is_recorded(), patience)

    stage.service.hooks.append(hold)


@scenario("P1", "P2", "P4", variants=RESTARTS, kills=MOMENTS, sweep=True, native=True)
def refund_once(stage: Stage, restart: Command) -> None:
    """Killed and restarted, with `reconcile`: one refund, one message, a whole history."""
    errand = Errand(stage, Agent(), ONE)
    errand.drive(child.send, restart)
    errand.expect_finished()


@scenario("P2", "P4", variants=RESTARTS, kills=BETWEEN, sweep=True, native=True)
def parallel_calls(stage: Stage, restart: Command) -> None:
    """Killed between two parallel calls, each refund is made once."""
    _one_after_the_other(stage)
    errand = Errand(stage, Agent(), TWO)
    errand.drive(child.send, restart)
    errand.expect_finished()


@scenario("P2", "P4", kills=["after-effect-2"], sweep=True, native=True)
def undeclared_intent(stage: Stage) -> None:
    """With no declared intent, each call's place in the run keeps it from being sent twice."""
    message = ask("Refund order 17, then 18", refund("17"), refund("18"))
    errand = Errand(stage, Agent(intent=False), message)
    errand.drive()
    errand.expect_finished()


@scenario("P2", variants=_SETTLING, kills=_SETTLING_KILLS, sweep=True)
def enforced_key(stage: Stage, restart: Command, message: Ask = ONE) -> None:
    """A service that enforces keys gets the same key, and the same arguments, in every resend."""
    _one_after_the_other(stage)
    errand = Errand(stage, Agent(settle="keys"), message)
    errand.drive(child.send, restart)
    errand.expect_finished()
    for order in message.orders:
        sent = {(r.key, r.cents, r.note) for r in stage.bank.requests if r.order_id == order}
        stage.expect(len(sent) == 1, f"The requests for order {order} differ: {sent}")


@scenario("P2", "P3", variants=_SETTLING, kills=_SETTLING_KILLS, sweep=True)
def unknown_waits(stage: Stage, restart: Command, message: Ask = ONE) -> None:
    """With nothing to settle it, an unknown refund is listed and holds up only its own run."""
    _one_after_the_other(stage)
    errand = Errand(stage, Agent(settle="person"), message)
    outcome = errand.drive(child.send, restart)
    in_flight = any(death.what == "effect" for death in stage.deaths)
    stage.expect(outcome.reason == "unknown" or not in_flight, f"The run did not wait: {outcome}")
    while (outcome.status, outcome.reason) == ("waiting", "unknown"):
        if not stage.doomed:
            other = ask("Refund order 99", refund("99"), thread="t2", run_id="r2", user="bob")
            elsewhere = errand.process.call(child.send, other)
            stage.expect(elsewhere.status == "completed", f"Another thread is {elsewhere}.")
            expect_refunds(stage, "99")
        if not stage.expect(unknown := errand.unknown(), "No effect is listed as unknown."):
            return
        for effect in unknown:
            found = stage.bank.find(effect.key)
            stage.ledger.effects.resolve(
                effect, Applied(found) if found else NotApplied(), by="bea"
            )
        outcome = errand.drive(restart, restart)
    errand.expect_finished()


@scenario("P2", kills=["after-effect-1"], native=True)
def sent_again(stage: Stage) -> None:
    """After a kill, the user asks again in other words, as a new run: one refund."""
    kill_first_attempt(stage, Agent(), ONE)
    errand = Errand(stage, Agent(), AGAIN)
    errand.drive()
    errand.expect_finished()
    kept = any(message.text == ONE.text for message in errand.history())
    stage.expect(kept, "The first message is no longer in the history.")


@scenario("P2", kills=["after-effect-1"])
def across_frameworks(stage: Stage) -> None:
    """One intent, reached from different frameworks, gives one refund and one receipt."""
    others = [name for name in harnesses.installed() if name != stage.framework]
    if not others:
        raise NotApplicable("It needs a second framework.")
    kill_first_attempt(stage, Agent(), ONE)
    for number, other in enumerate(others):
        message = ask(f"Refund it, {number}", refund("17"), thread=other, run_id=other)
        outcome = stage.start(Agent(), framework=other).call(child.send, message)
        receipt = stage.bank.refunds[0].receipt
        stage.expect(receipt in str(outcome.text), f"{other} did not get the receipt: {outcome}")
    errand = Errand(stage, Agent(), ONE)
    errand.drive(child.resume)
    errand.expect_finished()


@scenario("P2", "P4", native=True)
def model_fails(stage: Stage) -> None:
    """A model call that fails after the refund, followed by `resume`, costs no second refund."""
    failures = [ServiceError(429, "Too many requests.")]

    def fail_once(event: Event) -> None:
        if event.is_at("before", "model") and stage.bank.refunds and failures:
            raise failures.pop()

    stage.service.hooks.append(fail_once)
    errand = Errand(stage, Agent(intent=False, settle="person"), ONE)
    outcome = errand.drive()
    stage.expect(outcome.reason == "ServiceError", f"The caller got no error, but: {outcome}")
    errand.process.end()
    errand.drive(child.resume)
    errand.expect_finished()


@scenario("P2")
def other_amount(stage: Stage) -> None:
    """Another amount under the same intent is a conflict, and never the old receipt alone."""
    process = stage.start(Agent())
    process.call(child.send, ONE)
    more = ask("Refund 900 on order 17", refund("17", 900), thread="t2", run_id="r2")
    outcome = process.call(child.send, more)
    expect_refunds(stage, "17")
    stage.expect(outcome.status == "completed", f"The second run is {outcome}.")
    told = results_shown(stage.model.calls[-1])
    conflict = len(told) == 1 and "Conflict" in told[0] and "cents" in told[0]
    stage.expect(conflict, f"The model was not told of a conflict, but: {told}")


@scenario(
    "P2",
    "P3",
    variants={"intent": {"intent": True}, "no-intent": {"intent": False}},
    kills=["after-effect-1"],
)
def unknown_is_told(stage: Stage, intent: bool) -> None:
    """The thread takes its next message, the model hears the truth, and cannot repeat the call."""
    agent = Agent(settle="person", intent=intent)
    kill_first_attempt(stage, agent, ONE)
    process = stage.start(agent)
    outcome = process.call(child.resume, ONE)
    stage.expect(outcome.reason == "unknown", f"The first run did not wait: {outcome}")

    outcome = process.call(child.send, ask("Did that work?", run_id="r3"))
    stage.expect(outcome.status == "completed", f"The next message was not taken: {outcome}")
    told = results_shown(stage.model.calls[-1])
    stage.expect(len(told) == 1 and "is unknown" in told[0], f"The model was told: {told}")
    said = process.call(child.history, ONE.thread, ONE.user)
    expect_answered(stage, said)
    asked = [message.text for message in said if message.role == "user"]
    stage.expect(asked == [ONE.text, "Did that work?"], f"The user's messages are: {asked}")

    outcome = process.call(child.send, AGAIN)
    expect_refunds(stage, "17")
    heard = "unknown" in str(outcome.text if outcome.status == "completed" else outcome.reason)
    stage.expect(heard, f"The repeated call neither waited nor was told the truth: {outcome}")
    stage.expect(len(stage.ledger.effects.list(state="unknown")) == 1, "It is no longer listed.")

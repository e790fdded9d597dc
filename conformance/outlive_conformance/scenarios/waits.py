"""A run that waits for an event or a time holds no process, and wakes when it should."""

from outlive_conformance import child
from outlive_conformance.child import NOT_YET, PARCEL, Agent
from outlive_conformance.errand import Errand, kill_first_attempt, results_shown
from outlive_conformance.points import Event
from outlive_conformance.scenario import scenario
from outlive_conformance.script import Ask, Use, ask, refund
from outlive_conformance.service import ServiceError
from outlive_conformance.stage import Stage

AGENT = Agent(waits=True)
HOUR = 3600
AWAIT_PARCEL: Use = "await_parcel", {}


def _expect_waiting(errand: Errand, reason: str, when: str) -> bool:
    """A new process that is asked to continue the run leaves it waiting."""
    outcome = errand.drive(child.resume)
    errand.process.end()
    waits = (outcome.status, outcome.reason) == ("waiting", reason)
    return errand.stage.expect(waits, f"The run does not wait {when}, but is {outcome}.")


def _expect_told(errand: Errand, payload: str) -> None:
    told = results_shown(errand.model_calls[-1])
    errand.stage.expect(told and payload in told[0], f"The model was told: {told}")


@scenario(
    "P2",
    "P4",
    "P5",
    variants={
        "in-tool": {"message": ask("Wait for the parcel", AWAIT_PARCEL)},
        "in-effect": {"message": ask("Refund order 17", refund("17"))},
    },
    kills={"in-tool": ["before-model-2"], "in-effect": []},
    sweep="after-commit",
)
def woken_by_signal(stage: Stage, message: Ask) -> None:
    """A run wakes on its own signal, and not on an older one, another, or another tenant's."""
    turned_away: set[int] = set()

    def turn_away(event: Event) -> None:
        # Once a process, so that an effect that is woken wrongly ends instead of spinning.
        if event.is_at("before", "effect") and event.process not in turned_away:
            turned_away.add(event.process)
            raise ServiceError(NOT_YET)

    stage.service.hooks.append(turn_away)
    stage.ledger.signal(PARCEL, "an earlier parcel")
    errand = Errand(stage, AGENT, message)
    errand.drive()
    errand.process.end()
    stage.ledger.signal("parcel-lost", "another event")
    stage.ledger.scoped("acme").signal(PARCEL, "another tenant's parcel")
    run = stage.ledger.runs.get(message.run_id)
    if not stage.expect(run.reason == "event", f"The run does not wait, but is {run.status}."):
        return
    stage.service.hooks.remove(turn_away)
    stage.ledger.signal(PARCEL, "the parcel of order 17")
    errand.drive(child.leave_to_worker, child.leave_to_worker)
    errand.expect_finished()
    if not message.orders:
        _expect_told(errand, "the parcel of order 17")


@scenario("P4", "P5", kills=["after-model-1"])
def signalled_while_dead(stage: Stage) -> None:
    """A signal that comes while the run is dead, and has yet to listen, serves one wait."""
    message = ask("Wait for two parcels", AWAIT_PARCEL, AWAIT_PARCEL)
    kill_first_attempt(stage, AGENT, message)
    stage.ledger.signal(PARCEL, "the first parcel")
    errand = Errand(stage, AGENT, message)
    if _expect_waiting(errand, "event", "for a second signal"):
        stage.ledger.signal(PARCEL, "the second parcel")
        errand.drive(child.resume)
        errand.expect_finished()
        _expect_told(errand, "the first parcel")


@scenario("P4", kills=["before-model-2"])
def woken_by_timer(stage: Stage) -> None:
    """A sleep ends at its stored time: a restart neither cuts it short nor begins it anew."""
    errand = Errand(stage, AGENT, ask("Come back later", ("sleep", {"hours": 6})))
    errand.drive()
    errand.process.end()
    stage.let_pass(5 * HOUR)
    if _expect_waiting(errand, "timer", "until its time"):
        stage.let_pass(HOUR)
        errand.drive(child.leave_to_worker, child.leave_to_worker)
        errand.expect_finished()

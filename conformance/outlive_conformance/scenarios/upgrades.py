"""Stored state is left alone by code that may not be able to read it."""

from outlive import SchemaMismatch
from outlive_conformance import child
from outlive_conformance.child import Agent, App
from outlive_conformance.errand import Errand, kill_first_attempt
from outlive_conformance.scenario import scenario
from outlive_conformance.script import ask, refund
from outlive_conformance.stage import LONG_LEASE, Stage

ONE = ask("Refund order 17", refund("17"))


def _passed_since(stage: Stage, mark: int) -> list[str]:
    return [f"{event.what} {event.writes}" for event in stage.service.events[mark:]]


@scenario("P4", "P7", kills=["after-effect-1"])
def other_version(stage: Stage) -> None:
    """A dead run is left alone by another version, until one says that it accepts it."""
    kill_first_attempt(stage, Agent(settings={"version": "1"}), ONE)
    stage.let_pass(LONG_LEASE + 1)
    stranger = stage.start(Agent(settings={"version": "2"}))
    for command, caller in ((child.resume, "resume"), (child.send, "run")):
        outcome = stranger.call(command, ONE)
        refused = outcome.reason == "VersionMismatch"
        stage.expect(refused, f"Another version's {caller} was not refused: {outcome}")
    stranger.call(child.work, poll=0.1)
    attempts = stage.ledger.runs.get(ONE.run_id).attempt
    stage.expect(attempts == 1, "Another version took the run.")

    errand = Errand(stage, Agent(settings={"version": "3", "accepts": ["1"]}), ONE)
    errand.drive(child.leave_to_worker)
    errand.expect_finished()


async def _worker_stops(app: App) -> bool:
    try:
        await child.work(app)
    except SchemaMismatch:
        return True
    return False


@scenario(
    "P2",
    "P7",
    variants={"in-model-call": {"at": "after-model-1"}, "in-effect": {"at": "after-effect-1"}},
)
def newer_schema(stage: Stage, at: str) -> None:
    """Once a migration shuts a build out, its processes write and send nothing, even mid-run."""
    assert stage.site is not None
    old = stage.start(Agent())
    trap = stage.trap(at, old)
    old.begin(child.send, ONE)
    trap.wait()
    stage.site.execute("UPDATE outlive_meta SET oldest_build = oldest_build + 1000")
    try:
        mark = len(stage.service.events) + 1  # the trapped event has yet to be logged
        trap.release()
        outcomes = [old.finish()]
        old.end()
        if stage.expect(outcomes[0].status == "raised", f"The old build went on: {outcomes[0]}"):
            restarted = stage.start(Agent())
            outcomes.append(restarted.call(child.resume, ONE))
            stage.expect(restarted.call(_worker_stops), "A worker of the old build went on.")
        for outcome in outcomes:
            stage.expect(outcome.reason == "SchemaMismatch", f"A caller was told: {outcome}")
        done = _passed_since(stage, mark)
        stage.expect(not done, f"The old build wrote or sent: {done}")
    finally:
        # The suite has only one build, so this stands for deploying the newer one.
        stage.site.execute("UPDATE outlive_meta SET oldest_build = oldest_build - 1000")
    stage.let_pass(LONG_LEASE + 1)
    errand = Errand(stage, Agent(), ONE)
    errand.drive(child.resume)
    errand.expect_finished()

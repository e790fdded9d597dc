"""Runs that come back by themselves."""

import signal
import time

from outlive_conformance import child
from outlive_conformance.child import Agent
from outlive_conformance.errand import Errand, expect_refunds, race
from outlive_conformance.points import PATIENCE, Event
from outlive_conformance.process import Killed
from outlive_conformance.scenario import scenario
from outlive_conformance.script import Ask, Use, ask, refund
from outlive_conformance.stage import LONG_LEASE, Stage

_OBJECTIVE = "Make good both orders"


def _step(order: str) -> dict[str, object]:
    return {"id": order, "description": f"Refund order {order}", "depends_on": []}


def _done(step: str) -> Use:
    return "update_plan_step", {"step_id": step, "status": "done", "result": "refunded"}


def _load(count: int) -> list[Ask]:
    return [
        ask(f"Refund order {n}", refund(str(n)), thread=f"t{n}", run_id=f"r{n}")
        for n in range(count)
    ]


def _expect_all_finished(stage: Stage, messages: list[Ask]) -> None:
    for message in messages:
        run = stage.ledger.runs.get(message.run_id)
        stage.expect(run.status == "completed", f"Run {run.id} is {run.status} ({run.reason}).")
        expect_refunds(stage, message.orders[0])


@scenario("P4", "P6", kills=["before-model-4"], sweep=True)
def plan_goes_on(stage: Stage) -> None:
    """Killed between plan steps, a worker alone finishes the run from the recorded step."""
    steps = [_step("17"), _step("18")]
    plan = "set_plan", {"objective": _OBJECTIVE, "steps": steps}
    message = ask("Refund both", plan, refund("17"), _done("17"), refund("18"), _done("18"))
    errand = Errand(stage, Agent(plan=True, intent=False), message)
    errand.drive(child.send, child.leave_to_worker)
    errand.expect_finished()
    stored = stage.ledger.runs.get(message.run_id).plan
    stage.expect(stored and not stored.remaining, f"The plan is not done: {stored}")
    changes = sum(step.kind == "plan" for step in stage.ledger.runs.steps(message.run_id))
    stage.expect(changes == 3, f"The plan was changed {changes} times, not 3.")
    planners = [call.process for call in errand.model_calls if call.round > 0]
    for call in errand.model_calls:
        if planners and call.process > planners[0]:
            shown = any(_OBJECTIVE in m.text for m in call.shown if m.role != "tool")
            stage.expect(shown, "The resumed model was not shown the stored plan.")


@scenario("P4")
def missed_occurrences(stage: Stage) -> None:
    """Three workers that find three missed occurrences of a schedule make one catch-up run."""
    agent, message = Agent(intent=False), ask("Refund order 17", refund("17"), run_id="hourly")
    declarer = stage.start(agent)
    declarer.call(child.schedule, message, every=3600)
    declarer.end()
    stage.let_pass(3.5 * 3600)
    race(stage, agent, 3, child.work)
    runs = [run.status.value for run in stage.ledger.runs.list()]
    stage.expect(runs == ["completed"], f"There is not just one completed run, but: {runs}")
    expect_refunds(stage, "17")
    stage.expect(stage.ledger.schedules.get("hourly").next_at, "The schedule has ended.")


@scenario("P2", "P3", "P4")
def rolling_deploy(stage: Stage) -> None:
    """A deploy under load loses no run, repeats no refund and leaves none unknown."""
    agent, load = Agent(settle="person", intent=False), _load(8)
    old, new = stage.start(agent), stage.start(agent)
    new.call(child.enqueue, *load)
    in_effect, in_model_call = stage.trap("after-effect-2", old), stage.trap("after-model-3", old)
    old.begin(child.work_as_command, concurrency=4, grace=PATIENCE)
    in_effect.wait()
    in_model_call.wait()
    old.signal(signal.SIGTERM)
    deadline = time.monotonic() + PATIENCE
    while "Finishing" not in old.output and time.monotonic() < deadline:
        stage.wait_until(lambda: False, 0.02)
    new.begin(child.work_as_command, concurrency=4, until_idle=True)
    in_effect.release()
    in_model_call.release()
    old.finish()
    old.end()
    new.finish()
    _expect_all_finished(stage, load)
    effects = stage.ledger.effects
    doubted = [
        t for effect in effects.list() for t in effects.trail(effect) if t.state == "unknown"
    ]
    stage.expect(not doubted, f"{len(doubted)} effects were unknown.")
    asked = len(stage.model.calls)
    stage.expect(asked == 2 * len(load), f"{len(load)} runs made {asked} model calls.")
    handed_back = any(run.attempt > 1 for run in stage.ledger.runs.list())
    stage.expect(handed_back, "The old worker handed no run back.")


@scenario("P4")
def crash_loop(stage: Stage) -> None:
    """A run that kills every worker that takes it fails, and the runs beside it finish."""
    # A worker with a short lease can be its own rival on a busy machine, hence the keys.
    agent, neighbours = Agent(settle="keys"), _load(2)
    poison = ask("Crash", thread="poison", run_id="poison")
    arrived: set[tuple[int, str | None]] = set()

    def all_here(process: int) -> bool:
        return all((process, message.text) in arrived for message in neighbours)

    def poisoned(event: Event) -> None:
        if not event.is_at("before", "model"):
            return
        with stage.service.changed:
            arrived.add((event.process, event.about))
            stage.service.changed.notify_all()
        # The first two workers die with every run in hand, so all are equally suspect.
        shared = len(stage.deaths) < 2
        if event.about == poison.text:
            stage.wait_until(lambda: not shared or all_here(event.process), 10)
            stage.kill_at(event)
        elif shared:
            stage.wait_until(lambda: event.process in stage.service.dead, 10)

    stage.service.hooks.append(poisoned)
    stage.start(agent).call(child.enqueue, poison, *neighbours)
    for _ in range(12):
        worker = stage.start(agent, lease=LONG_LEASE if stage.backend == "sqlite" else 1)
        try:
            worker.call(child.work, poll=0.1)
            break
        except Killed:
            worker.end()
    run = stage.ledger.runs.get(poison.run_id)
    ended = (run.status, run.reason) == ("failed", "crash_loop")
    stage.expect(ended, f"After {len(stage.deaths)} deaths it is {run.status} ({run.reason}).")
    stage.expect(stage.deaths and all_here(stage.deaths[0].process), "No worker was shared.")
    _expect_all_finished(stage, neighbours)

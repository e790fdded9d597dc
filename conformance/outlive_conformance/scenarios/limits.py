"""Limits, budgets and pauses hold across processes, and no kill resets them."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from outlive import Budget, Limit, RunTimeout
from outlive_conformance import child
from outlive_conformance.campaign import Campaign
from outlive_conformance.child import Agent, App
from outlive_conformance.jobs import JOB
from outlive_conformance.points import PATIENCE, Event
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.scenario import scenario
from outlive_conformance.script import Ask, Use, ask, refund
from outlive_conformance.stage import LONG_LEASE, Stage

HOUR = 3600
SLOTS = 2
ROOM_WITHIN = 10
"""Seconds. A dead owner's slot is free at the first look, so this is only reached on a failure."""


def _greetings(count: int) -> list[Ask]:
    """Runs of one model call each."""
    return [ask(f"Hello {n}", thread=f"t{n}", run_id=f"r{n}") for n in range(count)]


async def _send_if_there_is_room(app: App, message: Ask) -> None:
    with contextlib.suppress(RunTimeout):
        await app.durable.run(
            message.text, thread=message.thread, run_id=message.run_id, timeout=ROOM_WITHIN
        )


@scenario("P4", jobs=True)
def running_limited(stage: Stage) -> None:
    """Three workers fill two slots and no more, and a slot is free once its owner is killed."""
    agent = Agent(settings={"limits": [Limit(running=SLOTS, per="tenant")]})
    late, *load = _greetings(7)
    campaign = Campaign(stage, agent, late, *load)
    inside: dict[str | None, Event] = {}
    counts, may_answer = [0], threading.Event()

    def count(event: Event) -> None:
        with stage.service.changed:
            if event.is_at("before", "model"):
                inside[event.about] = event
                counts.append(sum(e.process not in stage.service.dead for e in inside.values()))
            elif event.is_at("after", "model") and event.process not in stage.service.dead:
                del inside[event.about]
        if event.is_at("before", "model"):
            may_answer.wait(PATIENCE)

    def is_settled() -> bool:
        held = sum(run.reason == "limited" for run in stage.ledger.runs.list())
        return len(inside) >= SLOTS and held + len(inside) >= len(load)

    stage.service.hooks.append(count)
    campaign.set_scene(child.enqueue, *load)
    # Each takes one run, so the slots are in different processes, and a third looks on.
    workers = [stage.start(agent) for _ in range(SLOTS + 1)]
    for worker in workers:
        worker.begin(child.work, concurrency=1, poll=0.1)
    for _ in range(PATIENCE * 20):
        if max(counts) > SLOTS or is_settled():
            break
        stage.wait_until(lambda: False, 0.05)
    for event in list(inside.values()):
        stage.kill_at(event)
    for worker in workers:
        worker.end()
    may_answer.set()
    stage.let_pass(LONG_LEASE + 1)

    # A caller continues no other run, so nothing but their owners' death makes room for its own.
    campaign.set_scene(_send_if_there_is_room, late)
    campaign.expect_runs("completed", late)
    workers = [stage.start(agent) for _ in range(SLOTS + 1)]
    for worker in workers:
        worker.begin(child.work, poll=0.1)
    for worker in workers:
        worker.finish()
    stage.expect(max(counts) == SLOTS, f"{max(counts)} runs were at work at once, not {SLOTS}.")
    campaign.expect_runs("completed", *load)


@scenario("P4", kills=["before-model-2", "after-model-1"], jobs=True, job_sweep="after")
def starts_limited(stage: Stage) -> None:
    """A kill gives back no start of a period, and continuing the killed run takes none."""
    load = _greetings(3)
    campaign = Campaign(
        stage, Agent(settings={"limits": [Limit(starts=2, every=HOUR, per="tenant")]}), *load
    )
    campaign.set_scene(child.enqueue, *load)
    campaign.drive(child.work_alone)
    campaign.expect_runs("completed", *load[:2])
    campaign.expect_runs("queued", load[2])
    stage.let_pass(HOUR)
    campaign.set_scene(child.work_alone)
    campaign.expect_runs("completed", *load)
    campaign.expect_sound()


def _spending(app: App) -> list[Callable[..., Any]]:
    def spend() -> str:
        """Use a service that costs something."""
        app.ledger.usage.charge("service", 1)
        return "Spent."

    return [spend]


SPEND: Use = "spend", {}


@scenario(
    "P2",
    "P4",
    variants={
        "amount": {"budget": Budget(amount=2), "uses": [SPEND, refund("17"), SPEND]},
        "model-calls": {"budget": Budget(model_calls=2), "uses": [SPEND, refund("17")]},
    },
    kills=["after-effect-1"],
    jobs=True,
    job_sweep="after",
)
def over_budget(stage: Stage, budget: Budget, uses: list[Use]) -> None:
    """What a run used before a kill counts once: its budget ends it where it would have."""
    if budget.model_calls and stage.framework == JOB:
        raise NotApplicable("A job's steps are no model calls.")
    message = ask("Refund both", *uses, refund("18"))
    campaign = Campaign(stage, Agent(equip=_spending, settings={"budget": budget}), message)
    campaign.drive(child.send, message)
    run = stage.ledger.runs.get(message.run_id)
    stage.expect(run.reason == "budget", f"Its budget did not end the run, which is {run.status}.")
    replies = len({call.round for call in stage.model.calls})
    stage.expect(replies == len(uses), f"The model gave {replies} replies, not {len(uses)}.")
    spent, due = stage.ledger.usage.total(run_id=run.id).amount, uses.count(SPEND)
    stage.expect(spent == due, f"The run was charged {spent}, not {due}.")
    campaign.expect_sent(["17"])
    campaign.expect_sound()


def _pause(app: App, message: Ask) -> None:
    app.ledger.schedules.pause(message.run_id)


async def _declare_and_work(app: App, message: Ask) -> None:
    await child.schedule(app, message, every=HOUR)
    await child.work_alone(app)


@scenario("P4", kills=["after-commit-1"], jobs=True)
def schedule_paused(stage: Stage) -> None:
    """A pause outlives its process and the next start's declaration, and is not caught up on."""
    message = ask("Refund order 17", refund("17"), run_id="hourly")
    campaign, schedules = Campaign(stage, Agent(intent=False), message), stage.ledger.schedules

    def restart(hours: float, runs: int, when: str) -> None:
        stage.let_pass(hours * HOUR)
        campaign.set_scene(_declare_and_work, message)
        made = [run.status.value for run in stage.ledger.runs.list()]
        stage.expect(made == ["completed"] * runs, f"{when}, the schedule's runs are: {made}")

    restart(0, 0, "At first")
    campaign.drive(_pause, message)
    restart(1.5, 0, "Paused")
    restart(2, 0, "Paused")
    schedules.run_now(message.run_id)
    restart(2, 1, "Paused and run once")
    schedules.resume(message.run_id)
    restart(0, 1, "Just resumed")
    restart(1, 2, "An hour after it was resumed")
    campaign.expect_sent(["17", "17"])

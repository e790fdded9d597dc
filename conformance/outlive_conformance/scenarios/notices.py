"""A notice is committed with its change, and its handler is a durable run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from outlive import EffectState, Notice, current_effect
from outlive_conformance import child
from outlive_conformance.campaign import Campaign
from outlive_conformance.child import Agent, App
from outlive_conformance.scenario import scenario
from outlive_conformance.script import ask, refund
from outlive_conformance.stage import Stage

ONE = ask("Refund order 17", refund("17"))


def _listening(app: App) -> list[Callable[..., Any]]:
    client = app.client

    @app.ledger.effect(**app.settling())
    def tell(what: str) -> None:
        client.request("refund", order_id=what, cents=0, note="", key=current_effect().key)

    @app.ledger.on("wait.opened", "wait.closed", "effect.unknown", "run.ended")
    def listener(notice: Notice) -> None:
        tell(f"{notice.kind} {notice.run_id} {notice.status}")

    return []


@scenario(
    "P1", "P2", "P4", kills=["after-effect-1", "after-effect-3"], jobs=True, job_sweep="after"
)
def noticed(stage: Stage) -> None:
    """Each change is told of once, whether its own process is killed or its handler's worker."""
    maker = Agent(approval="effect")  # it lacks the handler's code, as a web server may
    campaign = Campaign(stage, replace(maker, equip=_listening), ONE)
    campaign.set_scene(child.work_alone)
    campaign.drive(child.send, ONE, agent=maker)
    campaign.drive(child.decide, ONE, True, agent=maker)
    campaign.drive(child.work_alone)
    campaign.expect_runs("completed", ONE)
    effects = stage.ledger.effects
    trail = [step.state for one in effects.list(name="refund") for step in effects.trail(one)]
    told = ["wait.opened r1 open", "wait.closed r1 approved", "run.ended r1 completed"]
    doubts = ["effect.unknown r1 unknown"] * trail.count(EffectState.UNKNOWN)
    campaign.expect_sent(["17", *told, *doubts], in_order=False)
    campaign.expect_sound()
    handled = {run.status.value for run in stage.ledger.runs.list(agent="listener")}
    stage.expect(handled == {"completed"}, f"The handler's runs are: {handled}")

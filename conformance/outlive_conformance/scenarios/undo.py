"""An undo is an effect like any other, and what it has taken back is not sent again."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from outlive import current_run
from outlive_conformance import child
from outlive_conformance.campaign import Campaign
from outlive_conformance.child import PARCEL, Agent, App
from outlive_conformance.errand import Command, kill_first_attempt
from outlive_conformance.points import Event
from outlive_conformance.scenario import scenario
from outlive_conformance.scenarios.children import cancel, delegate, delegating
from outlive_conformance.scenarios.waits import AWAIT_PARCEL
from outlive_conformance.script import Ask, ask, refund
from outlive_conformance.service import ServiceError
from outlive_conformance.stage import Stage


def _undoing(app: App) -> list[Callable[..., Any]]:
    async def think_again() -> str:
        """Take back all that was done so far."""
        undo = await current_run().undo.aio()
        return f"Undone: {' '.join(effect.args['order_id'] for effect in undo.undone)}."

    return [*delegating(app), think_again]


AGENT = Agent(undo=True, waits=True, equip=_undoing, delegates=True)
CHILD = ask("Refund order 18", refund("18"))
# The child's refund lies between two of its parent's, so no walk of the tree has the right order.
ROOT = ask("Refund all three", refund("17"), delegate(CHILD), refund("19"), AWAIT_PARCEL)
AGAIN = ask("Refund order 17 after all", refund("17"), thread="t2", run_id="r2")
SENT = ["17", "18", "19", "undo 19", "undo 18", "undo 17"]


def _undo(app: App, message: Ask) -> None:
    app.ledger.runs.undo(message.run_id, by="bea")


async def _cancel_and_work(app: App, message: Ask) -> None:
    cancel(app, message)
    await child.work_alone(app)


async def _try_to_go_on(app: App, message: Ask) -> None:
    await child.resume(app, message)
    await child.send(app, message)
    await child.work_alone(app)
    await child.send(app, AGAIN)


def _expect_undone(campaign: Campaign, sent: list[str]) -> None:
    stage = campaign.stage
    campaign.expect_sent(sent)
    campaign.expect_sound()
    made = {request.receipt: request for request in stage.bank.requests}
    undos = [request for request in made.values() if request.cents < 0]
    fits = all(u.note in made and u.order_id == f"undo {made[u.note].order_id}" for u in undos)
    stage.expect(fits, "An undo was not given the result of its own effect.")
    shown = {effect.key for effect in stage.ledger.effects.list() if effect.undone}
    taken_back = {made[undo.note].key for undo in undos if undo.note in made}
    stage.expect(shown == taken_back, "The ledger and the bank disagree about what was undone.")
    ends = [run.status.value for run in stage.ledger.runs.list(agent="outlive.undo")]
    stage.expect(set(ends) == {"completed"}, f"The undo did not complete: {ends}")


@scenario(
    "P2",
    "P3",
    "P4",
    variants={
        "asked": {"command": _undo},
        "on-cancel": {"command": _cancel_and_work, "undo_on": "cancelled"},
        "on-failure": {"command": child.resume, "undo_on": "failed"},
    },
    kills={
        "asked": ["after-effect-2"],
        "on-cancel": ["before-effect-2"],
        "on-failure": ["after-effect-1"],
    },
    jobs=True,
    job_sweep=True,
)
def undone(stage: Stage, command: Command, undo_on: str | None = None) -> None:
    """A tree's effects are each taken back once, newest first, and its runs send nothing more."""

    def fail(event: Event) -> None:
        if event.is_at("before", "model"):
            raise ServiceError(500)

    agent = replace(AGENT, settings={"undo_on": [undo_on]} if undo_on else {})
    campaign = Campaign(stage, agent, ROOT, CHILD, AGAIN)
    campaign.set_scene(child.send, ROOT)
    stage.ledger.signal(PARCEL)
    stage.service.hooks.append(fail)
    campaign.drive(command, ROOT)
    stage.service.hooks.remove(fail)
    campaign.expect_sent(SENT)
    campaign.set_scene(_try_to_go_on, ROOT)
    campaign.expect_runs(undo_on or "cancelled", ROOT)
    campaign.expect_runs("completed", AGAIN)
    _expect_undone(campaign, [*SENT, "17"])


@scenario(
    "P2",
    "P4",
    "P8",
    kills=["after-effect-2", "after-effect-4"],
    sweep="after-effect",
    jobs=True,
    job_sweep=True,
)
def undoes_itself(stage: Stage) -> None:
    """A run undoes its effects once and goes on: no replay repeats them, or undoes a later one."""
    more = ask("", ("think_again", {}), refund("17"), AWAIT_PARCEL)
    root = replace(ROOT, rounds=ROOT.rounds + more.rounds)
    campaign = Campaign(stage, AGENT, root, CHILD)
    campaign.set_scene(child.send, root)
    stage.ledger.signal(PARCEL)
    campaign.drive(child.resume, root)
    stage.ledger.signal(PARCEL)
    outcome = campaign.set_scene(child.resume, root)
    campaign.expect_runs("completed", root)
    stage.expect("Undone: 19 18 17." in str(outcome.text), f"The model was told: {outcome.text}")
    _expect_undone(campaign, [*SENT, "17"])


@scenario(
    "P2",
    "P3",
    variants={"reconcile": {"settle": "reconcile"}, "person": {"settle": "person"}},
    kills={
        "reconcile": ["before-effect-2", "after-effect-2"],
        "person": ["after-effect-2+after-effect-1"],
    },
    jobs=True,
)
def undone_in_doubt(stage: Stage, settle: Literal["reconcile", "person"]) -> None:
    """An unknown effect is settled before it is undone, and an unknown undo before the next."""
    campaign = Campaign(stage, replace(AGENT, settle=settle), ROOT, CHILD)
    kill_first_attempt(stage, campaign.agent, ROOT)
    made = [request.order_id for request in stage.bank.requests]
    campaign.drive(_undo, ROOT)
    campaign.expect_runs("cancelled", ROOT)
    campaign.expect_runs("cancelled", CHILD, parent=ROOT)
    _expect_undone(campaign, [*made, *(f"undo {order}" for order in reversed(made))])
    due = len(stage.deaths) if settle == "person" else 0
    stage.expect(campaign.verdicts == due, f"It took {campaign.verdicts} verdicts, not {due}.")

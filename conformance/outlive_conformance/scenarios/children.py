"""A child starts once, its parent holds nothing while it waits, and a cancellation reaches it."""

from collections.abc import Callable
from typing import Any

from outlive import current_run
from outlive.base import flow
from outlive.runs.tables import runs
from outlive_conformance import child
from outlive_conformance.campaign import Campaign
from outlive_conformance.child import Agent, App
from outlive_conformance.scenario import scenario
from outlive_conformance.script import Ask, Use, ask, refund
from outlive_conformance.stage import Stage

LARGE = 5000


def _is_large(cents: int) -> bool:
    return cents >= LARGE


def delegating(app: App) -> list[Callable[..., Any]]:
    async def delegate(task: str) -> str:
        """Have a clerk do a task."""
        return str((await app.clerk.run(task)).text)

    async def detach(task: str) -> str:
        """Leave a task to a clerk."""
        await current_run().start.aio(app.clerk, task, detached=True)
        return "Started."

    async def fan_out(tasks: list[str], then: str) -> str:
        """Have clerks do some tasks side by side, and then another, unless that is empty."""
        run, order, said = current_run(), [], []
        started = [await run.start.aio(app.clerk, task, name=task) for task in tasks]
        async for one in run.as_completed(started):
            order.append(one.name)
            app.client.request("saw", what=order)
            said.append(str((await one.wait.aio()).text))
        return " ".join([*said, await delegate(then)] if then else said)

    return [delegate, detach, fan_out]


AGENT = Agent(intent=False, equip=delegating, delegates=True, policy={"approval": _is_large})
"""With no intent, a child that was started twice would make two refunds."""
SLOW = ask("Refund order 17", refund("17", LARGE))
QUICK = ask("Refund order 18", refund("18"))
LAST = ask("Refund order 19", refund("19", LARGE))


def delegate(task: Ask) -> Use:
    return "delegate", {"task": task.text}


def _fan_out(*tasks: Ask, then: Ask | None = None) -> Use:
    return "fan_out", {"tasks": [task.text for task in tasks], "then": then.text if then else ""}


def _approve(stage: Stage, root: Ask, order: str) -> bool:
    """The parent is parked, and shows the one wait of its descendants."""
    run = stage.ledger.runs.get(root.run_id)
    found = run.status.value, run.reason, [(wait.args or {}).get("order_id") for wait in run.waits]
    why = f"The parent does not wait for the approval of order {order}: {found} {run.error or ''}"
    if parked := stage.expect(found == ("waiting", "child", [order]), why):
        stage.ledger.waits.approve(run.waits[0], by="bea")
    return parked


def _expect_heard(stage: Stage, root: Ask) -> None:
    text = str(stage.ledger.runs.get(root.run_id).text)
    places = [text.find(made.receipt) for made in stage.bank.refunds]
    heard = -1 not in places and places == sorted(places)
    stage.expect(heard, f"The parent did not hear of each refund, in their order: {text}")


@scenario(
    "P2",
    "P4",
    "P5",
    "P8",
    kills=["after-effect-1", "after-effect-2"],
    sweep="after-commit",
    jobs=True,
    job_sweep=True,
)
def fanned_out(stage: Stage) -> None:
    """Children that are started or awaited start once, and are replayed in the order they ended."""
    root = ask("Refund all three", _fan_out(SLOW, QUICK, then=LAST))
    campaign = Campaign(stage, AGENT, root, SLOW, QUICK, LAST)
    campaign.drive(child.send, root)
    if campaign.expect_runs("completed", QUICK, parent=root) and _approve(stage, root, "17"):
        # As if the clock had been set back since, so that only the record has the order.
        first = runs.update().where(runs.c.id == campaign.runs_of(QUICK)[0].id)
        later = first.values(updated_at=runs.c.updated_at + 3600)
        flow.run(stage.ledger._store.write(lambda tx: tx.execute(later)))
        campaign.drive(child.resume, root)
        if _approve(stage, root, "19"):
            campaign.drive(child.resume, root)
    campaign.expect_runs("completed", root)
    campaign.expect_runs("completed", SLOW, QUICK, LAST, parent=root)
    campaign.expect_sent(["18", "17", "19"])
    campaign.expect_sound()
    _expect_heard(stage, root)
    order = [QUICK.text, SLOW.text]
    for seen in stage.service.seen:
        stage.expect(seen == order[: len(seen)], f"A replay had its children in the order {seen}.")
    waits = [wait.status.value for wait in stage.ledger.waits.list()]
    stage.expect(waits == ["approved"] * 2, f"There are not just two approvals, but: {waits}")


@scenario(
    "P2", "P4", kills=["after-effect-1", "after-effect-2"], jobs=True, job_sweep="after-commit"
)
def one_slot(stage: Stage) -> None:
    """Workers that take one run at a time finish a tree, and other runs while it waits."""
    middle = ask("Refund both", _fan_out(SLOW, QUICK))
    root, other = (
        ask("Have both refunded", delegate(middle)),
        ask("Hello", thread="t2", run_id="r2"),
    )
    campaign = Campaign(stage, AGENT, root, middle, SLOW, QUICK, other)
    campaign.set_scene(child.enqueue, root, other)
    campaign.drive(child.work_alone)
    campaign.expect_runs("completed", other)
    if _approve(stage, root, "17"):
        campaign.drive(child.work_alone)
    campaign.expect_runs("completed", root)
    campaign.expect_runs("completed", middle, parent=root)
    campaign.expect_runs("completed", SLOW, QUICK, parent=middle)
    campaign.expect_sent(["18", "17"])
    campaign.expect_sound()
    _expect_heard(stage, root)


def cancel(app: App, message: Ask) -> None:
    app.ledger.runs.cancel(message.run_id)


@scenario("P1", "P5", kills=["before-commit-1", "after-commit-1"], jobs=True)
def tree_cancelled(stage: Stage) -> None:
    """A cancellation that is killed stops all of a tree or none, and never a detached child."""
    middle = ask("Pass it on", _fan_out(SLOW))
    root = ask("Have both refunded", ("detach", {"task": LAST.text}), delegate(middle))
    campaign = Campaign(stage, AGENT, root, middle, SLOW, LAST)
    campaign.set_scene(child.enqueue, root)
    campaign.set_scene(child.work_alone)
    asked = len(stage.ledger.waits.list(status="open"))
    stage.expect(asked == 2, f"{asked} children wait for an approval, not 2.")
    # Asked again, it finds the root cancelled and does nothing, so a half would stay a half.
    campaign.drive(cancel, root)
    for wait in stage.ledger.waits.list(status="open"):
        stage.ledger.waits.approve(wait, by="bea")
    campaign.set_scene(child.work_alone)
    campaign.set_scene(child.resume, root)
    campaign.expect_runs("cancelled", root)
    campaign.expect_runs("cancelled", middle, parent=root)
    campaign.expect_runs("cancelled", SLOW, parent=middle)
    campaign.expect_runs("completed", LAST, parent=root)
    campaign.expect_sent(["19"])
    campaign.expect_sound()

"""What is erased or pruned is gone, and still cannot happen again."""

import contextlib
from collections.abc import Callable

from outlive_conformance import child
from outlive_conformance.child import Agent, App
from outlive_conformance.errand import expect_refunds, kill_first_attempt, results_shown
from outlive_conformance.process import Killed, Process
from outlive_conformance.scenario import scenario
from outlive_conformance.script import ask, refund
from outlive_conformance.stage import Stage

ONE = ask("Refund order 17", refund("17"), user="ann@example.com")
AGAIN = ask("Refund order 17, I said", refund("17"), thread="t2", run_id="r2", user=ONE.user)
DAY = 86400


def _erase(app: App) -> None:
    app.ledger.erase(user=ONE.user)


def _prune(app: App) -> None:
    app.ledger.prune(older_than=DAY)


def _remove(stage: Stage, remove: Callable[[App], None]) -> Process:
    """Call `remove` in a new process, and again in another after each kill."""
    while True:
        process = stage.start(Agent())
        with contextlib.suppress(Killed):
            process.call(remove)
            break
        process.end()
    process = stage.start(Agent(), spared=True)
    said = process.call(child.history, ONE.thread, ONE.user)
    stage.expect(not said, f"The history is still there: {said}")
    kept = [effect for effect in stage.ledger.effects.list() if effect.args or effect.result]
    stage.expect(not kept, f"An effect has kept its content: {kept}")
    if remove is _erase:
        naming = [table for table, rows in stage.rows().items() if ONE.user in str(rows)]
        stage.expect(not naming, f"The user is still named in {', '.join(naming)}.")

    asked = len(stage.model.calls)
    process.call(child.send, ONE)
    stage.expect(len(stage.model.calls) == asked, "The removed run was run again.")
    return process


@scenario(
    "P2",
    variants={"erased": {"remove": _erase}, "pruned": {"remove": _prune}},
    kills={"erased": ["after-commit-2"], "pruned": []},
    sweep="after-commit",
)
def removed(stage: Stage, remove: Callable[[App], None]) -> None:
    """An erasure is killed and repeated: the content goes, and the refund is not made again."""
    first = stage.start(Agent(), spared=True)
    first.call(child.send, ONE)
    first.end()
    stage.let_pass(2 * DAY)
    outcome = _remove(stage, remove).call(child.send, AGAIN)
    expect_refunds(stage, "17")
    told = results_shown(stage.model.calls[-1])
    heard = outcome.status == "completed" and told and "was done" in told[0]
    stage.expect(heard, f"The model did not hear that it was done, but {told}: {outcome}")


@scenario("P2", "P3", kills=["after-effect-1"])
def erased_in_doubt(stage: Stage) -> None:
    """A refund that was in flight at a kill stays unknown when its user is erased."""
    kill_first_attempt(stage, Agent(), ONE)
    _remove(stage, _erase)
    outcome = stage.start(Agent(settle="person")).call(child.send, AGAIN)
    expect_refunds(stage, "17")
    stage.expect(outcome.reason == "unknown", f"The next run did not wait, but is {outcome}.")
    stage.expect(len(stage.ledger.effects.list(state="unknown")) == 1, "It is not listed.")

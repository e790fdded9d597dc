"""A run has one owner at a time."""

from outlive.db import leases
from outlive_conformance import child
from outlive_conformance.child import Agent
from outlive_conformance.errand import Errand, expect_refunds, kill_first_attempt, race
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.scenario import ON_DBOS, scenario
from outlive_conformance.script import ask, refund
from outlive_conformance.stage import SHORT_LEASE, Stage

ONE = ask("Refund order 17", refund("17"))

_EVIDENCE = {"outlive_effects", "outlive_effect_trail"}
_HOUSEKEEPING = {"outlive_commits"}


def _lose_heartbeat(app: child.App) -> None:
    """A heartbeat that woke first would stop the run, and leave the fence on its writes untried."""
    vars(leases.heartbeat(app.ledger._store.database))["hold"] = lambda lease: lease


@scenario("P2", "P4", kills=["before-effect-1"], native=True)
def racing_resumes(stage: Stage) -> None:
    """Four processes that race to resume one dead run make one refund, and all get its outcome."""
    if stage.backend in ON_DBOS:
        raise NotApplicable(
            "DBOS recovers by executor id, which no two living processes may share."
        )
    kill_first_attempt(stage, Agent(), ONE)
    outcomes = race(stage, Agent(), 4, child.resume, ONE)
    expect_refunds(stage, "17")
    stage.expect(len(set(outcomes)) == 1, f"They got different outcomes: {outcomes}")
    errand = Errand(stage, Agent(), ONE)
    errand.process, errand.outcome = stage.processes[max(stage.processes)], outcomes[0]
    errand.expect_finished()


@scenario(
    "P1",
    "P4",
    variants={
        "in-effect": {"at": "after-effect-1", "late_result": True},
        "in-model-call": {"at": "before-model-2"},
        "in-transaction": {"at": "before-commit-2"},
    },
)
def frozen_owner(stage: Stage, at: str, late_result: bool = False) -> None:
    """An owner frozen past its lease is replaced, and on waking writes only a late result."""
    if "commit" in at and stage.backend == "sqlite":
        raise NotApplicable("On SQLite, a process frozen inside a write holds up the others.")
    sleeper = stage.start(Agent(), lease=SHORT_LEASE)
    if not late_result:
        sleeper.call(_lose_heartbeat)
    trap = stage.trap(at, sleeper)
    sleeper.begin(child.send, ONE)
    trap.wait()
    stage.freeze(sleeper)
    errand = Errand(stage, Agent(), ONE)
    errand.drive(child.resume)
    errand.expect_finished()

    before = stage.rows()
    sleeper.thaw()
    trap.release()
    woken = sleeper.finish()
    sleeper.call(child.disconnect)
    stage.expect(woken == errand.outcome, f"The old owner's caller got another outcome: {woken}")
    expect_refunds(stage, "17")
    changed = {table for table, rows in stage.rows().items() if rows != before[table]}
    changed -= _HOUSEKEEPING
    if late_result:
        stage.expect(changed & _EVIDENCE, "The late result was not kept as evidence.")
        changed -= _EVIDENCE
    stage.expect(not changed, f"The old owner wrote to {', '.join(sorted(changed))}.")

"""One refund seen through a fault of its database, which strikes at the case's crash point."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from outlive import NotFound
from outlive_conformance import child
from outlive_conformance.child import Agent
from outlive_conformance.databases import Schema
from outlive_conformance.errand import Errand
from outlive_conformance.points import PATIENCE, Event
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.script import ask, refund
from outlive_conformance.stage import LONG_LEASE, Stage

ONE = ask("Refund order 17", refund("17"))
NEXT = ask("Refund order 18", refund("18"), thread="t2", run_id="r2")

_IMPATIENT = 0.2
_BRIEFLY = 0.3


@dataclass(frozen=True)
class Fault:
    begin: Callable[[], object]
    end: Callable[[], object]
    has_struck: Callable[[], bool] = lambda: True
    """For one that `begin` only prepares."""


def on_postgres(stage: Stage) -> Schema:
    if not isinstance(stage.site, Schema):
        raise NotApplicable("It is about PostgreSQL.")
    return stage.site


def expect_intact(stage: Stage) -> None:
    assert stage.site is not None
    for fault in stage.site.faults():
        stage.expect(False, f"Integrity check: {fault}")


def ride_out(stage: Stage, fault: Fault, url: str | None = None) -> None:
    """The fault ends before the ledger's timeout, so the caller notices nothing."""
    errand, ending = (
        Errand(stage, Agent(settle="person"), ONE),
        threading.Timer(_BRIEFLY, fault.end),
    )

    def strike(event: Event) -> None:
        fault.begin()
        ending.start()

    stage.strike = strike
    errand.process = stage.start(errand.agent, url=url, lease=LONG_LEASE)
    try:
        errand.outcome = errand.process.call(child.send, ONE)
    finally:
        if ending.ident is not None:
            ending.join()
    stage.expect(ending.ident is None or fault.has_struck(), "The fault never struck.")
    _expect_acknowledged_kept(stage)
    errand.expect_finished()
    attempts = stage.ledger.runs.get(ONE.run_id).attempt
    stage.expect(attempts == 1, f"The run took {attempts} attempts.")
    expect_intact(stage)


def outlast(stage: Stage, fault: Fault, url: str | None = None) -> None:
    """The fault outlasts the ledger's timeout: the caller is told, and sends the message again."""
    begun, too_late = threading.Event(), list[Event]()

    def strike(event: Event) -> None:
        begun.set()
        fault.begin()

    def watch(event: Event) -> None:
        if event.is_at("before", "commit") and begun.is_set() and fault.has_struck():
            too_late.append(event)

    stage.strike = strike
    stage.service.hooks.append(watch)
    errand = Errand(stage, Agent(), ONE)
    victim = stage.start(errand.agent, url=url, lease=LONG_LEASE, timeout=_IMPATIENT)
    try:
        outcome = victim.call(child.send, ONE)
        victim.call(_let_go)
    finally:
        stage.service.hooks.remove(watch)
        with stage.service.changed:  # which `strike` holds until the fault has wholly begun
            if begun.is_set():
                fault.end()
    if not begun.is_set():  # a sweep's clean run, whose points are those of this one message
        errand.process, errand.outcome = victim, outcome
        errand.expect_finished()
        return
    stage.expect(fault.has_struck(), "The fault never struck.")
    if outcome.status == "completed":
        stage.expect(not too_late, "The run wrote on, as if there were no fault.")
    else:
        told = outcome.reason in ("DatabaseUnavailable", "WriteInDoubt")
        stage.expect(told, f"The caller was not told that the database is away, but: {outcome}")
    _expect_acknowledged_kept(stage)
    stage.expect(not stage.ledger.runs.list(status="failed"), "A database error failed the run.")

    stage.let_pass(LONG_LEASE + 1)
    errand.drive()
    errand.expect_finished()
    later = Errand(stage, errand.agent, NEXT)
    later.process, later.outcome = victim, victim.call(child.send, NEXT)
    later.expect_finished()
    expect_intact(stage)


def keep_result(stage: Stage, fault: Fault, url: str | None = None, *, doubted: bool) -> None:
    """The fault strikes the victim alone, just after its effect, and outlasts its timeout."""

    def strike(event: Event) -> None:
        fault.begin()

    stage.strike = strike
    errand = Errand(stage, Agent(settle="person"), ONE)
    victim = stage.start(errand.agent, url=url, lease=LONG_LEASE, timeout=_IMPATIENT)
    try:
        outcome = victim.call(child.send, ONE)
        told = outcome.reason in ("DatabaseUnavailable", "WriteInDoubt")
        stage.expect(told, f"The caller was not told that the database is away, but: {outcome}")
        if doubted:
            stage.let_pass(LONG_LEASE + 1)
            stage.expect(errand.unknown(), "With its lease over, the effect is not unknown.")
    finally:
        fault.end()
    is_stored = stage.wait_until(lambda: stage.ledger.effects.list(state="completed"))
    if stage.expect(is_stored, "The process has the result, and has not stored it."):
        stage.let_pass(LONG_LEASE + 1)
        errand.drive()
        errand.expect_finished()
        expect_intact(stage)


def _let_go(app: child.App) -> None:
    """Returns once the process renews no lease, so that moving the stored times ends them all."""
    for thread in threading.enumerate():
        if thread.name == "outlive-heartbeat":
            thread.join(PATIENCE)


def _expect_acknowledged_kept(stage: Stage) -> None:
    commits = [event for event in stage.service.events if event.is_at("after", "commit")]
    acknowledged = sum(commit.writes.count("insert outlive_steps") for commit in commits)
    try:
        stored = len(stage.ledger.runs.steps(ONE.run_id))
    except NotFound:
        stage.expect(not commits, "The run was accepted, and then lost.")
    else:
        stage.expect(stored >= acknowledged, f"Of {acknowledged} committed steps, {stored} remain.")

"""`current_run().plan`. Each change is committed as it is made, and not again on replay."""

from collections.abc import Callable, Iterable
from typing import Any

from outlive import values
from outlive.base.flow import Flow, call, operation
from outlive.db import Tx
from outlive.db.records import member
from outlive.kernel import holding
from outlive.kernel.attempt import Attempt
from outlive.kernel.entries import Entry
from outlive.kernel.marks import Mark, label_of
from outlive.kernel.places import Place, at
from outlive.plans import changes, tables
from outlive.plans.model import Plan, PlanStepStatus
from outlive.runs.model import StepKind

_CHANGE = label_of(StepKind.PLAN, "")


def _place_name(step: str) -> str:
    return f"plan:{step}"


class Planner:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @operation
    def get(self) -> Flow[Plan | None]:
        """The plan as it is stored now."""
        self._may_skip(lambda mark, place: True)
        return self._load()

    def _load(self) -> Flow[Plan | None]:
        store, run = self._attempt.store, self._attempt.key
        return store.read(lambda tx: tables.load(tx, store, run, strict=True), single=True)

    def _may_skip(self, counts: Callable[[Mark, Place], bool]) -> None:
        """Code that is given its plan as it is now may go on from there.

        So it need not come again to what it did up to the last change that `counts`.
        """
        trail, place = self._attempt.trail, self._attempt.locate()
        if place is None:
            return
        trail.enter(place)
        if trail.owes(place.scope):
            owed = list(trail.owed(place.scope))
            changes = (m.first for m in owed if m.label == _CHANGE and counts(m, place))
            last = max(changes, default=(0, 0))
            trail.excuse(mark for mark in owed if mark.first <= last)

    @operation
    def briefing(self) -> Flow[str | None]:
        """What to show a model that takes up this run again, if the run has a plan."""
        plan = (yield from self._load()) if self._attempt.number > 1 else None
        if plan is None:
            return None
        return (
            "This task was interrupted and is being continued. Below is its stored plan. "
            f"Do not repeat steps that are done.\n{plan.describe()}"
        )

    @operation
    def set(self, objective: str, steps: Iterable[changes.StepLike]) -> Flow[Plan]:
        """Make or revise the plan. Steps that keep their ids keep their progress."""
        parsed = changes.parse_steps(steps)
        return self._change(
            "set", [objective, parsed], lambda p: changes.replan(p, objective, parsed)
        )

    @operation
    def provide(self, /, **inputs: Any) -> Flow[Plan]:
        """Store inputs that steps require."""
        return self._change("input", inputs, lambda p: changes.provide(changes.existing(p), inputs))

    @operation
    def mark(self, step: str, status: str, result: Any = None) -> Flow[Plan]:
        """Set a step's status. It starts or ends only after its dependencies and inputs."""
        to = member(PlanStepStatus, status, "status")
        return self._change(to, step, lambda p: changes.mark(changes.existing(p), step, to, result))

    @operation
    def do(self, step: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Flow[Any]:
        """Carry out a step with `fn` and store its result. A finished step only returns that."""
        attempt, name = self._attempt, _place_name(step)
        stored, place = (
            changes.existing((yield from self._load())).step(step),
            Place(name, outer=attempt.locate()),
        )
        if stored.finished:
            attempt.trail.pass_over(place)
            return stored.result
        attempt.trail.enter(place)
        attempt.proceed(beside_pauses=attempt.trail.owes(place.id))
        with at(place):
            yield from self.mark.flow(step, PlanStepStatus.STARTED)
            result = yield from call(lambda: fn(*args, **kwargs))
            yield from holding.settle(attempt, place, f"step {step!r} of the plan")
            yield from self.mark.flow(step, PlanStepStatus.DONE, result)
        return result

    def _change(self, name: str, about: Any, change: Callable[[Plan | None], Plan]) -> Flow[Plan]:
        attempt, store = self._attempt, self._attempt.store
        place = attempt.require_place("A change to the plan")
        spot = attempt.trail.at(place, place.key("plan", name, values.canonical(about)), _CHANGE)
        if attempt.has_record(spot.key):
            attempt.trail.meet(spot.key)
            plan = changes.existing((yield from self._load()))
            self._may_skip(lambda mark, place: mark.trace.path[-1] == place.id)
            for finished in (step for step in plan.steps if step.finished):
                attempt.trail.cover(_place_name(finished.id))
            return plan

        def apply(tx: Tx) -> Plan:
            plan = change(tables.load(tx, store, attempt.key, strict=True))
            tables.save(tx, store, attempt.key, plan)
            return plan

        entry = Entry(attempt, spot, StepKind.PLAN, name)
        changed: Plan = yield from entry.keep.flow(values.plain(about), also=apply)
        return changed

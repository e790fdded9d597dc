"""`current_run().plan`. Each change is committed as it is made, and not again on replay."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from outlive import values
from outlive.base.flow import Flow, call, operation
from outlive.db import Tx
from outlive.db.records import member
from outlive.kernel import holding
from outlive.kernel.attempt import Attempt
from outlive.kernel.entries import Entry
from outlive.kernel.marks import label_of
from outlive.kernel.places import Place, at
from outlive.plans import changes, tables
from outlive.plans.model import Plan, PlanStepStatus
from outlive.runs.model import StepKind

_CHANGE = label_of(StepKind.PLAN, "")


class Planner:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @operation
    def get(self) -> Flow[Plan | None]:
        """The plan as it is stored now."""
        self._may_skip()
        return self._load()

    def _load(self) -> Flow[Plan | None]:
        store, run = self._attempt.store, self._attempt.key
        with self._attempt.needing("The plan"):
            load = functools.partial(tables.load, store=store, run=run, strict=True)
            return (yield from store.read(load, single=True))

    def _may_skip(self) -> None:
        """Code that reads its plan may go on from there, and skip what it did for earlier steps."""
        trail, place = self._attempt.trail, self._attempt.locate()
        if place is None:
            return
        trail.enter(place)
        if trail.owes(place.scope):
            changes = (mark.first for mark in trail.under(place.scope) if mark.label == _CHANGE)
            last = max(changes, default=(0, 0))
            done = (
                mark
                for mark in trail.owed(place.scope)
                if mark.result or mark.error or not mark.pins
            )
            trail.excuse(mark for mark in done if mark.first <= last)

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
        attempt, label = self._attempt, f"step {step!r} of the plan"
        outer = attempt.locate()
        place = Place(f"plan:{step}", outer=outer)
        around = outer or Place("plan")
        spot = attempt.trail.at(around, around.key("plan", "do", step), label)
        entry = Entry(attempt, spot, StepKind.STEP, step, inside=place.name)
        yield from entry.recall_error()
        stored = changes.existing((yield from self._load())).step(step)
        if stored.finished:
            attempt.trail.pass_over(place)
            return stored.result
        attempt.trail.enter(place)
        attempt.proceed(beside_pauses=attempt.trail.owes(place.id))
        with at(place):
            yield from self.mark.flow(step, PlanStepStatus.STARTED)
            try:
                result = yield from call(lambda: fn(*args, **kwargs))
            except Exception as error:
                if not place.halted:
                    yield from entry.keep_error.flow(error)
                raise
            yield from holding.settle(attempt, place, label)
            yield from self.mark.flow(step, PlanStepStatus.DONE, result)
        return result

    def _change(self, name: str, about: Any, change: Callable[[Plan | None], Plan]) -> Flow[Plan]:
        attempt, store = self._attempt, self._attempt.store
        place = attempt.require_place("A change to the plan")
        spot = attempt.trail.at(place, place.key("plan", name, values.canonical(about)), _CHANGE)
        if attempt.has_record(spot.key):
            attempt.trail.meet(spot.key)
            return changes.existing((yield from self._load()))

        def apply(tx: Tx) -> Plan:
            plan = change(tables.load(tx, store, attempt.key, strict=True))
            tables.save(tx, store, attempt.key, plan)
            return plan

        entry = Entry(attempt, spot, StepKind.PLAN, name)
        with attempt.needing("The plan"):
            changed: Plan = yield from entry.keep.flow(values.plain(about), also=apply)
        return changed

"""`current_run().plan`. Each change is committed as it is made, and not again on replay."""

from collections.abc import Callable, Iterable
from typing import Any

from outlive import values
from outlive.base.flow import Flow, call, operation
from outlive.db import Tx
from outlive.db.records import member
from outlive.kernel.attempt import Attempt
from outlive.kernel.places import Place, at
from outlive.plans import changes, tables
from outlive.plans.model import Plan, PlanStepStatus
from outlive.runs.model import StepKind


class Planner:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @operation
    def get(self) -> Flow[Plan | None]:
        """The plan as it is stored now."""
        store, run = self._attempt.store, self._attempt.key
        return store.read(lambda tx: tables.load(tx, store, run, strict=True), single=True)

    @operation
    def briefing(self) -> Flow[str | None]:
        """What to show a model that takes up this run again, if the run has a plan."""
        plan = (yield from self.get.flow()) if self._attempt.number > 1 else None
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
        stored = changes.existing((yield from self.get.flow())).step(step)
        if stored.finished:
            return stored.result
        self._attempt.proceed()
        with at(Place(f"plan:{step}")):
            yield from self.mark.flow(step, PlanStepStatus.STARTED)
            result = yield from call(lambda: fn(*args, **kwargs))
            yield from self.mark.flow(step, PlanStepStatus.DONE, result)
        return result

    def _change(self, name: str, about: Any, change: Callable[[Plan | None], Plan]) -> Flow[Plan]:
        attempt, store = self._attempt, self._attempt.store
        key = attempt.require_place("A change to the plan").key(
            "plan", name, values.canonical(about)
        )
        if attempt.has_record(key):
            return changes.existing((yield from self.get.flow()))

        def apply(tx: Tx) -> Plan:
            plan = change(tables.load(tx, store, attempt.key, strict=True))
            tables.save(tx, store, attempt.key, plan)
            return plan

        changed: Plan = yield from attempt.record.flow(
            key, values.plain(about), kind=StepKind.PLAN, name=name, also=apply
        )
        return changed

"""The rules by which a plan changes. Each function returns the new plan or raises `PlanError`."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from pydantic import ValidationError

from outlive.plans.model import Plan, PlanError, PlanStep, PlanStepStatus

StepLike: TypeAlias = str | PlanStep | Mapping[str, Any]

SET, INPUT = "set", "input"
"""Names of changes. That of any other is the status which it gives a step."""


def apply(plan: Plan | None, name: str, about: Any, given: Any) -> Plan:
    """`given` is the objective and the steps, the inputs, or the result of the step `about`."""
    if name == SET:
        return replan(plan, *given)
    if name == INPUT:
        return provide(existing(plan), given)
    return mark(existing(plan), about, PlanStepStatus(name), given)


def as_entry(name: str, about: Any, given: Any) -> Any:
    """A change's value in the journal. But for `SET`, it is enough to make the change again."""
    return about if name == SET or given is None else [about, given]


def of_entry(name: str, value: Any) -> tuple[Any, Any]:
    """Its `about` and `given`."""
    return tuple(value) if name != SET and isinstance(value, list) else (value, None)


def parse_steps(steps: Iterable[StepLike]) -> list[PlanStep]:
    """A string is a step's id and its description."""
    if isinstance(steps, str):
        raise PlanError("steps must be a list, not one string.")
    try:
        return [
            PlanStep(id=step, description=step)
            if isinstance(step, str)
            else PlanStep.model_validate(step)
            for step in steps
        ]
    except ValidationError as error:
        raise PlanError(f"A step is malformed: {error}") from None


def replan(old: Plan | None, objective: str, steps: list[PlanStep]) -> Plan:
    """Steps keep their progress by id, and a finished step stays even if it is left out."""
    if not isinstance(objective, str):
        raise PlanError("The objective must be text.")
    before = {step.id: step for step in old.steps} if old else {}
    named = {step.id for step in steps}
    if len(named) != len(steps):
        raise PlanError("Two steps have the same id.")
    merged = [step for step in before.values() if step.finished and step.id not in named]
    for step in steps:
        if (known := before.get(step.id)) is not None:
            step = step.model_copy(update={"status": known.status, "result": known.result})
        merged.append(step)
    plan = Plan(objective=objective, steps=tuple(merged), inputs=old.inputs if old else {})
    graph = {s.id: [plan.step(id).id for id in s.depends_on if not s.finished] for s in merged}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        raise PlanError(f"These steps depend on each other: {', '.join(error.args[1])}.") from None
    return plan


def existing(plan: Plan | None) -> Plan:
    if plan is None:
        raise PlanError("This run has no plan yet. Set one first.")
    return plan


def provide(plan: Plan, inputs: Mapping[str, Any]) -> Plan:
    return plan.model_copy(update={"inputs": {**plan.inputs, **inputs}})


def mark(plan: Plan, id: str, status: PlanStepStatus, result: Any) -> Plan:
    step = plan.step(id)
    if step.status is PlanStepStatus.DONE:
        if status is PlanStepStatus.DONE:
            return plan
        raise PlanError(f"Step {id!r} is done, and is not done again.")
    if status in (PlanStepStatus.STARTED, PlanStepStatus.DONE):
        if unfinished := [other for other in step.depends_on if not plan.step(other).finished]:
            raise PlanError(f"Step {id!r} has to wait for: {', '.join(unfinished)}.")
        if missing := [name for name in step.requires if name not in plan.inputs]:
            raise PlanError(f"Step {id!r} needs these inputs first: {', '.join(missing)}.")
    changed = step.model_copy(update={"status": status, "result": result})
    steps = tuple(changed if other is step else other for other in plan.steps)
    return plan.model_copy(update={"steps": steps})

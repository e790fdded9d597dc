from enum import StrEnum
from typing import Any

from outlive.db.records import Record
from outlive.errors import UsageError


class PlanError(UsageError):
    """The change does not fit the plan, which is as it was."""


class PlanStepStatus(StrEnum):
    """How far a step of a plan has got."""

    PENDING = "pending"
    STARTED = "started"
    DONE = "done"
    FAILED = "failed"
    SKIPPED = "skipped"


class PlanStep(Record, extra="forbid"):
    """One item of a plan."""

    id: str
    description: str = ""
    status: PlanStepStatus = PlanStepStatus.PENDING
    depends_on: tuple[str, ...] = ()
    """The ids of the steps that must be finished before this one starts."""
    requires: tuple[str, ...] = ()
    """The names of inputs that the plan must have before this step starts."""
    result: Any = None

    @property
    def finished(self) -> bool:
        """Whether it is done or was skipped."""
        return self.status in (PlanStepStatus.DONE, PlanStepStatus.SKIPPED)


class Plan(Record):
    """What a run means to do, and how far it has got. `Run.plan` shows it from outside."""

    objective: str
    steps: tuple[PlanStep, ...]
    inputs: dict[str, Any]

    @property
    def remaining(self) -> tuple[PlanStep, ...]:
        """The steps that are not finished."""
        return tuple(step for step in self.steps if not step.finished)

    def step(self, id: str) -> PlanStep:
        """The step with this id. Raises `PlanError` if there is none."""
        for step in self.steps:
            if step.id == id:
                return step
        known = ", ".join(step.id for step in self.steps)
        raise PlanError(f"The plan has no step {id!r}. Its steps are: {known}.")

    def describe(self) -> str:
        """The plan as text for a model."""
        lines = [f"Objective: {self.objective}"]
        for step in self.steps:
            notes = [
                f"after {', '.join(step.depends_on)}" if step.depends_on else "",
                f"needs {', '.join(step.requires)}" if step.requires else "",
                f"result: {step.result}" if step.result is not None else "",
            ]
            aside = "".join(f" ({note})" for note in notes if note)
            lines.append(f"- [{step.status}] {step.id}: {step.description}{aside}")
        lines += [f"Input {name}: {value}" for name, value in self.inputs.items()]
        return "\n".join(lines)

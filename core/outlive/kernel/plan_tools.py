"""Ready-made plan tools, as plain functions that each adapter wraps for its framework."""

from typing import Literal

from pydantic import BaseModel, Field

from outlive.kernel.current import current_run
from outlive.plans.model import PlanError


class Step(BaseModel):
    id: str = Field(description="A short name that stays the same when the plan is revised.")
    description: str
    depends_on: list[str] = Field(default_factory=list, description="Ids of earlier steps.")


async def set_plan(objective: str, steps: list[Step]) -> str:
    """Write down or revise your plan for this task. It is kept if you are interrupted.

    Args:
        objective: What the task is to achieve.
        steps: Every step, in order.
    """
    try:
        return (await current_run().plan.set.aio(objective, map(dict, steps))).describe()
    except PlanError as error:
        return f"The plan was not changed: {error}"


async def update_plan_step(
    step_id: str, status: Literal["started", "done", "failed", "skipped"], result: str = ""
) -> str:
    """Record progress on one step of your plan, as soon as it is made.

    Args:
        step_id: The step's id.
        status: Where the step stands now.
        result: What came of it, in a few words.
    """
    try:
        return (await current_run().plan.mark.aio(step_id, status, result or None)).describe()
    except PlanError as error:
        return f"The plan was not changed: {error}"


async def show_plan() -> str:
    """Show your plan for this task, with the progress so far."""
    plan = await current_run().plan.get.aio()
    return "There is no plan yet." if plan is None else plan.describe()


PLAN_TOOLS = (set_plan, update_plan_step, show_plan)

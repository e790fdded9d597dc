"""Ready-made tools, and what a guarded tool needs outside a durable run."""

from typing import Any

from agents import RunContextWrapper, Tool, default_tool_error_function, function_tool

from outlive import DatabaseError, EffectError
from outlive.adapter import PLAN_TOOLS

plan_tools: list[Tool] = [function_tool(fn) for fn in PLAN_TOOLS]


def failure_error_function(context: RunContextWrapper[Any], error: Exception) -> str:
    """For `function_tool` and `as_tool`: tells the model what is true of a guarded effect.

    The SDK's default reports every error as a failure, which invites the model to try again.
    Only a runner of your own needs this. A durable run does it for every tool.

    ```python
    @function_tool(failure_error_function=failure_error_function)
    @ledger.effect(intent="refund:{order_id}")
    def refund(order_id: str, cents: int) -> dict: ...
    ```
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, EffectError):
            return str(cause)
        if isinstance(cause, DatabaseError):
            return (
                "The outcome of this call is unknown: its record could not be stored, and it may "
                "or may not have happened. Do not retry it."
            )
        cause = cause.__cause__
    return default_tool_error_function(context, error)

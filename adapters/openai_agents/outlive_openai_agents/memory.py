"""The ready-made memory tools."""

from collections.abc import Mapping
from typing import Any

from agents import RunContextWrapper, Tool, default_tool_error_function, function_tool

from outlive import UsageError
from outlive.adapter import harmless
from outlive.adapter.memory import (
    FORGET_MEMORY,
    RECALL_MEMORIES,
    STORE_MEMORY,
    MemoryTools,
    Toolkit,
)


def _user_of(context: Any) -> Any:
    """The SDK knows no user, so outside a durable run the application's context names one."""
    if isinstance(context, Mapping):
        return context.get("user_id")
    return getattr(context, "user_id", None)


def _on_failure(run: RunContextWrapper[Any], error: Exception) -> str:
    if isinstance(error, UsageError):  # a missing user or ledger is nothing that a model can mend
        raise error
    return default_tool_error_function(run, error)


def _tools(toolkit: Toolkit) -> list[Tool]:
    async def store_memory(
        run: RunContextWrapper[Any], text: str, category: str = "", ref: str = ""
    ) -> str:
        return await toolkit.store.aio(text, category, ref, run.context, _user_of(run.context))

    async def recall_memories(run: RunContextWrapper[Any], query: str) -> str:
        return await toolkit.recall.aio(query, run.context, _user_of(run.context))

    async def forget_memory(run: RunContextWrapper[Any], ref: str, correction: str = "") -> str:
        return await toolkit.forget.aio(ref, correction, run.context, _user_of(run.context))

    store_memory.__doc__, recall_memories.__doc__ = STORE_MEMORY, RECALL_MEMORIES
    forget_memory.__doc__ = FORGET_MEMORY
    offered: list[Any] = [
        store_memory,
        recall_memories,
        *([forget_memory] if toolkit.forgets else []),
    ]
    wrap = function_tool(failure_error_function=_on_failure)
    return [wrap(harmless(one)) for one in offered]


memory_tools = MemoryTools(_tools)

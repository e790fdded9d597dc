"""The ready-made memory tools."""

from collections.abc import Mapping
from typing import Any

from agents import RunContextWrapper, Tool, function_tool

from outlive.memory.tools import RECALL_MEMORIES, STORE_MEMORY, MemoryTools, Toolkit


def _user_of(context: Any) -> Any:
    """The SDK knows no user, so outside a durable run the application's context names one."""
    if isinstance(context, Mapping):
        return context.get("user_id")
    return getattr(context, "user_id", None)


def _tools(toolkit: Toolkit) -> list[Tool]:
    async def store_memory(
        run: RunContextWrapper[Any], text: str, category: str = "", ref: str = ""
    ) -> str:
        return await toolkit.store.aio(text, category, ref, run.context, _user_of(run.context))

    async def recall_memories(run: RunContextWrapper[Any], query: str) -> str:
        return await toolkit.recall.aio(query, run.context, _user_of(run.context))

    store_memory.__doc__, recall_memories.__doc__ = STORE_MEMORY, RECALL_MEMORIES
    return [function_tool(store_memory), function_tool(recall_memories)]


memory_tools = MemoryTools(_tools)

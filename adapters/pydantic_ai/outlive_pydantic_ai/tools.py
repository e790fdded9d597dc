"""The ready-made tools for the plan and for memory."""

from typing import Any, cast

from pydantic_ai import RunContext, Tool

from outlive.adapter import PLAN_TOOLS, harmless
from outlive.adapter.memory import (
    FORGET_MEMORY,
    RECALL_MEMORIES,
    STORE_MEMORY,
    MemoryTools,
    Toolkit,
)


def _wrap(toolkit: Toolkit) -> list[Tool[Any]]:
    async def store_memory(
        ctx: RunContext[Any], text: str, category: str = "", ref: str = ""
    ) -> str:
        return await toolkit.store.aio(text, category, ref, ctx, ctx.user_id)

    async def recall_memories(ctx: RunContext[Any], query: str) -> str:
        return await toolkit.recall.aio(query, ctx, ctx.user_id)

    async def forget_memory(ctx: RunContext[Any], ref: str, correction: str = "") -> str:
        return await toolkit.forget.aio(ref, correction, ctx, ctx.user_id)

    store_memory.__doc__, recall_memories.__doc__ = STORE_MEMORY, RECALL_MEMORIES
    forget_memory.__doc__ = FORGET_MEMORY
    offered: list[Any] = [
        store_memory,
        recall_memories,
        *([forget_memory] if toolkit.forgets else []),
    ]
    return [Tool(harmless(one)) for one in offered]


memory_tools = MemoryTools(_wrap)
"""Tools that store and recall memories. Offer them as `tools=[*memory_tools]`."""

plan_tools: list[Tool[Any]] = [Tool(cast(Any, function)) for function in PLAN_TOOLS]
"""Tools with which the model keeps a plan. Offer them as `tools=[*plan_tools]`."""

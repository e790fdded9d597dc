"""Outlive for Pydantic AI."""

from outlive.adapter import needs_extra

with needs_extra("pydantic-ai"):
    from outlive_pydantic_ai.durable import DurableAgent, durable
    from outlive_pydantic_ai.history import OutliveHistory
    from outlive_pydantic_ai.tools import memory_tools, plan_tools

__all__ = ["DurableAgent", "OutliveHistory", "durable", "memory_tools", "plan_tools"]

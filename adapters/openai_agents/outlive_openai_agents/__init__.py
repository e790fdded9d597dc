"""Outlive for the OpenAI Agents SDK."""

from outlive.adapter import needs_extra

with needs_extra("openai-agents"):
    from outlive_openai_agents.durable import DurableAgent, durable
    from outlive_openai_agents.history import OutliveSession
    from outlive_openai_agents.memory import memory_tools
    from outlive_openai_agents.run_state import PendingApproval, RunStateSerializer
    from outlive_openai_agents.tools import failure_error_function, plan_tools

__all__ = [
    "DurableAgent",
    "OutliveSession",
    "PendingApproval",
    "RunStateSerializer",
    "durable",
    "failure_error_function",
    "memory_tools",
    "plan_tools",
]

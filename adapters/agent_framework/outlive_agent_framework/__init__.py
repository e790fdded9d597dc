"""Outlive for Microsoft Agent Framework."""

from outlive.adapter import needs_extra

with needs_extra("agent-framework"):
    from outlive_agent_framework.checkpoints import OutliveCheckpointStorage
    from outlive_agent_framework.durable import DurableAgent, durable
    from outlive_agent_framework.history import OutliveHistoryProvider
    from outlive_agent_framework.memory import OutliveMemoryProvider, memory_tools
    from outlive_agent_framework.sessions import OutliveSessionStore
    from outlive_agent_framework.tools import plan_tools
    from outlive_agent_framework.workflows import DurableWorkflow

__all__ = [
    "DurableAgent",
    "DurableWorkflow",
    "OutliveCheckpointStorage",
    "OutliveHistoryProvider",
    "OutliveMemoryProvider",
    "OutliveSessionStore",
    "durable",
    "memory_tools",
    "plan_tools",
]

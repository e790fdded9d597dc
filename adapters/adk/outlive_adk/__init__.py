"""Outlive for Google ADK."""

from outlive.adapter import needs_extra

with needs_extra("adk"):
    from outlive_adk.artifacts import OutliveArtifactService
    from outlive_adk.durable import DurableAgent, durable
    from outlive_adk.history import OutliveSessionService
    from outlive_adk.memory import OutliveMemoryService, memory_tools
    from outlive_adk.places import RunHalted
    from outlive_adk.plugin import OutlivePlugin
    from outlive_adk.results import ModelError
    from outlive_adk.services import register_services
    from outlive_adk.tools import plan_tools

__all__ = [
    "DurableAgent",
    "ModelError",
    "OutliveArtifactService",
    "OutliveMemoryService",
    "OutlivePlugin",
    "OutliveSessionService",
    "RunHalted",
    "durable",
    "memory_tools",
    "plan_tools",
    "register_services",
]

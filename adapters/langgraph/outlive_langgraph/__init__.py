"""Outlive for LangGraph."""

from outlive.adapter import needs_extra

with needs_extra("langgraph"):
    from outlive_langgraph.durable import DurableGraph, durable
    from outlive_langgraph.history import OutliveSaver
    from outlive_langgraph.memory import OutliveStore, memory_namespace, memory_tools
    from outlive_langgraph.middleware import OutliveMiddleware
    from outlive_langgraph.tools import plan_tools

__all__ = [
    "DurableGraph",
    "OutliveMiddleware",
    "OutliveSaver",
    "OutliveStore",
    "durable",
    "memory_namespace",
    "memory_tools",
    "plan_tools",
]

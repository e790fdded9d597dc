"""Outlive for the OpenAI Agents SDK."""

from outlive_openai_agents.history import OutliveSession

__all__ = ["OutliveSession"]

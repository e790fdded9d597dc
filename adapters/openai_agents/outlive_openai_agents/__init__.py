"""Outlive for the OpenAI Agents SDK."""

from outlive_openai_agents.history import OutliveSession
from outlive_openai_agents.run_state import PendingApproval, RunStateSerializer

__all__ = ["OutliveSession", "PendingApproval", "RunStateSerializer"]

"""Outlive for LangGraph."""

from outlive_langgraph.history import OutliveSaver

__all__ = ["OutliveSaver"]

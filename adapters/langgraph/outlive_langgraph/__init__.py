"""Outlive for LangGraph."""

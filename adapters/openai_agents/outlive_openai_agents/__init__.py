"""Outlive for the OpenAI Agents SDK."""

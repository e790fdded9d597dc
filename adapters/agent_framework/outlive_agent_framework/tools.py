"""The ready-made plan tools."""

from agent_framework import FunctionTool, tool

from outlive.adapter import PLAN_TOOLS

plan_tools: list[FunctionTool] = [tool(fn) for fn in PLAN_TOOLS]
"""Offer `*plan_tools` to let the model keep a plan."""

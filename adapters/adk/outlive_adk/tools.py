"""Ready-made tools, to go in an agent's `tools=[...]`."""

from google.adk.tools.function_tool import FunctionTool

from outlive.adapter import PLAN_TOOLS

plan_tools = [FunctionTool(tool) for tool in PLAN_TOOLS]
"""Add `*plan_tools` to an agent's tools to let the model of a durable run keep a plan."""

"""Ready-made tools for a LangChain agent or a `ToolNode`."""

from langchain_core.tools import BaseTool, tool

from outlive.adapter import PLAN_TOOLS

plan_tools: list[BaseTool] = [tool(fn, parse_docstring=True) for fn in PLAN_TOOLS]
"""Offer `*plan_tools` to let the model keep a plan, which it is shown when the run continues."""

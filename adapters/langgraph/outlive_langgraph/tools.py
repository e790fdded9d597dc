"""Ready-made tools for a LangChain agent or a `ToolNode`."""

from langchain_core.tools import BaseTool, tool

from outlive.adapter import PLAN_TOOLS

plan_tools: list[BaseTool] = [tool(fn, parse_docstring=True) for fn in PLAN_TOOLS]

"""An ADK whose seams have moved is refused by name, and its stores still work."""

import subprocess
import sys

import pytest
from google.adk.agents import LlmAgent
from google.adk.tools import FunctionTool
from google.adk.tools.mcp_tool import McpTool
from google.adk.workflow._node_runner import NodeRunner

from outlive import ConfigurationError
from outlive_adk import OutlivePlugin, durable, seams
from outlive_adk.needs import SEAMS


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(SEAMS, "_passed", False)


@pytest.fixture
def untested(unchecked, monkeypatch):
    monkeypatch.setitem(SEAMS.tested, "google-adk", ("0.1", "0.2"))


@pytest.mark.parametrize("guard", [lambda at: durable(LlmAgent(name="a"), at), OutlivePlugin])
def test_a_seam_that_is_gone_or_takes_other_arguments_is_refused(guard, unchecked, monkeypatch):
    monkeypatch.delattr("google.adk.utils._callback_pipeline._invoke_callback")
    monkeypatch.setattr(NodeRunner, "_execute_node", lambda self, node_input, ctx: None)
    told = r"adk 2.*\(tested: 2.15 to .*_execute_node no longer takes.*_invoke_callback is gone"
    with pytest.raises(ConfigurationError, match=told):
        guard(":memory:")


def test_an_mcp_tool_that_sends_by_another_way_is_refused_before_it_is_called(monkeypatch):
    monkeypatch.setattr(SEAMS, "_found", set())
    monkeypatch.setattr(McpTool, "_run_async_impl", lambda self: self._send())
    tool = FunctionTool(lambda: None)
    tool.raw_mcp_tool = object()
    with pytest.raises(ConfigurationError, match="no longer uses _call_tool_on_session"):
        OutlivePlugin(":memory:")._guard.policy(tool)


@pytest.mark.slow
def test_an_untested_release_passes_only_if_it_still_calls_what_is_wrapped(untested, monkeypatch):
    seams.open_seams()
    with monkeypatch.context() as moved:
        moved.setattr(seams, "called", set())
        for owner, name, _ in seams.WRAPPED:
            moved.setattr(owner, name, getattr(owner, name).__wrapped__)
        names = ", ".join(name for _, name, _ in seams.WRAPPED)
        with pytest.raises(ConfigurationError, match=f"did not reach {names}"):
            OutlivePlugin(":memory:")
    monkeypatch.setattr(seams, "called", set())
    OutlivePlugin(":memory:")


MOVED = """
import asyncio
import sys, outlive_adk  # so that the framework has loaded its own modules
for name in [name for name in sys.modules if name.startswith("outlive_adk")]:
    del sys.modules[name]
for name in "workflow._node_runner", "tools._node_tool":
    sys.modules[f"google.adk.{name}"] = None
    package, module = f"google.adk.{name}".rsplit(".", 1)
    vars(sys.modules[package]).pop(module, None)
import outlive_adk
service = outlive_adk.OutliveSessionService(":memory:")
print(asyncio.run(service.create_session(app_name="a", user_id="u", state={"k": 1})).state)
outlive_adk.OutlivePlugin(":memory:")
"""


@pytest.mark.slow
def test_the_package_and_its_stores_outlast_a_moved_module():
    done = subprocess.run([sys.executable, "-c", MOVED], capture_output=True, text=True)
    assert done.stdout == "{'k': 1}\n", done.stderr
    assert "ConfigurationError" in done.stderr and "NodeRunner is gone" in done.stderr

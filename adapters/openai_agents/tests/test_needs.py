"""An SDK whose seams have moved is refused by name, and its sessions still work."""

import subprocess
import sys

import pytest
from agents import Agent
from agents.run_internal import run_loop

from outlive import ConfigurationError
from outlive_openai_agents import durable
from outlive_openai_agents.needs import SEAMS


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(SEAMS, "_passed", False)


@pytest.fixture
def untested(unchecked, monkeypatch):
    monkeypatch.setitem(SEAMS.tested, "openai-agents", ("0.1", "0.2"))


def test_a_seam_that_is_gone_or_takes_other_arguments_is_refused(unchecked, monkeypatch):
    monkeypatch.delattr("agents.tool._FailureHandlingFunctionToolInvoker")
    monkeypatch.setattr("agents.tool._invoke_function_tool_with_metadata", lambda tool, call: None)
    told = r"openai-agents 0.* \(tested: 0.26 to .*Invoker is gone.*_metadata no longer takes"
    with pytest.raises(ConfigurationError, match=told):
        durable(Agent(name="a"), ":memory:")


@pytest.mark.slow
def test_an_untested_release_passes_only_if_it_goes_through_the_wiring(untested, monkeypatch):
    async def tools_of_the_class(agent, context):
        return await type(agent).get_all_tools(agent, context)

    with monkeypatch.context() as moved:
        moved.setattr(run_loop, "get_all_tools", tools_of_the_class)
        with pytest.raises(ConfigurationError, match=r"Agent\.get_all_tools no longer guards"):
            durable(Agent(name="a"), ":memory:")
    durable(Agent(name="a"), ":memory:")


MOVED = """
import asyncio, agents, agents.tool, agents.memory.session
import sys, outlive_openai_agents  # so that the framework has loaded its own modules
for name in [name for name in sys.modules if name.startswith("outlive_openai_agents")]:
    del sys.modules[name]
del agents.tool._invoke_function_tool_with_metadata, agents.memory.session._CompactionSnapshot
import outlive_openai_agents
session = outlive_openai_agents.OutliveSession("s", ":memory:")
asyncio.run(session.add_items([{"k": 1}]))
print(asyncio.run(session.get_items()))
outlive_openai_agents.durable(agents.Agent(name="a"), ":memory:")
"""


@pytest.mark.slow
def test_the_package_and_its_sessions_outlast_a_moved_name():
    done = subprocess.run([sys.executable, "-c", MOVED], capture_output=True, text=True)
    assert done.stdout == "[{'k': 1}]\n", done.stderr
    assert "ConfigurationError" in done.stderr and "_metadata is gone" in done.stderr

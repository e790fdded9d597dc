"""A release whose seams have moved is refused by name."""

import pytest
from agent_framework import (
    Agent,
    AgentMiddlewareLayer,
    BaseChatClient,
    FunctionInvocationLayer,
    FunctionTool,
)

from outlive import ConfigurationError
from outlive_agent_framework import durable
from outlive_agent_framework.private import SEAMS


@pytest.fixture
def check(monkeypatch, world, book):
    def check():
        monkeypatch.setattr(SEAMS, "_passed", False)
        durable(Agent(world.model("desk")), book)

    check()
    return check


def test_a_private_name_that_is_gone_is_refused(check, monkeypatch):
    monkeypatch.delattr("agent_framework._mcp.MCPTool._recover_connection_after_loss")
    with pytest.raises(ConfigurationError, match="_recover_connection_after_loss is gone"):
        check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (AgentMiddlewareLayer, "run"),
        (FunctionInvocationLayer, "get_response"),
        (BaseChatClient, "get_response"),
        (FunctionTool, "invoke"),
    ],
)
def test_an_untested_release_passes_only_if_it_calls_each_seam(check, monkeypatch, cls, name):
    monkeypatch.setitem(SEAMS.tested, "agent-framework-core", ("0.1", "0.2"))
    check()
    monkeypatch.setattr(cls, name, getattr(cls, name).__wrapped__)
    with pytest.raises(ConfigurationError, match=f"{cls.__name__}.{name} no longer"):
        check()

"""Each test fails when the SDK moves a private name that `private.py` uses."""

import copy
import dataclasses
import inspect

import pytest
from agents import (
    Agent,
    Model,
    ModelBehaviorError,
    OpenAIResponsesCompactionSession,
    OpenAIResponsesModel,
    RunHooks,
    Runner,
    SessionABC,
    SQLiteSession,
    Usage,
    function_tool,
    handoff,
)
from agents.extensions.memory import EncryptedSession
from agents.mcp import MCPServerStdio, MCPUtil
from agents.memory.session import _CompactionSnapshot
from agents.testing import ScriptedModel, assistant_message
from agents.tool_context import ToolContext
from mcp.types import Tool
from openai.types.responses import Response, ResponseUsage

from outlive_openai_agents import OutliveSession, encoding, needs, private


@pytest.mark.parametrize(
    ("caller", "name"),
    [
        (OpenAIResponsesCompactionSession, "_atomic_replace_items"),
        (OpenAIResponsesCompactionSession, "_get_compaction_snapshot"),
        (EncryptedSession, "_get_compaction_snapshot"),
        (EncryptedSession, "_pop_item_with_validation"),
        (SQLiteSession.pop_item, "_pop_item_with_validation"),
    ],
)
def test_the_sdk_still_asks_for_each_session_hook(caller, name):
    assert name in inspect.getsource(caller)


@pytest.mark.skipif(not needs.SEAMS.at_least("openai-agents", "0.27"), reason="It came in 0.27.")
def test_the_sdk_still_asks_which_method_may_report_a_window():
    assert "_windowed_get_items" in inspect.getsource(SessionABC._take_history_window)


@pytest.mark.parametrize("name", ["_get_compaction_snapshot", "_pop_item_with_validation"])
def test_a_session_hook_takes_the_arguments_of_the_stock_one(name):
    ours, stock = (inspect.signature(getattr(cls, name)) for cls in (OutliveSession, SQLiteSession))
    assert list(ours.parameters) == list(stock.parameters)


def test_a_compaction_snapshot_has_the_fields_that_are_filled_in():
    names = [field.name for field in dataclasses.fields(_CompactionSnapshot)]
    assert names[:3] == ["items", "complete", "replace_suffix"]


def test_the_only_public_method_inherited_from_the_stock_session_is_pop_item():
    public = [name for name in dir(SQLiteSession) if name == "__del__" or name[0] != "_"]
    methods = [name for name in public if callable(getattr(SQLiteSession, name))]
    inherited = [n for n in methods if getattr(OutliveSession, n) is getattr(SQLiteSession, n)]
    assert inherited == ["pop_item"]


async def test_the_context_is_found_in_a_state_and_left_out_of_its_snapshot():
    agent, context = Agent(name="a", model=ScriptedModel([[assistant_message("Hi.")]])), {"k": "v2"}
    state = (await Runner.run(agent, "Hello", context=context)).to_state()
    assert private.context_of(state) == context
    assert "'v2'" in str(state.to_json())
    assert "'v2'" not in str(private.snapshot_without_context(state))


def test_a_wrapped_model_is_passed_everything_that_the_runner_may_ask():
    asked = {name for name, value in vars(Model).items() if inspect.isfunction(value)}
    asked = asked - {"get_response", "stream_response"} | {"_supports_default_prompt_cache_key"}
    # Only the model that the runner holds can report its dispatch, so a wrapper's is false.
    asked -= {"_reports_dispatch"}
    assert asked <= vars(private.ModelWrapper).keys()
    assert all(hasattr(OpenAIResponsesModel, name) for name in asked)


async def test_a_copied_tool_takes_another_body_beneath_its_failure_handler():
    async def broken(context, arguments):
        raise OSError

    tool = function_tool(lambda: "Fine.", name_override="t")
    private.set_body(copied := copy.copy(tool), broken)
    context = ToolContext(None, tool_name="t", tool_call_id="c", tool_arguments="{}")
    assert await private.invoke(tool, context, "{}") == {"output": "Fine."}
    assert (await private.invoke(copied, context, "{}"))["failed"]

    async def replayed(context, arguments):
        return private.deliver(context, noted)

    noted = {"output": "No.", "failed": True, "custom_data": {"k": 1}}
    private.set_body(copied, replayed)
    assert await private.invoke(copied, context, "{}") == noted


def test_the_agents_behind_a_handoff_and_a_tool_are_found():
    agent, session = Agent(name="a"), SQLiteSession("s")
    assert private.handoff_target(handoff(agent)) is agent
    found = private.AgentTool.of(
        agent.as_tool("t", "", session=session, conversation_id="c", previous_response_id="p")
    )
    names = "session", "conversation_id", "previous_response_id"
    assert [found.agent, *map(found.given, names)] == [agent, session, "c", "p"]


def test_a_handoff_shows_whether_it_has_a_callback_and_an_agent_tool_shows_its_hooks():
    agent, hooks = Agent(name="a"), RunHooks()
    assert private.has_callback(handoff(agent, on_handoff=lambda context: None))
    assert not private.has_callback(handoff(agent))
    assert private.AgentTool.of(agent.as_tool("t", "", hooks=hooks)).given("hooks") is hooks


def test_usage_is_counted_as_the_runner_counts_it():
    one = Usage(requests=1, input_tokens=3, total_tokens=3)
    retried = private.with_retries(one, [None, one])
    assert (retried.requests, retried.total_tokens, one.requests) == (3, 6, 1)
    private.attach_usage(streamed := ResponseUsage.construct(), retried)
    assert private.usage_of(Response.construct().model_copy(update={"usage": streamed})) == retried
    assert encoding.usage_between(Usage(), retried) == retried
    (more := copy.deepcopy(retried)).add(one)
    (added := Usage()).add(one)
    assert encoding.usage_between(retried, more) == added
    assert "_terminal_usage" in inspect.getsource(ModelBehaviorError)


def test_an_mcp_tool_knows_its_server():
    server, definition = MCPServerStdio({"command": "unused"}), Tool(name="t", inputSchema={})
    tool = MCPUtil.to_function_tool(definition, server, False)
    assert private.mcp_source(tool) == (server, definition)
    assert private.is_mcp(tool) and not private.is_mcp(function_tool(lambda: 1, name_override="t"))


@pytest.mark.skipif(not needs.KEEPS_MCP_SOURCE, reason="This SDK ties no approval to a definition.")
def test_an_mcp_server_asks_whom_a_call_names():
    source = inspect.getsource(MCPServerStdio._approval_digest_for_call)
    assert "invocation.server is not self" in source

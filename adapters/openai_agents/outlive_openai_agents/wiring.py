"""Copies of an agent, and of all that it can reach, whose models and tools are recorded."""

import contextlib
import copy
import dataclasses
import inspect
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from agents import (
    Agent,
    FileSearchTool,
    FunctionTool,
    Handoff,
    ImageGenerationTool,
    RunConfig,
    RunContextWrapper,
    ShellTool,
    Tool,
    ToolSearchTool,
    WebSearchTool,
)
from agents.run_config import ToolExecutionConfig
from agents.sandbox import SandboxAgent
from agents.sandbox.capabilities import Filesystem, Shell, Skills
from agents.tool import CodeInterpreterTool, HostedMCPTool, ProgrammaticToolCallingTool

from outlive import UsageError
from outlive.adapter import ToolPolicies, check_unpacked, values
from outlive_openai_agents import (
    callbacks,
    guarding,
    guardrails,
    local_calls,
    local_tools,
    private,
    recording,
    replies,
    sandboxes,
)
from outlive_openai_agents.places import require_scope

_HARMLESS = FileSearchTool | WebSearchTool | ImageGenerationTool | ToolSearchTool
_HOSTED = ShellTool | HostedMCPTool | CodeInterpreterTool | ProgrammaticToolCallingTool
_TOOLS_OF = {
    Shell: ("exec_command", "write_stdin"),
    Filesystem: ("view_image", "apply_patch"),
    Skills: ("load_skill",),
}
"""These capabilities make their tools only once they have a sandbox."""


class Wiring:
    def __init__(self, policies: ToolPolicies, *, in_run: bool = False) -> None:
        self._policies = policies
        self._in_run = in_run
        """Only then may an agent come with wired tools: a handoff can clone one of the copies."""
        self.agents: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        """Each original, by its id, with its copy."""

    def agent(self, agent: Agent[Any]) -> Agent[Any]:
        if (known := self.agents.get(id(agent))) is not None:
            return known[1]
        _check(agent, in_run=self._in_run)
        wired = copy.copy(agent)
        self.agents[id(agent)] = self.agents[id(wired)] = agent, wired
        wired.model = replies.recorded(agent.model)
        wired.input_guardrails = list(map(guardrails.for_input, agent.input_guardrails))
        wired.output_guardrails = list(map(guardrails.for_output, agent.output_guardrails))
        wired.hooks = callbacks.agent_hooks(agent.hooks)
        if callable(agent.tool_use_behavior):
            wired.tool_use_behavior = callbacks.answering(
                "tool_use_behavior", agent.tool_use_behavior
            )
        wired.handoffs = [self._handoff(each) for each in agent.handoffs]
        # The agent may add an approval rule to an MCP tool, so those wait until they are listed.
        wired.tools = [each if _is_mcp(each) else self._tool(each) for each in agent.tools]
        ready = {id(each): each for each in wired.tools if not _is_mcp(each)}
        if isinstance(agent.output_type, type):
            values.remember(agent.output_type)
        self._list_tools(wired, ready)
        if isinstance(wired, SandboxAgent):
            sandboxes.install()
            private.share_between_runs(wired)
            private.on_prepared(wired, lambda clone: self._list_tools(clone, ready))
        return wired

    def _list_tools(self, wired: Agent[Any], ready: dict[int, Tool]) -> None:
        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            require_scope().begin_turn(wired.name, self._policies)
            listed = await type(wired).get_all_tools(wired, run_context)
            fork = self._fork()
            return [each if id(each) in ready else fork._tool(each) for each in listed]

        vars(wired)["get_all_tools"] = get_all_tools

    def _fork(self) -> "Wiring":
        """For what appears only during a run, and must not be kept beyond it."""
        fork = Wiring(self._policies, in_run=True)
        fork.agents = dict(self.agents)
        return fork

    def _handoff(self, handoff: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if not isinstance(handoff, Handoff):
            return self.agent(handoff)
        wired = copy.copy(handoff)
        if (target := private.handoff_target(handoff)) is not None:
            private.set_handoff_target(wired, self.agent(target))

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self._fork().agent(await callbacks.hand_off(handoff, context, arguments))

        wired.on_invoke_handoff = invoke
        wired.is_enabled = replies.as_offered(handoff.tool_name, handoff.is_enabled)
        return wired

    def _tool(self, tool: Tool) -> Tool:
        if local_tools.is_local(tool):
            local_calls.install()
            return tool
        if not isinstance(tool, FunctionTool):
            _check_other_tool(tool)
            return tool
        if recording.is_recorded(tool):
            return tool
        nested = private.AgentTool.of(tool)
        if nested is not None:
            for option in ("session", "conversation_id", "previous_response_id"):
                if nested.given(option) is not None:
                    raise UsageError(
                        f"The agent tool {tool.name} has {option}=, to which a replay would add "
                        "its items again. Leave that out."
                    )
            hooks = callbacks.run_hooks(nested.given("hooks"))
            body = nested.body(self.agent(nested.agent), hooks, configure)
        else:
            body = recording.plain_body(tool)
        runs_agent = nested is not None
        body = guarding.under_policy(tool, body, self._policies, runs_agent=runs_agent)
        return recording.recorded(tool, body, runs_agent=runs_agent)


def configure(config: RunConfig) -> RunConfig:
    """The run config for the current scope's runner."""
    scope = require_scope()
    if getattr(config, "input_queue", None) is not None:
        raise UsageError(
            "Messages in an input_queue are not committed, so a durable run cannot have one. Send "
            'each as a run of its own, with on_waiting="queue".'
        )
    wired = scope.config = copy.copy(config)
    wired.model = replies.recorded(config.model)
    if not isinstance(config.model_provider, replies.RecordedProvider):
        wired.model_provider = replies.RecordedProvider(config.model_provider)
    wired.input_guardrails = [guardrails.for_input(each) for each in config.input_guardrails or ()]
    if config.output_guardrails:
        wired.output_guardrails = list(map(guardrails.for_output, config.output_guardrails))
    if scope.shared.context.kept.names:
        # One at a time, so that each change to the context belongs to one call.
        execution = config.tool_execution or ToolExecutionConfig()
        wired.tool_execution = dataclasses.replace(execution, max_function_tool_concurrency=1)
    return wired


def tool_names(agents: Iterable[Agent[Any]], listed: Iterable[Tool]) -> Iterator[str]:
    """All that `effects=` and `read_only=` may name."""
    tools = list(listed)
    for agent in agents:
        tools += agent.tools
        for capability in agent.capabilities if isinstance(agent, SandboxAgent) else ():
            for kind, names in _TOOLS_OF.items():
                yield from names if isinstance(capability, kind) else ()
            with contextlib.suppress(Exception):  # it may need a sandbox for that
                tools += capability.clone().tools()
    for tool in tools:
        if isinstance(tool, FunctionTool):
            yield from (tool.name, tool.qualified_name)
        elif local_tools.is_local(tool):
            yield from local_tools.names_of(tool)


def _is_mcp(tool: Tool) -> bool:
    return isinstance(tool, FunctionTool) and private.is_mcp(tool)


def _check(agent: object, *, in_run: bool) -> None:
    if not isinstance(agent, Agent):
        raise UsageError(
            f"durable takes an agents.Agent, not a {type(agent).__name__}. Realtime and voice "
            "sessions cannot be durable."
        )
    tools = (tool for tool in agent.tools if isinstance(tool, FunctionTool))
    if "get_all_tools" in vars(agent) or (not in_run and any(map(recording.is_recorded, tools))):
        raise UsageError(f"{agent.name} is wired to another durable(...). Give the original.")


def _check_other_tool(tool: Tool) -> None:
    check_unpacked(tool)
    if inspect.isroutine(tool):
        raise UsageError(f"{tool.__name__} is a function. Give function_tool({tool.__name__}).")
    if isinstance(tool, _HOSTED):
        warnings.warn(
            f"{tool.name} runs at the model provider, where Outlive cannot guard it. If the "
            "process dies before the model's reply is recorded, it runs again.",
            stacklevel=2,
        )
    elif not isinstance(tool, _HARMLESS):
        raise UsageError(
            f"{tool.name} is a {type(tool).__name__}, which every replay would run again. In a "
            "durable run, offer it as a function tool."
        )

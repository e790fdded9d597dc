"""Which of ADK's tools are effects, and one call of a tool under its policy."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from google.adk.agents import Context
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import BaseNode

from outlive import EffectPolicy, Refused
from outlive.adapter import (
    Arguments,
    Signature,
    Store,
    Tool,
    ToolPolicies,
    aguard,
    check_unpacked,
    mcp,
)
from outlive_adk import private

log = logging.getLogger("outlive")

# They steer the run or read from it, and do nothing to the world.
_STEERING = frozenset(
    {
        "exit_loop",
        "finish_task",
        "get_user_choice",
        "adk_request_input",
        "load_artifacts",
        "load_memory",
        "set_model_response",
        "transfer_to_agent",
    }
)


class ToolGuard:
    def __init__(self, store: Store, policies: ToolPolicies) -> None:
        self.store = store
        self.policies = policies
        self._checked = not (policies.effects or policies.read_only)

    def policy(self, tool: BaseTool) -> EffectPolicy | None:
        """None if the tool is harmless or guards itself."""
        function, definition = getattr(tool, "func", None), getattr(tool, "raw_mcp_tool", None)
        if definition is not None:
            private.check_mcp()
        return Tool(
            [tool.name],
            [] if function is None else [function],
            delegates=_delegates(tool),
            is_mcp=definition is not None,
            hints=definition and definition.annotations,
        ).policy(self.policies)

    async def call(self, tool: BaseTool, args: dict[str, Any], context: Context) -> Any:
        policy = self.policy(tool)
        if policy is None:
            return await tool.run_async(args=args, tool_context=context)
        if (definition := getattr(tool, "raw_mcp_tool", None)) is not None:
            mcp.check_arguments(
                tool.name, definition.model_dump(by_alias=True)["inputSchema"], args
            )

        async def body(to_send: dict[str, Any]) -> Any:
            if hasattr(tool, "raw_mcp_tool"):
                return await _send_once(tool, to_send, context)
            return await tool.run_async(args=to_send, tool_context=context)

        injected = {"tool_context": context, "state": context.state}
        injected = {name: value for name, value in injected.items() if name not in args}
        schema = private.schema_of(tool) if policy.intent else None
        defaults = _defaults(tool, policy) if policy.undo or policy.approval_rule else None
        typed = Arguments(
            args, schema=schema, defaults=defaults, signature=lambda: signature_of(tool)
        )
        typed.returns = Tool([tool.name], [getattr(tool, "func", None)]).returns
        return await aguard(self.store, policy, policy.name or tool.name, typed, body, injected)

    def check_known_names(self, root: BaseNode) -> None:
        """Check the policies' names now, unless a toolset would have to be asked."""
        tools = list(tools_under(root))
        for tool in tools:
            check_unpacked(tool)
        if not self._checked and not any(isinstance(tool, BaseToolset) for tool in tools):
            self.policies.check_names({_name_of(tool) for tool in tools})
            self._checked = True

    async def check_names(self, root: BaseNode, context: ReadonlyContext) -> None:
        if self._checked:
            return
        names: set[str] = set()
        for tool in tools_under(root):
            if isinstance(tool, BaseToolset):
                names.update(one.name for one in await tool.get_tools_with_prefix(context))
            else:
                names.add(_name_of(tool))
        self.policies.check_names(names)
        self._checked = True


def signature_of(tool: BaseTool) -> Signature:
    if (definition := getattr(tool, "raw_mcp_tool", None)) is not None:
        return Signature(schema=definition.model_dump(by_alias=True)["inputSchema"])
    return Signature(getattr(tool, "func", None), private.schema_of(tool), converts=True)


def _defaults(tool: BaseTool, policy: EffectPolicy) -> dict[str, Any]:
    listed = (private.schema_of(tool) or {}).get("properties", {}).items()
    return {
        name: one["default"]
        for name, one in listed
        if isinstance(one, dict) and "default" in one and name not in policy.ignore
    }


def _delegates(tool: BaseTool) -> bool:
    """An agent or a workflow is no effect: the tools inside it are guarded one by one."""
    if isinstance(tool, AgentTool) or private.node_of(tool) is not None:
        return True
    function = getattr(tool, "func", None)
    module = getattr(function or type(tool), "__module__", None) or ""
    return tool.name in _STEERING and module.startswith("google.adk.")


async def _send_once(tool: BaseTool, args: dict[str, Any], context: Context) -> Any:
    """Call an MCP tool so that the guard sees what became of the request."""
    sent, failure = False, None

    async def send(request: Callable[[], Awaitable[Any]]) -> Any:
        nonlocal sent, failure
        if sent:
            # Not an McpToolError, which a policy may take to mean that nothing was applied.
            raise failure or ConnectionError("The server's answer could not be read.")
        sent = True
        try:
            return await request()
        except Exception as error:
            failure = error
            raise

    try:
        result = await private.sending_through(tool, send).run_async(
            args=args, tool_context=context
        )
    except Exception as error:
        if sent:
            raise
        raise Refused(f"The request was not sent: {error}") from error
    if failure is not None:
        raise failure
    actions = context.actions
    if not (sent or actions.requested_auth_configs or actions.requested_tool_confirmations):
        raise Refused(f"The request was not sent: {result}")
    if isinstance(result, dict):
        mcp.raise_if_error(result)
    return result


def tools_under(root: BaseNode, seen: set[int] | None = None) -> Iterator[Any]:
    """Every tool, function and toolset that is declared in `root` or below it."""
    seen = set() if seen is None else seen
    for node in private.nodes_under(root):
        if id(node) in seen:
            continue
        seen.add(id(node))
        for tool in (*getattr(node, "tools", ()), getattr(node, "tool", None)):
            if tool is None:
                continue
            yield tool
            inner = tool.agent if isinstance(tool, AgentTool) else private.node_of(tool) or tool
            if isinstance(inner, BaseNode):
                yield from tools_under(inner, seen)


def _name_of(tool: Any) -> str:
    return str(getattr(tool, "name", None) or getattr(tool, "__name__", type(tool).__name__))


def warn_of_unguarded(root: BaseNode) -> None:
    """Name what acts without passing through a tool call in this process."""
    found = {
        _name_of(tool)
        for tool in tools_under(root)
        if isinstance(tool, BaseTool)
        and type(tool).run_async is BaseTool.run_async
        # ADK's tools of these names have no `run_async` either, but only add to the request.
        and "memory" not in tool.name
        and "example" not in tool.name
    }
    for node in private.nodes_under(root):
        if getattr(node, "code_executor", None) is not None:
            found.add(f"the code executor of {node.name}")
        if type(node).__name__ in ("RemoteA2aAgent", "ManagedAgent"):
            found.add(f"the remote agent {node.name}")
    if found:
        log.warning(
            "Outlive cannot guard what runs outside a tool call, and after a crash it may run "
            "again: %s.",
            ", ".join(sorted(found)),
        )

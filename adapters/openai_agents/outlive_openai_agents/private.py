"""Every use of a private name of the SDK, each with its reason.

`tests/test_private.py` fails when one of them moves.
"""

import contextlib
import copy
import dataclasses
import inspect
import types
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeAlias

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    Model,
    ModelRetryAdvice,
    ModelRetryAdviceRequest,
    ModelSettings,
    RunConfig,
    RunState,
    SQLiteSession,
    TResponseInputItem,
    Usage,
)
from agents.mcp.util import _mcp_invocation_tool, _MCPPolicyInvoker
from agents.memory.session import _CompactionSnapshot
from agents.run_internal.model_retry import apply_retry_attempt_usage
from agents.run_state import _saved_run_states
from agents.tool import (
    _DEFAULT_FAILURE_HANDLED_ATTR,
    _FailureHandlingFunctionToolInvoker,
    _invoke_function_tool_with_metadata,
)
from agents.tool_context import ToolContext
from agents.usage import (
    _attach_normalized_usage,
    _requests_for_response_without_usage,
    _response_usage_to_usage,
    _usage_delta,
)
from agents.util._approvals import evaluate_function_tool_approval

from outlive.history.transcripts import Transcript

Invoke: TypeAlias = Callable[[ToolContext[Any], str], Awaitable[Any]]


class SessionHooks(SQLiteSession):
    """What the SDK's runner and wrappers ask of its own sessions, beyond the public protocol.

    It descends from `SQLiteSession`, and keeps only its `pop_item`, because `EncryptedSession`
    checks its key before a pop for that class and method alone. On any other, one pop with a wrong
    key erases the whole history.
    """

    _transcript: Transcript

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if SessionHooks in cls.__bases__:
            # The runner trusts a reported window only from the method that is named here.
            cls._windowed_get_items = cls.get_items

    def _storable(self, items: list[TResponseInputItem]) -> list[object]:
        raise NotImplementedError

    def _report_window(self, limit: int | None) -> None:
        """Tell the runner that history was cut, so it drops outputs whose calls were cut off."""
        if (window := self._take_history_window()) is not None:
            window.limit = limit

    async def _pop_item_with_validation(
        self, validate: Callable[[TResponseInputItem], None] | None = None
    ) -> TResponseInputItem | None:
        item: TResponseInputItem | None = await self._transcript.pop.aio(validate)
        return item

    async def _atomic_replace_items(self, items: list[TResponseInputItem]) -> bool:
        """Without this, manual compaction clears and then adds, and a kill between loses all."""
        if self._is_customised():
            return False
        await self._transcript.replace.aio(self._storable(items))
        return True

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[TResponseInputItem], bool] | None = None
    ) -> _CompactionSnapshot | None:
        """Lets automatic compaction swap the newest items, unless another writer came between."""
        if self._is_customised():
            return None
        tail = await self._transcript.tail.aio(limit)

        async def replace_suffix(start: int, items: list[TResponseInputItem]) -> bool:
            return await self._transcript.replace_tail.aio(
                tail, start, self._storable(items), expired=prune_prefix
            )

        return _CompactionSnapshot(tail.values, tail.complete, replace_suffix)

    def _is_customised(self) -> bool:
        """Whether a subclass filters or transforms items, which compaction must not go round."""
        own = next(cls for cls in type(self).__mro__ if SessionHooks in cls.__bases__)
        names = "get_items", "add_items", "clear_session"
        return any(getattr(type(self), name) is not getattr(own, name) for name in names)


def context_of(state: RunState[Any, Any]) -> object:
    """The application's context. No public name gives it, and `to_json` drops a mapping's type."""
    return None if state._context is None else state._context.context


def snapshot_without_context(state: RunState[Any, Any]) -> dict[str, Any]:
    """`to_json` with the context left blank, also in the nested runs of agents used as tools.

    A blank serializer is not enough: the SDK copies a mapping into each run without asking it.
    """
    snapshot = state.to_json(context_serializer=lambda _: {}, strict_context=True)
    for saved in _saved_run_states(snapshot):
        saved["context"]["context"] = {}
    return snapshot


class ModelWrapper(Model):
    """Passes on what the runner asks of a model besides its replies, some of it privately."""

    def __init__(self, wrapped: Model) -> None:
        self.wrapped = wrapped

    def get_default_model_settings(self) -> ModelSettings | None:
        return self.wrapped.get_default_model_settings()

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self.wrapped.get_retry_advice(request)

    async def close(self) -> None:
        await self.wrapped.close()

    def _get_request_settings(self, settings: ModelSettings, **request: Any) -> ModelSettings:
        return self.wrapped._get_request_settings(settings, **request)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self.wrapped._cleanup_on_run_end(owner)

    def _supports_default_prompt_cache_key(self) -> bool:
        supports = getattr(self.wrapped, "_supports_default_prompt_cache_key", None)
        return bool(supports and supports())


def usage_of(response: Any) -> Usage:
    """What the runner counts for a streamed response, on which a model notes more than tokens."""
    if response.usage:
        return _response_usage_to_usage(response.usage)
    return Usage(requests=_requests_for_response_without_usage(response))


def attach_usage(streamed: object, usage: Usage) -> None:
    """The reverse of `usage_of`."""
    _attach_normalized_usage(streamed, usage)


def usage_between(before: Usage, after: Usage) -> Usage:
    added = _usage_delta(before, after)
    added.request_usage_entries = after.request_usage_entries[len(before.request_usage_entries) :]
    return added


def usage_of_failure(error: BaseException) -> Usage | None:
    """A request that failed may still have been billed."""
    return getattr(error, "_terminal_usage", None)


def with_retries(usage: Usage, failures: Sequence[Usage | None]) -> Usage:
    """As the runner counts a reply that came after these failed requests."""
    billed = {number: each for number, each in enumerate(failures, 1) if each is not None}
    return apply_retry_attempt_usage(copy.deepcopy(usage), len(failures), billed)


def _failure_handler(tool: FunctionTool) -> _FailureHandlingFunctionToolInvoker | None:
    invoker: object = tool.on_invoke_tool
    while isinstance(invoker, _MCPPolicyInvoker):
        invoker = invoker._invoke
    return invoker if isinstance(invoker, _FailureHandlingFunctionToolInvoker) else None


def body_of(tool: FunctionTool) -> Invoke | None:
    """The tool beneath the SDK's handler, which turns every exception into one generic text."""
    handler = _failure_handler(tool)
    return None if handler is None else handler._invoke_tool_impl


def set_body(copied: FunctionTool, body: Invoke) -> None:
    """A tool's copy has a handler of its own, so the original is left as it is."""
    if (handler := _failure_handler(copied)) is None:
        copied.on_invoke_tool = body
    else:
        handler._invoke_tool_impl = body


async def invoke(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> dict[str, Any]:
    """A call's output, with the two things that the SDK notes on its context beside it."""
    done = await _invoke_function_tool_with_metadata(
        function_tool=tool, context=context, arguments=arguments
    )
    noted = {"failed": done.is_sdk_generated_error, "custom_data": context._custom_data}
    return {"output": done.output} | {name: value for name, value in noted.items() if value}


def deliver(context: ToolContext[Any], result: dict[str, Any]) -> Any:
    """The reverse of `invoke`. A failure's text is not held to the tool's output schema."""
    setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, result.get("failed", False))
    context._custom_data = result.get("custom_data")
    return result["output"]


async def needs_approval(tool: FunctionTool, context: ToolContext[Any]) -> bool:
    """The SDK's own rule, which also asks whenever validation would change the arguments."""
    verdict = await evaluate_function_tool_approval(
        tool, context, context.tool_arguments, context.tool_call_id
    )
    return verdict.outcome == "require_approval"


def handoff_target(handoff: Handoff[Any, Any]) -> Agent[Any] | None:
    """No public name gives it without running `on_handoff`."""
    target = None if handoff._agent_ref is None else handoff._agent_ref()
    return target if isinstance(target, Agent) else None


def has_callback(handoff: Handoff[Any, Any]) -> bool:
    """False if `handoff()` made it without `on_handoff`, which it keeps in a closure."""
    made = next(iter(getattr(handoff.on_invoke_handoff, "args", ())), None)
    given = inspect.getclosurevars(made).nonlocals if inspect.isfunction(made) else {}
    return given.get("on_handoff", True) is not None


def set_handoff_target(copied: Handoff[Any, Any], target: Agent[Any]) -> None:
    copied._agent_ref = weakref.ref(target)


class AgentTool:
    """What `Agent.as_tool` was given. It keeps all of that in a closure."""

    def __init__(self, tool: FunctionTool) -> None:
        self._body: Any = inspect.unwrap(body_of(tool))  # type: ignore[arg-type]
        self._cells = dict(
            zip(self._body.__code__.co_freevars, self._body.__closure__, strict=True)
        )
        self.agent: Agent[Any] = self.given("self")

    @classmethod
    def of(cls, tool: FunctionTool) -> "AgentTool | None":
        return cls(tool) if tool._is_agent_tool and body_of(tool) is not None else None

    def given(self, name: str) -> Any:
        return self._cells[name].cell_contents

    def body(
        self, agent: Agent[Any], hooks: object, configure: Callable[[RunConfig], RunConfig]
    ) -> Invoke:
        """The same tool with another agent and hooks, whose run config goes through `configure`."""
        resolve = self.given("resolve_run_config")
        cells = self._cells | {
            "self": types.CellType(agent),
            "hooks": types.CellType(hooks),
            "resolve_run_config": types.CellType(lambda parent: configure(resolve(parent))),
        }
        code, scope = self._body.__code__, self._body.__globals__
        return types.FunctionType(code, scope, closure=tuple(cells.values()))


def mcp_source(tool: FunctionTool) -> tuple[Any, Any] | None:
    """The server and the definition that an MCP tool was made from."""
    source: Any = tool._mcp_server_ref
    return None if source is None else source.resolve()


@contextlib.contextmanager
def mcp_call_to(server: Any) -> Iterator[None]:
    """A server checks that an approved tool has not changed only for a call that names it."""
    call = _mcp_invocation_tool.get()
    token = _mcp_invocation_tool.set(call and dataclasses.replace(call, server=server))
    try:
        yield
    finally:
        _mcp_invocation_tool.reset(token)

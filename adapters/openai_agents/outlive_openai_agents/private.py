"""Every use of a private name of the SDK, each with its reason.

`needs.py` lists them for the check that `durable` makes, and `tests/test_private.py` tries them.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

from agents import (
    Agent,
    ApplyPatchOperation,
    ApplyPatchResult,
    ApplyPatchTool,
    FunctionTool,
    Handoff,
    Model,
    ModelResponse,
    ModelRetryAdvice,
    ModelRetryAdviceRequest,
    ModelSettings,
    RunConfig,
    RunContextWrapper,
    RunState,
    ShellActionRequest,
    SQLiteSession,
    TResponseInputItem,
    Usage,
)
from agents.run_internal import run_loop, tool_actions, tool_planning, turn_resolution
from agents.sandbox import runtime
from agents.tool_context import ToolContext

from outlive.history.transcripts import Transcript
from outlive_openai_agents import needs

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
            # Or compaction reads history again after each append. It asks the very class.
            cls._preserves_history_on_append = True

    def _storable(self, items: list[TResponseInputItem]) -> list[object]:
        raise NotImplementedError

    def _report_window(self, limit: int | None) -> None:
        """Tell the runner that history was cut, so it drops outputs whose calls were cut off."""
        take = getattr(self, "_take_history_window", None)  # since 0.27
        if take is not None and (window := take()) is not None:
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
    ) -> Any:
        """Lets automatic compaction swap the newest items, unless another writer came between."""
        if self._is_customised():
            return None
        tail = await self._transcript.tail.aio(limit)

        async def replace_suffix(start: int, items: list[TResponseInputItem]) -> bool:
            return await self._transcript.replace_tail.aio(
                tail, start, self._storable(items), expired=prune_prefix
            )

        return needs.CompactionSnapshot(tail.values, tail.complete, replace_suffix)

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
    _blank_contexts(snapshot)
    return snapshot


def _blank_contexts(part: object) -> None:
    if isinstance(part, dict):
        if "$schemaVersion" in part and isinstance(part.get("context"), dict):
            part["context"]["context"] = {}
        part = list(part.values())
    for inner in part if isinstance(part, list) else ():
        _blank_contexts(inner)


class ModelWrapper(Model):
    """Passes on what the runner asks of a model besides its replies, some of it privately."""

    def __init__(self, wrapped: Model) -> None:
        self.wrapped = wrapped

    @property
    def model(self) -> Any:
        """By this name a sandbox agent chooses when to compact."""
        return self.wrapped.model  # type: ignore[attr-defined]

    def get_default_model_settings(self) -> ModelSettings | None:
        return self.wrapped.get_default_model_settings()

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self.wrapped.get_retry_advice(request)

    def get_live_input_mode(self) -> Literal["steer", "queue", "defer"]:
        return self.wrapped.get_live_input_mode()

    async def close(self) -> None:
        await self.wrapped.close()

    def _get_request_settings(self, settings: ModelSettings, **request: Any) -> ModelSettings:
        return self.wrapped._get_request_settings(settings, **request)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self.wrapped._cleanup_on_run_end(owner)

    def _supports_default_prompt_cache_key(self) -> bool:
        supports = getattr(self.wrapped, "_supports_default_prompt_cache_key", None)
        return bool(supports and supports())


def wrap_models(wrap: Callable[[Model, Agent[Any], RunConfig], Model]) -> None:
    """Of every runner in the process. Nothing public reaches the model of an agent unasked."""
    stock = vars(run_loop)["get_model"]

    @functools.wraps(stock)
    def get_model(agent: Agent[Any], run_config: RunConfig) -> Model:
        return wrap(stock(agent, run_config), agent, run_config)

    vars(run_loop)["get_model"] = get_model


def make_reply(
    output: list[Any], usage: Usage, id: str | None, end_turn: bool | None
) -> ModelResponse:
    """Without validation. The SDK keeps a provider's configuration updates apart from the rest."""
    if needs.HAS_TURN_DECISIONS:
        return ModelResponse._from_provider_output(
            output=output,
            usage=usage,
            response_id=id,
            end_turn=end_turn,
            restored_program_output=True,
        )
    reply = ModelResponse([], usage, id)
    reply.output = output
    return reply


def output_of(reply: ModelResponse) -> Sequence[Any]:
    """The reverse of `make_reply`."""
    return reply._ordered_output() if needs.HAS_TURN_DECISIONS else reply.output


def decision_on(event: object) -> Any:
    """A model's note on its stream's last event: `end_turn`, `checkpoint_reason`, `rejected`."""
    return getattr(event, "_agents_control", None)


def usage_of(response: Any) -> Usage:
    """What the runner counts for a streamed response, on which a model notes more than tokens."""
    if response.usage:
        usage: Usage = needs.response_usage_to_usage(response.usage)
        return usage
    return Usage(requests=needs.requests_without_usage(response))


def attach_usage(streamed: object, usage: Usage) -> None:
    """The reverse of `usage_of`."""
    needs.attach_normalized_usage(streamed, usage)


def usage_of_failure(error: BaseException) -> Usage | None:
    """A request that failed may still have been billed."""
    return getattr(error, "_terminal_usage", None)


def with_retries(usage: Usage, failures: Sequence[Usage | None]) -> Usage:
    """As the runner counts a reply that came after these failed requests."""
    billed = {number: each for number, each in enumerate(failures, 1) if each is not None}
    total: Usage = needs.apply_retry_attempt_usage(copy.deepcopy(usage), len(failures), billed)
    return total


def _failure_handler(tool: FunctionTool) -> Any:
    invoker: Any = tool.on_invoke_tool
    while needs.KEEPS_MCP_SOURCE and isinstance(invoker, needs.McpPolicyInvoker):
        invoker = invoker._invoke
    return invoker if isinstance(invoker, needs.FailureHandler) else None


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
    done = await needs.invoke_with_metadata(
        function_tool=tool, context=context, arguments=arguments
    )
    noted = {"failed": done.is_sdk_generated_error, "custom_data": context._custom_data}
    return {"output": done.output} | {name: value for name, value in noted.items() if value}


def deliver(context: ToolContext[Any], result: dict[str, Any]) -> Any:
    """The reverse of `invoke`. A failure's text is not held to the tool's output schema."""
    setattr(context, needs.FAILURE_HANDLED, result.get("failed", False))
    context._custom_data = result.get("custom_data")
    return result["output"]


async def needs_approval(tool: FunctionTool, context: ToolContext[Any]) -> bool:
    """The SDK's own rule, which also asks whenever validation would change the arguments."""
    verdict = await needs.evaluate_approval(
        tool, context, context.tool_arguments, context.tool_call_id
    )
    return bool(verdict.outcome == "require_approval")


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

        def invoke(context: ToolContext[Any], arguments: str) -> Any:
            parents: Any = context.run_config
            if "resolve_run_config" in self._cells:
                config = configure(self.given("resolve_run_config")(parents))
            else:  # before 0.27
                config = configure(self.given("run_config") or parents)
            ours = {"self": agent, "hooks": hooks, "run_config": config}
            ours["resolve_run_config"] = lambda parent: config
            cells = (types.CellType(ours[n]) if n in ours else c for n, c in self._cells.items())
            code, scope = self._body.__code__, self._body.__globals__
            return types.FunctionType(code, scope, closure=tuple(cells))(context, arguments)

        return invoke


def is_mcp(tool: FunctionTool) -> bool:
    return tool._mcp_tool_binding is not None


def mcp_source(tool: FunctionTool) -> tuple[Any, Any] | None:
    """The server and the definition that an MCP tool was made from."""
    if needs.KEEPS_MCP_SOURCE:
        source: Any = tool._mcp_server_ref
        return None if source is None else source.resolve()
    body = body_of(tool) if is_mcp(tool) else None
    held = inspect.getclosurevars(body).nonlocals if inspect.isfunction(body) else {}
    return (held["server"], held["tool"]) if {"server", "tool"} <= held.keys() else None


@contextlib.contextmanager
def mcp_call_to(server: Any) -> Iterator[None]:
    """A server checks that an approved tool has not changed only for a call that names it."""
    if not needs.KEEPS_MCP_SOURCE:
        yield
        return
    call = needs.mcp_invocation.get()
    token = needs.mcp_invocation.set(call and dataclasses.replace(call, server=server))
    try:
        yield
    finally:
        needs.mcp_invocation.reset(token)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """For every runner in the process. `around` gets the SDK's function before its arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_local_calls(around: Callable[..., Awaitable[list[Any]]]) -> None:
    """Around each call of a shell, an editor, a computer or a custom tool, from its approval on."""

    async def execute_all(slot: str, listed: str, stock: Any, **given: Any) -> list[Any]:
        def execute(planned: Any) -> Any:
            return stock(**given | {listed: [planned]})

        about = slot, given["public_agent"], given["context_wrapper"], execute
        items, failure = [], given.get("sibling_category_failure")
        for planned in given[listed]:
            if failure is None or not failure.is_set():
                items += await around(planned, *about)
        return items

    for name, (slot, listed) in needs.LOCAL_CALLS.items():
        _wrap(tool_planning, name, functools.partial(execute_all, slot, listed))


def wrap_computer_actions(around: Callable[..., Awaitable[str]]) -> None:
    """Around a call's actions and its screenshot. The driver itself sees only single actions."""

    def capture(stock: Any, computer: Any, tool_call: Any) -> Awaitable[str]:
        return around(tool_call, functools.partial(stock, computer))

    _wrap(tool_actions.ComputerAction, "_execute_action_and_capture", capture)


def wrap_plans(is_serial: Callable[[Agent[Any]], bool]) -> None:
    """The public limit on concurrency leaves the other kinds of tools running beside functions."""

    def execute(stock: Any, **given: Any) -> Any:
        has_local = any(getattr(given["plan"], kind) for kind in needs.PLANNED.split())
        if has_local and is_serial(given["bindings"].public_agent):
            given["parallel"] = False
        return stock(**given)

    _wrap(turn_resolution, "_execute_tool_plan", execute)


def shell_action(call: Any) -> ShellActionRequest:
    """As the executor will get it. Raises `ModelBehaviorError`, as does `patch_operations`."""
    action: ShellActionRequest = needs.coerce_shell_call(call).action
    return action


def patch_operations(call: Any, context: RunContextWrapper[Any]) -> list[ApplyPatchOperation]:
    return list(needs.coerce_patch_operations(call, context_wrapper=context))


def patch_result(returned: Any) -> ApplyPatchResult | None:
    result: ApplyPatchResult | None = needs.normalize_patch_result(returned)
    return result


def is_patch_name(name: str, tool: ApplyPatchTool) -> bool:
    return bool(needs.is_patch_name(name, tool))


def as_patch_call(call: Any) -> Any:
    """What the runner keeps in history for a patch that came as another kind of call."""
    return needs.normalize_patch_call(call)


async def says_yes(needs_approval: Any, *args: Any) -> bool:
    """The SDK's reading of a local tool's `needs_approval`, which refuses what is no rule."""
    return bool(await needs.evaluate_approval_setting(needs_approval, *args))


def wrap_sandboxes(around: Callable[..., Awaitable[Any]]) -> None:
    """Around the making of an agent's session. What `around` returns starts it and takes it down.

    A wrapped client would not do: the runner stops and shuts down a session without asking that.
    """

    async def create(stock: Any, manager: Any, **given: Any) -> Any:
        own = manager._sandbox_config

        async def acquire(config: Any) -> Any:
            manager._sandbox_config = config
            try:
                return await stock(manager, **given)
            finally:
                manager._sandbox_config = own

        return await around(given["agent"], own, acquire)

    def prepare(stock: Any, **given: Any) -> Any:
        clone = stock(**given)
        vars(given["agent"]).get(_ON_PREPARED, id)(clone)
        return clone

    _wrap(needs.SandboxManager, "_create_resources", create)
    _wrap(runtime, "prepare_sandbox_agent", prepare)


_ON_PREPARED = "outlive_on_prepared"


def on_prepared(agent: Agent[Any], wire: Callable[[Agent[Any]], None]) -> None:
    """The runner asks a clone of a sandbox agent for its tools, and not the agent."""
    vars(agent)[_ON_PREPARED] = wire


class _NeverBusy:
    lock = contextlib.nullcontext()
    active_runs = property(lambda self: 0, lambda self, count: None)


def share_between_runs(agent: Agent[Any]) -> None:
    """The SDK lets one run at a time have a sandbox agent, though each works with its own clone."""
    vars(agent)["_sandbox_concurrency_guard"] = _NeverBusy()


def _backend(session: Any) -> Any:
    return getattr(session, "_inner", session)


def is_preserved(session: Any) -> bool:
    """Whether `resume` found the sandbox. If it did not, it has made an empty one in silence."""
    return bool(_backend(session)._workspace_state_preserved_on_start())


def set_preserved(session: Any) -> None:
    """Or a local session would write its manifest's files again when it starts."""
    _backend(session)._set_start_state_preserved(True)


def set_started(resources: Any) -> None:
    resources._started = True


def has_stop_hooks(session: Any) -> bool:
    return bool(session._pre_stop_hooks or _backend(session)._pre_stop_hooks)


async def close_dependencies(session: Any) -> None:
    """The public `aclose` would shut the sandbox down too."""
    await session._aclose_dependencies()

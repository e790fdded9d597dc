"""What a run waits for and records as its tasks, tools and model calls start and end."""

import functools
import warnings
from collections.abc import Callable
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
from langgraph.constants import TAG_HIDDEN
from langgraph.prebuilt.tool_node import ToolInvocationError

from outlive import CurrentRun, StepKind
from outlive.adapter import Attempt, Flow, Halt, ModelUsage, flow
from outlive_langgraph import guarding, private
from outlive_langgraph.checkpoints import config_for
from outlive_langgraph.places import Scope, Scopes, Task, current_scope, locate
from outlive_langgraph.run_history import Entry, RunSaver, Until


def _hook(method: Callable[..., Flow[None]]) -> Any:
    """A callback that is async for async code and blocks for sync code. One run has both."""

    def form(self: object) -> Callable[..., Any]:
        async def awaited(*args: Any, **kwargs: Any) -> None:
            await flow.arun(method(self, *args, **kwargs))

        def blocking(*args: Any, **kwargs: Any) -> None:
            flow.run(method(self, *args, **kwargs))

        return awaited if private.is_awaited() else blocking

    return property(functools.wraps(method)(form))


class _ForTheModel(ToolInvocationError):
    """The one error that a `ToolNode` passes on in its own words by default."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.message = message


def tool_entry(name: str, tool: str, result: Any) -> Entry:
    text = result.text if isinstance(result, ToolMessage) else None
    return Entry(f"tool {name}", StepKind.TOOL, tool, None if text is None else str(text))


class Recorder(GraphCallbackHandler):
    """A run's one callback handler. LangChain does not keep two in their order."""

    run_inline = True
    raise_error = True

    def __init__(self, attempt: Attempt, saver: RunSaver, scopes: Scopes) -> None:
        self._attempt, self._saver, self._scopes = attempt, saver, scopes
        self._models: dict[UUID, tuple[Task | None, str]] = {}
        self._running: set[Task] = set()
        self.interrupted = False

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        self.interrupted = self.interrupted or current_scope() is None

    @_hook
    def on_chain_start(self, _: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> Flow[None]:
        self._scopes.chain_starts(run_id, inputs)
        if (scope := self._scopes.tasks.get(run_id)) is None:
            return
        task = scope.task
        handles_halt = isinstance(private.error_to_handle(task.config), Halt)
        if self._attempt.halts.lost or self._attempt.halts.fault or handles_halt:
            raise Halt
        self._running.add(task)
        task.ended.add_done_callback(lambda _: self._running.discard(task))
        try:
            if task.checkpointed:
                yield Until(self._saver.stored(task.checkpoint_id))
        except BaseException:
            task.ended.set_result(None)
            raise

    @_hook
    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> Flow[None]:
        if (scope := self._scopes.tasks.pop(run_id, None)) is None:
            return
        task, saver = scope.task, self._saver
        if not task.checkpointed:
            return task.ended.set_result(None)
        # A finished task is progress, which keeps a long graph from counting as a crash loop.
        hidden = TAG_HIDDEN in task.config.get("tags", ())
        if not (hidden or task.tool_calls or saver.has_entries(task.id)):
            saver.journal(task.id, Entry(f"task {task.id}", StepKind.STEP, task.name))
        try:
            if private.is_functional(task.config):
                address = config_for(self._attempt.thread, task.namespace, task.checkpoint_id)
                address["configurable"]["user_id"] = self._attempt.user
                yield from saver.store_result(address, task.id, outputs)
            elif flow.on_event_loop():
                return saver.on_writes(task.id, task.ended)
        except BaseException:
            task.ended.set_result(None)
            raise
        return task.ended.set_result(None)

    @_hook
    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> Flow[None]:
        if (scope := self._scopes.tasks.pop(run_id, None)) is None:
            return
        task = scope.task
        task.ended.set_result(None)
        if isinstance(error, Halt):
            # LangGraph would cancel the step's other tasks, with their replies and questions.
            for other in list(self._running):
                if (other.checkpoint_id, other.parent) == (task.checkpoint_id, task.parent):
                    yield Until(other.ended)

    def on_tool_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        about = map(kwargs.get, ("metadata", "inputs", "tool_call_id"))
        self._scopes.tool_starts(run_id, *about)
        # A sibling's pause stops nothing here, so that a person sees a step's questions at once.
        if not self._attempt.halts.pauses:
            self._attempt.proceed()

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        scope, _ = self._scopes.tools.pop(run_id, (None, False))
        if scope is not None and not scope.task.tool_calls:
            entry = tool_entry(scope.place.name, scope.tool or "", output)
            self._saver.journal(_committer(scope.task), entry)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        scope, bare = self._scopes.tools.pop(run_id, (None, False))
        if scope is not None and bare and isinstance(error, guarding.TOLD):
            raise _ForTheModel(str(error)) from error

    @_hook
    def on_chat_model_start(
        self, *args: Any, run_id: UUID, metadata: dict[str, Any] | None = None, **kwargs: Any
    ) -> Flow[None]:
        self._attempt.proceed()
        _warn_of_provider_tools(kwargs.get("invocation_params") or {})
        scope, about = current_scope(), metadata or {}
        # The reply to a step or an effect is kept by that, whatever becomes of the task.
        task = scope.task if scope is not None and locate() is scope.place else None
        self._models[run_id] = task, about.get("ls_model_name") or about.get("ls_provider", "model")
        prompts = private.starting_prompts() if scope is not None and scope.tool is None else []
        if prompts and (briefing := (yield from CurrentRun(self._attempt).plan.briefing.flow())):
            for prompt in prompts:
                others = (at for at, m in enumerate(prompt) if not isinstance(m, SystemMessage))
                prompt.insert(next(others, len(prompt)), SystemMessage(briefing))

    @_hook
    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> Flow[None]:
        if run_id not in self._models:
            return
        task, model = self._models.pop(run_id)
        replies = (getattr(one, "message", None) for many in response.generations for one in many)
        reply = next((m for m in replies if isinstance(m, AIMessage)), AIMessage(""))
        used: Any = reply.usage_metadata or {}
        model = reply.response_metadata.get("model_name") or model
        entry = Entry(
            f"model {run_id}",
            StepKind.MODEL,
            model,
            {"text": str(reply.text), "tool_calls": reply.tool_calls},
            ModelUsage(model, used.get("input_tokens", 0), used.get("output_tokens", 0)),
        )
        if task is None:
            yield from entry.record(self._attempt)
        else:
            self._saver.journal(_committer(task), entry)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._models.pop(run_id, None)


def _committer(task: Task) -> str:
    """The nearest task whose writes are stored."""
    parent: Scope | None = task.parent
    return task.id if task.checkpointed or parent is None else _committer(parent.task)


def _warn_of_provider_tools(parameters: dict[str, Any]) -> None:
    for tool in parameters.get("tools") or ():
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind not in (None, "function", "custom", "object", "namespace"):
            warnings.warn(
                f"The model's provider runs the tool {kind!r}, so Outlive cannot guard it: after "
                "a crash in a model call it may run again.",
                stacklevel=1,
            )

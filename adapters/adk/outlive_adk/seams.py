"""Where ADK has no public seam: around a node, its child, each callback, and a request's contents.

No plugin is told of a node, none can stand in for a callback that returns None, and none can choose
the events that a request is made from. So six of ADK's private functions are wrapped, once in a
process. Outside a run they only call ADK's own.
`needs.py` checks that each is there, and `probe.py` that ADK still calls it.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import AsyncGenerator, Callable
from types import SimpleNamespace
from typing import Any

from google.adk.agents import Context, InvocationContext
from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin, PluginManager

from outlive_adk import needs
from outlive_adk.metering import meter_models
from outlive_adk.pending_changes import OwnPlugin, has_callback
from outlive_adk.places import RunHalted
from outlive_adk.recording import current_recorder

called: set[str] = set()
"""The wrapped functions that ADK has been seen to call."""


@functools.cache
def open_seams() -> None:
    meter_models()
    for owner, name, wrapper in WRAPPED:
        stock = getattr(owner, name)
        setattr(owner, name, functools.wraps(stock)(wrapper(_noting(name, stock))))


def _noting(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        called.add(name)
        return stock(*args, **kwargs)

    return call


def _around_a_node(stock: Callable[..., Any]) -> Callable[..., Any]:
    async def execute(runner: Any, ctx: Context, *args: Any, **kwargs: Any) -> None:
        recorder, work = current_recorder(), functools.partial(stock, runner, ctx, *args, **kwargs)
        await (recorder.nodes.run(ctx, work) if recorder else work())

    return execute


def _around_a_child(stock: Callable[..., Any]) -> Callable[..., Any]:
    async def step(scheduler: Any, ctx: Context, node: Any, node_input: Any, **how: Any) -> Any:
        def under(run_id: str | None) -> Any:
            return stock(scheduler, ctx, node, node_input, **how | {"run_id": run_id})

        recorder, run_id = current_recorder(), how.get("run_id")
        if recorder is None or not scheduler._enable_replay:
            return await under(run_id)
        name = how.get("node_name") or node.name
        return await recorder.nodes.schedule(ctx, name, node_input, run_id, under)

    return step


def _around_the_contents(stock: Callable[..., Any]) -> Callable[..., Any]:
    async def build(
        processor: Any, invocation_context: InvocationContext, llm_request: LlmRequest
    ) -> AsyncGenerator[Any, None]:
        if (recorder := current_recorder()) is not None:
            invocation_context = await recorder.replies.withholding(invocation_context, llm_request)
        async with contextlib.aclosing(stock(processor, invocation_context, llm_request)) as events:
            async for event in events:
                yield event

    return build


def _around_an_agents_callback(stock: Callable[..., Any]) -> Callable[..., Any]:
    def invoke(callback: Callable[..., Any], /, *args: Any, **given: Any) -> Any:
        recorder = current_recorder()
        context = given.get("callback_context") or given.get("tool_context")
        if not (recorder and context and context.callback_info) or _is_ours(callback):
            return stock(callback, *args, **given)

        async def work() -> Any:
            result = stock(callback, *args, **given)
            return await result if inspect.isawaitable(result) else result

        return recorder.callbacks.run(context.callback_info.type.value, None, given, work)

    return invoke


def _is_ours(callback: object) -> bool:
    return isinstance(getattr(callback, "__self__", None), OwnPlugin)


def _around_a_plugins_callback(stock: Callable[..., Any]) -> Callable[..., Any]:
    async def run(manager: PluginManager, callback_name: str, **given: Any) -> Any:
        # A host's run begins in the middle of the list.
        if current_recorder() or any(isinstance(one, OwnPlugin) for one in manager.plugins):
            manager = copy.copy(manager)
            manager.plugins = [_recorded(one, callback_name) for one in manager.plugins]
        try:
            verdict = await stock(manager, callback_name, **given)
        except RuntimeError as error:
            if isinstance(error.__cause__, RunHalted):
                raise error.__cause__ from None
            raise
        if callback_name == "on_event_callback" and (recorder := current_recorder()):
            event = given["event"]
            if verdict is not None and "content" in verdict.model_fields_set:
                event = event.model_copy(update={"content": verdict.content})
            await recorder.speaker.tell(given["invocation_context"], event)
        return verdict

    return run


def _recorded(plugin: BasePlugin, name: str) -> Any:
    if not has_callback(plugin, name):
        return plugin
    method = getattr(plugin, name)

    async def callback(**given: Any) -> Any:
        if (recorder := current_recorder()) is None:
            return await method(**given)
        kind, work = name.removesuffix("_callback"), functools.partial(method, **given)
        return await recorder.callbacks.run(kind, plugin, given, work)

    return SimpleNamespace(name=plugin.name, **{name: callback})


WRAPPED: list[tuple[object, str, Callable[[Any], Any]]] = [
    (needs.NodeRunner, "_execute_node", _around_a_node),
    (needs.Scheduler, "_execute_step", _around_a_child),
    (needs.ContentsProcessor, "run_async", _around_the_contents),
    (needs.callback_pipeline, "_invoke_callback", _around_an_agents_callback),
    (PluginManager, "_run_callbacks", _around_a_plugins_callback),
    (PluginManager, "_run_notification_callbacks", _around_a_plugins_callback),
]

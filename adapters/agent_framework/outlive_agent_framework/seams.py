"""Outlive's hooks around the framework's own methods, for the whole process.

Middleware reaches only the agent that it is given to. It does not reach an agent that a tool or a
workflow runs, a client that middleware falls back to, or the one with which compaction summarises.
Outside a durable run each wrapper only calls the method.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from agent_framework import (
    AgentMiddlewareLayer,
    BaseChatClient,
    FunctionInvocationContext,
    FunctionInvocationLayer,
    FunctionTool,
)
from agent_framework.exceptions import ToolExecutionException

from outlive.adapter import inside_effect
from outlive_agent_framework import guarding, places, private, probe, replies, wiring, withholding
from outlive_agent_framework.agent_runs import AgentRun
from outlive_agent_framework.loops import Loop

Method = Callable[..., Any]


def install() -> None:
    """Raises `ConfigurationError` on a release of the framework whose seams have moved."""
    _wrap_all()
    private.SEAMS.check(probe.program)


@functools.cache
def _wrap_all() -> None:
    for cls, name, wrap in (
        (AgentMiddlewareLayer, "run", _run),
        (FunctionInvocationLayer, "get_response", _loop),
        (BaseChatClient, "get_response", _request),
        (FunctionTool, "invoke", _invoke),
        (private.MCPTool, private.RECOVER, _recover),
        (private.COMPACTION, private.COMPACT, _compact),
    ):
        method = vars(cls).get(name)
        if method is not None and not hasattr(method, "is_outlives"):
            wrapper = functools.update_wrapper(wrap(method), method)
            vars(wrapper)["is_outlives"] = True
            setattr(cls, name, wrapper)


def _run(method: Method) -> Method:
    def run(self: Any, messages: Any = None, *, stream: bool = False, **given: Any) -> Any:
        if (recording := places.current()) is None or not wiring.is_recorded(self):
            return method(self, messages, stream=stream, **given)
        run = AgentRun(recording, method, self, messages, given)
        return run.stream() if stream else run.response()

    return run


def _loop(method: Method) -> Method:
    def get_response(self: Any, messages: Any, *, stream: bool = False, **given: Any) -> Any:
        if (recording := places.current()) is None:
            return method(self, messages, stream=stream, **given)
        loop = Loop(recording, method, self, messages, given)
        return loop.stream() if stream else loop.response()

    return get_response


def _request(method: Method) -> Method:
    def get_response(self: Any, *args: Any, **given: Any) -> Any:
        recording = places.current()
        return method(replies.recorded(recording, self) if recording else self, *args, **given)

    return get_response


def _invoke(method: Method) -> Method:
    """Middleware or a tool may invoke a tool itself, past the loop. That is guarded too."""

    async def invoke(self: FunctionTool, **given: Any) -> Any:
        recording = places.current()
        if recording is None or not guarding.needs_guard(recording.policies, self):
            return await method(self, **given)
        rest = {name: given.pop(name) for name in ("tool_call_id", "skip_parsing") if name in given}
        context = copy.copy(given.pop("context", None)) or FunctionInvocationContext(self, {})
        if (arguments := given.pop("arguments", None)) is not None or given:
            context.arguments = given if arguments is None else arguments
        context.function = self

        async def send() -> None:
            context.result = await method(
                self, arguments=context.arguments, context=context, **rest
            )

        raw = rest.get("skip_parsing", False)
        return await guarding.result_of(recording.policies, context, send, raw=raw)

    return invoke


def _compact(function: Method) -> Method:
    def compact(messages: Any, *, strategy: Any, **given: Any) -> Any:
        if (recording := places.current()) is not None:
            strategy = withholding.Heeding(strategy, recording)
        return function(messages, strategy=strategy, **given)

    return compact


def _recover(method: Method) -> Method:
    async def recover(self: Any, **given: Any) -> None:
        await method(self, **given)
        if inside_effect.get() and given["operation"] == private.RECOVERING_A_CALL:
            raise ToolExecutionException(
                "The connection to the MCP server was lost, and the call is not sent again."
            ) from given["inner_exception"]

    return recover

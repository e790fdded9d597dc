"""The plugin callbacks that put Outlive around models and tools, at both levels.

A plugin can only act before or after a call. So for each request it gives ADK stand-ins for the
model and the tools, and ADK's own order of callbacks, confirmation and error handling is kept.
"""

import contextlib
import contextvars
import copy
import functools
from collections.abc import Awaitable, Callable, Iterator
from types import SimpleNamespace
from typing import Any

from google.adk.agents import BaseAgent, Context, InvocationContext, LlmAgent
from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import PluginManager
from google.adk.sessions import Session
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow import BaseNode

from outlive import Caller, EffectError, UsageError
from outlive.adapter import Place, acting_for, at, current_attempt
from outlive_adk import private
from outlive_adk.guarding import ToolGuard
from outlive_adk.pending_changes import OwnPlugin
from outlive_adk.places import outer_call
from outlive_adk.recording import current_recorder
from outlive_adk.seams import open_seams

_STANDS_FOR = "outlive_stands_for"
_REPLY = "outlive_reply"


class Interceptor(OwnPlugin):
    def __init__(self, name: str, guard: ToolGuard) -> None:
        super().__init__(name)
        self._guard = guard
        open_seams()

    def _caller(self, session: Session) -> Caller:
        return Caller(tenant=self._guard.store.tenant, thread=session.id, user=session.user_id)

    async def before_agent_callback(self, *, agent: BaseAgent, callback_context: Context) -> None:
        if recorder := current_recorder():
            recorder.lanes.enter_agent(callback_context)
            recorder.replies.agent_starts(callback_context)

    async def on_agent_error_callback(
        self, *, agent: BaseAgent, callback_context: Context, error: Exception
    ) -> None:
        if recorder := current_recorder():
            await recorder.replies.agent_raised(callback_context)

    async def on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> Event | None:
        if recorder := current_recorder():
            # Or a replay would take it for an event that someone else added to the session.
            event.invocation_id = event.invocation_id or invocation_context.invocation_id
            await recorder.saw(event)
        return None

    async def before_model_callback(
        self, *, callback_context: Context, llm_request: LlmRequest
    ) -> None:
        await self._check_names(callback_context)
        invocation, recorder = private.invocation_of(callback_context), current_recorder()
        call: Callable[..., Awaitable[Any]] = self._call_outside_a_run
        if recorder is not None:
            agent: Any = vars(invocation.agent).get(_STANDS_FOR, invocation.agent)
            wanted = recorder.replies.next_reply(callback_context, llm_request)
            call = functools.partial(recorder.calls.call, wanted)

            async def model(context: Any) -> Any:
                invocation.agent = agent
                recorder.replies.count(wanted, invocation.run_config)
                real = await agent.canonical_model_async(context)
                reply = functools.partial(recorder.replies.reply, wanted, real)
                return SimpleNamespace(model=real.model, generate_content_async=reply)

            # A copy, since other runs share the agent. `model` puts the real one back.
            invocation.agent = agent.model_copy()
            vars(invocation.agent).update({"canonical_model_async": model, _STANDS_FOR: agent})
        own_pauses = recorder is not None and recorder.calls.own_pauses
        for name, tool in llm_request.tools_dict.items():
            llm_request.tools_dict[name] = stand_in = self._stand_in(tool, call, own_pauses)
            if recorder is not None:
                vars(stand_in)[_REPLY] = wanted

    def _stand_in(
        self, tool: BaseTool, call: Callable[..., Awaitable[Any]], own_pauses: bool
    ) -> BaseTool:
        async def run_async(*, args: dict[str, Any], tool_context: Context) -> Any:
            real = tool
            if isinstance(tool, AgentTool) and not tool.include_plugins:
                real = self._with_this_plugin_only(tool, tool_context)
            token = outer_call.set(outer_call.get() or tool_context)
            try:
                return await call(real, args, tool_context)
            finally:
                outer_call.reset(token)

        async def never(*_: object, **__: object) -> bool:
            return False

        stand_in = copy.copy(tool)
        vars(stand_in).update({"run_async": run_async, _STANDS_FOR: tool})
        if own_pauses:
            # `Calls` turns both into waits, so ADK must not end the invocation for them.
            vars(stand_in).update(check_require_confirmation=never, is_long_running=False)
        return stand_in

    def _with_this_plugin_only(self, tool: AgentTool, context: Context) -> AgentTool:
        """Its author has shut plugins out, but the tools inside it must still be guarded."""
        alone = {"plugin_manager": PluginManager([self])}
        private.set_invocation(context, private.invocation_of(context).model_copy(update=alone))
        tool = copy.copy(tool)
        tool.include_plugins = True
        return tool

    @contextlib.contextmanager
    def _acting(self, context: Context) -> Iterator[None]:
        if recorder := current_recorder():
            with at(recorder.lanes.place_of(context)):
                yield
        elif current_attempt() is not None:
            yield  # a runner inside another run's step, whose place and caller hold
        else:
            # An AgentTool's inner session is thrown away, so its effects count as the outer call's.
            outer = outer_call.get() or context
            known = context if outer.session is context.session else outer
            place = Place("tool", call_id=known.function_call_id)
            with acting_for(self._caller(outer.session)), at(place):
                yield

    async def _call_outside_a_run(
        self, tool: BaseTool, args: dict[str, Any], context: Context
    ) -> Any:
        try:
            with self._acting(context):
                return await self._guard.call(tool, args, context)
        except EffectError as error:
            return {"error": str(error)}

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context
    ) -> dict[str, Any] | None:
        """Covers the calls that follow no request: a workflow's, and those that ADK resumes."""
        if _STANDS_FOR in vars(tool):
            return None
        await self._check_names(tool_context)
        _for_this_task(self._acting(tool_context))
        if self._guard.policy(tool) is None:
            return None
        confirmation = tool_context.tool_confirmation
        if not (confirmation and confirmation.confirmed) and (
            await tool.check_require_confirmation(tool_args, tool_context)
        ):
            return None  # ADK asks or refuses, and does not call the tool
        result = await self._remaining_callbacks(tool, tool_args, tool_context)
        if result is None:
            try:
                result = await self._guard.call(tool, tool_args, tool_context)
            except EffectError as error:
                if tool_context.node is not None:
                    raise
                result = {"error": str(error)}
        if result is None:  # which would tell ADK to call the tool
            return {} if tool.is_long_running else {"result": None}
        return result  # type: ignore[no-any-return]

    async def _remaining_callbacks(
        self, tool: BaseTool, args: dict[str, Any], context: Context
    ) -> Any:
        """ADK skips them once a plugin gives a result, and they may forbid the call."""
        invocation = private.invocation_of(context)
        plugins = invocation.plugin_manager.plugins
        result = await PluginManager(plugins[plugins.index(self) + 1 :]).run_before_tool_callback(
            tool=tool, tool_args=args, tool_context=context
        )
        if result is None and context.node is None and isinstance(invocation.agent, LlmAgent):
            return await private.before_tool_callbacks(invocation.agent, tool, args, context)
        return result

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context, result: Any
    ) -> None:
        if (recorder := current_recorder()) and (reply := vars(tool).get(_REPLY)):
            await recorder.calls.answered(reply, reply.call(tool.name, tool_args, tool_context))

    async def on_tool_error_callback(
        self,
        *,
        tool: BaseTool,
        tool_args: dict[str, Any],
        tool_context: Context,
        error: BaseException,
    ) -> dict[str, Any] | None:
        # A workflow's next node would take the text for a result, so there the error stands.
        told = isinstance(error, EffectError) and tool_context.node is None
        return {"error": str(error)} if told else None

    async def _check_names(self, context: Context) -> None:
        if outer_call.get() is not None:
            return
        root: BaseNode | None = private.invocation_of(context).agent
        node = private.running_context()
        while node is not None:
            root, node = node.node or root, node.parent_ctx
        if root is None:
            return
        try:
            await self._guard.check_names(getattr(root, "root_agent", root), context)
        except UsageError as error:
            if recorder := current_recorder():
                recorder.attempt.stop(error)
            raise


def _for_this_task(scope: contextlib.AbstractContextManager[None]) -> None:
    """Keep what `scope` sets until the task ends. ADK gives each tool call a task."""

    def inside() -> contextvars.Context:
        with scope:
            return contextvars.copy_context()

    for variable, value in contextvars.copy_context().run(inside).items():
        variable.set(value)

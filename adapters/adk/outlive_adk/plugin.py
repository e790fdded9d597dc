"""`OutlivePlugin`: guarded tools under ADK's own runner, and runs under ADK's own servers."""

from collections.abc import Collection, Mapping

from google.adk.agents import InvocationContext
from google.adk.events import Event
from google.genai import types

from outlive import EffectPolicy
from outlive.adapter import LedgerLike, as_ledger, check_name, declare_tools, store_of
from outlive_adk import private
from outlive_adk.durable import check_seams
from outlive_adk.guarding import ToolGuard
from outlive_adk.hosting import Hosts
from outlive_adk.leftovers import close_open_calls, correct_aborted
from outlive_adk.places import outer_call
from outlive_adk.wiring import Interceptor


class OutlivePlugin(Interceptor):
    """Guards tools under ADK's own runner, and tells the model of calls that a crash left open.

    List it first in `App(plugins=...)`: ADK skips a plugin's callback when an earlier plugin has
    answered. `durable(app)` inherits its `effects`, `strict` and `read_only`.

    - Effects in tools know the session as `{run.thread}` and its user as `{run.user}`.
    - An unknown outcome or a conflict reaches the model as the tool's result.
    - After a kill inside a tool, the session's next message first answers the open call with what
      is known of it. A cancelled call gets that answer in place of ADK's "aborted".
    - Outside a run every effect needs an intent. That includes MCP tools without a read-only hint:
      give each a policy, or list it in `read_only`.

    Args:
        ledger: By default `$OUTLIVE_URL`, which is what `--extra_plugins` gets.
        effects: Policies by tool name, for tools that others wrote.
        strict: Guard every tool that is not in `read_only`.
        read_only: The names of tools that change nothing, and need no guard.
        runs: Register each invocation as a [run that a worker finishes][outlive_adk.hosting] after
            a crash. By default only under ADK's command line with an `outlive+` session URI.
        version: The version of those runs. The worker's `durable` must serve it.
        name: The plugin's name in ADK.
    """

    def __init__(
        self,
        ledger: LedgerLike = None,
        *,
        effects: Mapping[str, EffectPolicy] | None = None,
        strict: bool = False,
        read_only: Collection[str] = (),
        runs: bool | None = None,
        version: str = "1",
        name: str = "outlive",
    ) -> None:
        check_seams()
        self.ledger = as_ledger(ledger)
        policies = declare_tools(self.ledger, effects, strict=strict, read_only=read_only)
        super().__init__(name, ToolGuard(store_of(self.ledger), policies))
        self._hosts = Hosts(self.ledger, self._guard, runs, check_name(version, "version"))

    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: types.Content
    ) -> None:
        invocation, session = invocation_context, invocation_context.session
        if outer_call.get() is not None:
            return
        if (service := self._hosts.service_for(invocation)) is not None:
            await self._hosts.adopt(invocation, service, user_message)
        elif not any(part.function_response for part in user_message.parts or ()):
            store, caller = store_of(self.ledger), self._caller(session)
            await close_open_calls(store, caller, invocation.session_service, session)

    async def before_run_callback(
        self, *, invocation_context: InvocationContext
    ) -> types.Content | None:
        return await self._hosts.begin(invocation_context)

    async def on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> Event | None:
        invocation, session = invocation_context, invocation_context.session
        await super().on_event_callback(invocation_context=invocation, event=event)
        is_a_runs = await self._hosts.saw(invocation, event)
        if not is_a_runs and private.is_abort(event) and outer_call.get() is None:
            await correct_aborted(store_of(self.ledger), self._caller(session), event)
        return None

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        await self._hosts.end(invocation_context)

    async def on_run_error_callback(
        self, *, invocation_context: InvocationContext, error: Exception
    ) -> None:
        await self._hosts.end(invocation_context, error)

"""One attempt's model replies and tool calls: where each stands in the run, and its record."""

import asyncio
import contextlib
import contextvars
import itertools
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents import Context, InvocationContext
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.adk.tools import BaseTool
from google.adk.tools.tool_confirmation import ToolConfirmation

from outlive import EffectError, WaitKind, WaitStatus, background
from outlive.adapter import (
    Attempt,
    CurrentRun,
    Halt,
    ModelUsage,
    Place,
    StepKind,
    at,
    current_attempt,
    current_place,
)
from outlive.errors import OutliveError
from outlive.names import digest
from outlive_adk import encoding, pauses, private
from outlive_adk.guarding import ToolGuard
from outlive_adk.hooks import ActionsWatch, storable
from outlive_adk.replay import static_path


class RunHalted(OutliveError):
    """Ends a host's invocation whose run is waiting, or has another owner. A worker goes on."""


@dataclass(eq=False)
class _Call:
    """A tool call in flight."""

    name: str
    context: Context
    outer: "_Call | None"
    place: Place | None = None
    inner_state: dict[str, Any] = field(default_factory=dict)
    """What agents and nodes inside it wrote, in events of their own."""


_recorder: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar(
    "outlive_adk_recorder", default=None
)
_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar(
    "outlive_adk_call", default=None
)
_branch: contextvars.ContextVar[str] = contextvars.ContextVar("outlive_adk_branch", default="")


def current_recorder() -> "Recorder | None":
    recorder = _recorder.get()
    return recorder if recorder and recorder.attempt is current_attempt() else None


class Recorder:
    """Answers from the record what is in it, and records the rest.

    Args:
        own_pauses: Confirmations and long-running tools become waits. Otherwise they stay ADK's,
            for the client of a host to answer.
        in_host: The caller is not `durable`, so it must not be shown a `Halt`.
        expects_calls: Whether the transcript has further tool calls on a branch.
    """

    def __init__(
        self,
        attempt: Attempt,
        guard: ToolGuard,
        *,
        own_pauses: bool,
        in_host: bool = False,
        expects_calls: Callable[[str | None], bool] = lambda branch: False,
    ) -> None:
        self.attempt, self.own_pauses = attempt, own_pauses
        self._guard, self._in_host, self._expects_calls = guard, in_host, expects_calls
        self._counts: Counter[Hashable] = Counter()
        self._places: dict[Hashable, Place] = {}
        self._busy: set[object] = set()
        self._idle = asyncio.Event()
        self._sync_turn = asyncio.Lock()
        attempt.locate = self._locate

    @contextlib.contextmanager
    def bind(self, *, one_thread: bool) -> Iterator[None]:
        """Sync tools leave the event loop. By default they still take turns, as they do on it."""

        async def in_thread(fn: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
            def call() -> Any:
                with private.sync_calls_through(None):
                    return fn(**kwargs)

            async with self._step(), self._sync_turn if one_thread else contextlib.nullcontext():
                return await background.in_thread(call)

        tokens = _recorder.set(self), _call.set(None), _branch.set("")
        try:
            with private.sync_calls_through(in_thread):
                yield
        finally:
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]

    # Places

    def _next(self, *what: str) -> str:
        self._counts[what] += 1
        return digest(*what, self._counts[what]).hex()

    @staticmethod
    def _lane(path: str | None, branch: str | None) -> tuple[str, str, str]:
        """Things in one lane happen in one order, whatever runs beside them."""
        call = _call.get()
        if call is None:
            return "", path or "", branch or ""
        # A call that is answered from the record shifts the numbers of later calls' nodes.
        inside = (path or "").removeprefix(call.context.node_path)
        first, _, rest = inside.lstrip("/").partition("/")
        return call.name, f"{static_path(first)}/{rest}", branch or ""

    def enter_agent(self, context: Context) -> None:
        _branch.set(context.branch or "")

    def place_of(self, context: Context) -> Place:
        """The place of a node, or of a tool call that ADK itself has resumed."""
        if context not in self._places:
            lane = self._lane(context.node_path, None)
            if context.node is None:
                call_id = context.function_call_id or ""
                place = Place(self._next("resumed", *lane, call_id), call_id=call_id)
            else:
                outer = _call.get()
                call_id_outside = outer.place.call_id if outer and outer.place else None
                place = Place(digest("node", *lane).hex(), call_id=call_id_outside)
            self._places[context] = place
        return self._places[context]

    def _locate(self) -> Place | None:
        place, call, context = current_place.get(), _call.get(), private.running_context()
        if place is not None and (call is None or place is not call.place):
            return place
        if call is not None and context in (None, call.context):
            return place
        if context is not None and not hasattr(context.node, "sub_agents"):
            return self.place_of(context)
        # A callback, or the code of a custom agent.
        lane = *self._lane(context and context.node_path, None), _branch.get()
        return self._places.setdefault(lane, Place(digest("agent", *lane).hex()))

    @contextlib.asynccontextmanager
    async def _step(self, step: object = None) -> AsyncIterator[None]:
        """ADK cancels whatever runs beside a step that raises, so a halt waits for those."""
        step = step or object()
        self._busy.add(step)
        self._idle.clear()
        try:
            yield
        except Halt:
            call = _call.get()
            while call is not None:
                self._leave(call)
                call = call.outer
            self._leave(step)
            await self._idle.wait()
            if self._in_host and _call.get() is None:
                raise RunHalted(f"Run {self.attempt.run_id!r} cannot go on here for now.") from None
            raise
        finally:
            self._leave(step)

    def _leave(self, step: object) -> None:
        self._busy.discard(step)
        if not self._busy:
            self._idle.set()

    # Models

    def next_reply(self, invocation: InvocationContext, agent: str) -> str:
        """The key of the reply that this agent is about to ask for."""
        lane = self._lane(invocation.node_path, invocation.branch)
        return self._next("reply", *lane, agent)

    async def reply(
        self, key: str, branch: str | None, model: BaseLlm, request: LlmRequest, stream: bool
    ) -> AsyncGenerator[LlmResponse, None]:
        """The model's responses. Those that are not partial are committed first, as one."""
        attempt = self.attempt
        if (found := attempt.recorded(key)) is not None:
            whole = [encoding.load(data, LlmResponse) for data in _as_bytes(found.value)]
        else:
            whole = []
            async with self._step():
                attempt.proceed()
                if _call.get() is None and self._expects_calls(branch):
                    attempt.diverged("the model is asked where the transcript has other calls")
                if briefing := await CurrentRun(attempt).plan.briefing.aio():
                    request.append_instructions([briefing])
                responses = model.generate_content_async(request, stream=stream)
                async with contextlib.aclosing(responses):
                    async for response in responses:
                        if response.partial:
                            yield response
                        else:
                            whole.append(response)
                # An error in place of a reply is worth asking about again.
                if any(response.content or not response.error_code for response in whole):
                    await attempt.record.aio(
                        key,
                        [_as_text(response) for response in whole],
                        kind=StepKind.MODEL,
                        name=model.model,
                        usage=_usage(model, whole),
                    )
        for response in whole:
            yield response

    # Tools

    def saw(self, event: Event) -> None:
        for call in self._busy:
            if isinstance(call, _Call) and f"@{call.context.function_call_id}" in (
                event.branch or ""
            ):
                call.inner_state.update(event.actions.state_delta)

    async def call(self, reply: str, tool: BaseTool, args: dict[str, Any], context: Context) -> Any:
        """One call that the reply with this key asked for."""
        attempt, watch = self.attempt, ActionsWatch(context)
        call = _Call(self._next("call", reply, tool.name), context, _call.get())
        async with self._step(call):
            if (found := attempt.recorded(call.name, request=tool.name)) is not None:
                watch.reapply(found.value.get("changes"))
                context.session.state.update(found.value.get("inner_state", {}))
                return found.value["result"]
            token = _call.set(call)
            try:
                result = await self._carry_out(call, tool, args)
                result = dict(result) if isinstance(result, _Told) else result
            finally:
                _call.reset(token)
            if call not in self._busy:
                raise Halt  # something inside it halted, and the tool swallowed that
            if not watch.paused():
                extras = {"changes": watch.changes(), "inner_state": storable(call.inner_state)}
                await attempt.record.aio(
                    call.name,
                    {"result": storable(result), **{k: v for k, v in extras.items() if v}},
                    kind=StepKind.TOOL,
                    name=tool.name,
                    request=tool.name,
                )
            return result

    async def _carry_out(self, call: _Call, tool: BaseTool, args: dict[str, Any]) -> Any:
        attempt, context = self.attempt, call.context
        if not self.own_pauses:
            return await self._send(call, tool, args)
        started = attempt.recorded(f"{call.name} started")
        if started is not None:
            result, args, changes = started.value
            ActionsWatch(context).reapply(changes)
        else:
            watch = ActionsWatch(context)
            result, args, ran = await self._confirmed(call, tool, args)
            if not (tool.is_long_running and ran):
                return result
            result = storable(result)
            await attempt.record.aio(
                f"{call.name} started",
                [result, args, watch.changes()],
                kind=StepKind.NOTE,
                name=tool.name,
            )
        wait = await pauses.decided(
            attempt,
            f"{call.name} result",
            WaitKind.QUESTION,
            payload=result,
            tool=tool.name,
            args=args,
        )
        context.actions.skip_summarization = None
        return pauses.as_response(wait)

    async def _confirmed(
        self, call: _Call, tool: BaseTool, args: dict[str, Any]
    ) -> tuple[Any, dict[str, Any], bool]:
        """The result after every confirmation that the tool wants, the arguments that it was
        given, and whether it ran."""
        attempt, context = self.attempt, call.context
        skips = context.actions.skip_summarization
        rounds = itertools.count()
        while True:
            round = next(rounds)
            key = f"{call.name} confirmation {round}"
            if (found := attempt.recorded(key)) is not None:
                shown = found.value
            else:
                if round == 0 and await tool.check_require_confirmation(args, context):
                    shown = None
                else:
                    result = await self._send(call, tool, args)
                    requests = context.actions.requested_tool_confirmations
                    asked = requests.pop(context.function_call_id or "", None)
                    if asked is None:
                        return result, args, not isinstance(result, _Told)
                    shown = {"hint": asked.hint, "payload": storable(asked.payload)}
                    context.actions.skip_summarization = skips
                await attempt.record.aio(key, shown, kind=StepKind.NOTE, name=tool.name)
            wait = await pauses.decided(
                attempt, key, WaitKind.APPROVAL, payload=shown, tool=tool.name, args=args
            )
            if wait.status is not WaitStatus.APPROVED:
                return {"error": wait.refusal}, args, False
            args = wait.answer
            context.tool_confirmation = ToolConfirmation(confirmed=True, **(shown or {}))

    async def _send(self, call: _Call, tool: BaseTool, args: dict[str, Any]) -> Any:
        attempt, context, outer = self.attempt, call.context, call.outer
        # An effect that asks for approval may do so beside a sibling that already has.
        if not attempt.pauses:
            attempt.proceed()
        # An AgentTool's inner session is thrown away, so its effects count as the outer call's.
        hidden = outer and outer.place and outer.context.session is not context.session
        call_id = outer.place.call_id if hidden and outer and outer.place else None
        call.place = Place(call.name, call_id=call_id or context.function_call_id)
        try:
            with at(call.place):
                return await self._guard.call(tool, args, context)
        except EffectError as error:
            return _Told(error=str(error))


class _Told(dict[str, Any]):
    """What a guard says in place of a tool's result."""


def _as_text(response: LlmResponse) -> str:
    return encoding.dump(response, LlmResponse, "The model's reply").decode(errors="surrogatepass")


def _as_bytes(texts: list[str]) -> list[bytes]:
    return [text.encode(errors="surrogatepass") for text in texts]


def _usage(model: BaseLlm, responses: list[LlmResponse]) -> ModelUsage:
    used = next((r.usage_metadata for r in reversed(responses) if r.usage_metadata), None)
    if used is None:
        return ModelUsage(model.model)
    output = (used.candidates_token_count or 0) + (used.thoughts_token_count or 0)
    return ModelUsage(model.model, used.prompt_token_count or 0, output)

"""A model whose replies are committed before anything acts on them, and never asked for twice."""

import asyncio
import contextlib
import copy
import inspect
import itertools
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from agents import (
    AgentOutputSchemaBase,
    Handoff,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    ModelTracing,
    Tool,
    TResponseInputItem,
    Usage,
)
from agents.items import TResponseStreamEvent
from agents.usage import deserialize_usage, serialize_usage

from outlive import StepKind, UsageError
from outlive.adapter import Speech, background
from outlive_openai_agents import call_items, encoding, private, speaking
from outlive_openai_agents.items import ITEMS
from outlive_openai_agents.metering import MeteredModel, billing, usage_of
from outlive_openai_agents.places import Scope, current_scope


class RecordedModel(MeteredModel):
    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff],
        tracing: ModelTracing,
        **kwargs: Any,
    ) -> ModelResponse:
        scope = current_scope.get()
        request = dict(
            system_instructions=system_instructions,
            model_settings=model_settings,
            tools=tools,
            output_schema=output_schema,
            handoffs=handoffs,
            tracing=tracing,
            **kwargs,
        )
        if scope is None:
            return await super().get_response(input=input, **request)
        turn = _Turn(scope, self._name, tools, handoffs)
        if (reply := await turn.recorded()) is None:
            async with turn.asking():
                with scope.replay.in_flight():
                    input = await turn.request(input)
                    reply = await speaking.ask(turn.speech, self.wrapped, input=input, **request)
                    if getattr(reply, "checkpoint_reason", None):
                        await turn.count(reply.usage)
                    _refuse_checkpoint(reply)
                    await turn.record(reply)
        return turn.accept(reply)

    async def stream_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff],
        tracing: ModelTracing,
        **kwargs: Any,
    ) -> AsyncIterator[TResponseStreamEvent]:
        scope = current_scope.get()
        turn = None if scope is None else _Turn(scope, self._name, tools, handoffs)
        if turn is not None:
            if (reply := await turn.recorded()) is not None:
                for event in encoding.as_stream(turn.accept(reply), self._name):
                    yield event
                return
            input = await turn.request(input)
        request = input, model_settings, tools, output_schema, handoffs, tracing
        ask = super().stream_response if scope is None else self.wrapped.stream_response
        stream = ask(system_instructions, *request, **kwargs)
        items_done: list[Any] = []
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(stream, AsyncGenerator):
                stack.push_async_callback(stream.aclose)
            if turn is not None:
                await stack.enter_async_context(turn.asking())
            async for event in scope.replay.pulled(stream) if scope else stream:
                decision = private.decision_on(event)
                stands = turn is not None and not getattr(decision, "rejected", False)
                is_kept = stands and not getattr(decision, "checkpoint_reason", None)
                if event.type == "response.completed" and turn is not None and not is_kept:
                    await turn.count(private.usage_of(event.response))
                if stands:
                    _refuse_checkpoint(decision)
                if turn is not None:
                    speaking.heard(turn.speech, event)
                if event.type == "response.output_item.done":
                    items_done.append(event.item)
                elif event.type == "response.completed" and turn is not None and stands:
                    reply = encoding.of_stream(event, items_done)
                    await turn.record(reply)
                    if (counted := turn.accept(reply)) is not reply and event.response.usage:
                        private.attach_usage(event.response.usage, counted.usage)
                yield event


def _refuse_checkpoint(reply: object) -> None:
    """The runner would return without an output. The reply is not kept, so a resume asks again."""
    if reason := getattr(reply, "checkpoint_reason", None):
        raise UsageError(
            f"The model paused at a checkpoint ({reason}), from which a durable run cannot go on. "
            "Leave persistent reasoning's deadline out, or make it longer."
        )


class RecordedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Model:
        model: Model = recorded(self._provider.get_model(model_name), model_name)
        return model

    async def aclose(self) -> None:
        await self._provider.aclose()


def recorded(model: Any, name: str | None = None) -> Any:
    """A model given by name is left to the provider."""
    wraps = isinstance(model, Model) and not isinstance(model, RecordedModel)
    return RecordedModel(model, name) if wraps else model


def as_offered(name: str, is_enabled: Any) -> Any:
    """`is_enabled`, except that a recorded reply finds what it calls as it found it then."""
    if not callable(is_enabled):
        return is_enabled

    async def check(context: Any, agent: Any) -> bool:
        scope = current_scope.get()
        answer = is_enabled(context, agent)  # in any case, since a replay must meet its steps
        enabled = bool(await answer if inspect.isawaitable(answer) else answer)
        if scope is not None and name in scope.offered:
            return scope.offered[name]
        if scope is not None and not enabled and name in scope.about_to_run:
            # The runner asks again before it starts the calls, and a resume must not overrule that.
            key = _withheld(scope.turn.name, name)
            await scope.attempt.record.aio(key, None, kind=StepKind.NOTE, name=f"{name} disabled")
        return enabled

    return check


def _withheld(turn: str, tool: str) -> str:
    return f"{turn} withheld {tool}"


class _Turn:
    """One request to a model.

    A reply is matched with its record by position and agent, not by the model's input: instructions
    and filters may read the clock, and the reply that was acted on is the truth either way.
    """

    speech: Speech[Any]
    """Set by `request`."""

    def __init__(self, scope: Scope, model: str, tools: list[Tool], handoffs: list[Handoff]):
        self._scope, self._model, self._attempt = scope, model, scope.attempt
        self._listed, self._tools = tools, {tool.name for tool in tools}
        self._offered = self._tools | {each.tool_name for each in handoffs}
        self._key = scope.next_reply
        self._entry = scope.replay.entry(self._key, StepKind.MODEL, scope.agent, place=scope.place)
        scope.unused_reply = None

    async def recorded(self) -> ModelResponse | None:
        scope = self._scope
        if scope.saving is not None:
            await background.outcome(scope.saving)
        await self._note_retry()
        if (found := await scope.replay.turn.aio(self._entry)) is None:
            return None
        if (agent := found.value["agent"]) != scope.agent:
            scope.replay.left_path(f"a reply was recorded for agent {agent!r}, not {scope.agent!r}")
        # Told that a tool is gone, a model would do by other means what that may have done.
        if gone := ", ".join(sorted(set(found.value["tools"]) - self._offered)):
            self._attempt.diverged(f"a reply calls {gone}, which {agent!r} no longer has")
        return encoding.load(found.value)

    def _retries(self) -> list[Usage | None]:
        """What each failed request for this reply was billed, in this attempt and earlier ones."""
        keys = (f"{self._key} retry {number}" for number in itertools.count())
        notes = itertools.takewhile(bool, map(self._attempt.recorded, keys))
        return [deserialize_usage(note.value) if note and note.value else None for note in notes]

    async def _note_retry(self) -> None:
        """The runner counts the requests that it retries, and a replay does not repeat them."""
        if failures := self._scope.failures:
            key, billed = f"{self._key} retry {len(self._retries())}", failures[-1]
            stored = billed and serialize_usage(billed)
            await self._attempt.record.aio(key, stored, kind=StepKind.NOTE, name="model retry")

    async def count(self, usage: Usage) -> None:
        """A reply that is not kept has been paid for all the same."""
        await self._scope.replay.count.aio(usage_of(self._model, usage))

    @contextlib.asynccontextmanager
    async def asking(self) -> AsyncIterator[None]:
        try:
            async with billing(self._scope.replay, self._model):
                yield
        except (Exception, asyncio.CancelledError) as error:  # the second is the SDK's timeout
            self._scope.failures.append(private.usage_of_failure(error))
            raise
        finally:
            if hasattr(self, "speech"):
                self.speech.end()

    async def request(self, input: str | list[Any]) -> str | list[Any]:
        items = [ITEMS.message(input)] if isinstance(input, str) else input
        noted = call_items.with_notes(items, self._scope.edits)
        self.speech = await speaking.begin(self._scope, noted)
        if isinstance(input, str) and self.speech.request == items:
            return input
        if self._scope.outer is not None:
            return self.speech.request
        return await self._scope.replay.briefed.aio(self.speech.request, ITEMS)

    async def record(self, reply: ModelResponse) -> None:
        # The SDK may time the request out and ask again. It must then find this commit.
        self._scope.saving = background.spawn(self._commit(reply))
        await background.outcome(self._scope.saving)

    async def _commit(self, reply: ModelResponse) -> None:
        scope, session = self._scope, self._scope.shared.session
        calls = call_items.calls_in(reply.output).values()
        names = [call_items.name_called(call, self._listed) for call in calls]
        called, items = set(names), self._items_of(reply) if calls else []
        refused = scope.config is not None and scope.config.tool_not_found_behavior == "raise_error"
        acts = bool(items) and not any(
            name not in self._offered and (refused or call.type != "function_call")
            for name, call in zip(names, calls, strict=True)
        )
        stored = {"agent": scope.agent, "tools": sorted(called & self._offered)}
        early = items if acts and called & self._tools else []
        top = scope.outer is None
        if top:
            await session.flush()
        await self._entry.keep.aio(
            stored | encoding.dump(reply),
            usage=usage_of(self._model, reply.usage),
            also=session.ending_turn(early) if top else None,
            said=speaking.said(self.speech, reply),
        )
        scope.unused_reply = None if acts else self._key

    def _items_of(self, reply: ModelResponse) -> list[Any]:
        """None of a reply that the runner will reject."""
        try:
            return call_items.as_kept(reply, self._listed)
        except ModelBehaviorError:
            return []

    def accept(self, reply: ModelResponse) -> ModelResponse:
        """Returns the reply as the runner must count it, which adds this attempt's retries."""
        scope, retries = self._scope, self._retries()
        if earlier := retries[: len(retries) - len(scope.failures)]:
            reply = copy.copy(reply)
            reply.usage = private.with_retries(reply.usage, earlier)
        scope.take_reply(self._key, reply.output)
        for name in scope.about_to_run:
            if self._attempt.has_record(_withheld(scope.turn.name, name)):
                scope.offered.pop(name, None)
        if scope.outer is None:
            items = self._items_of(reply) if scope.calls else ()
            scope.shared.session.expect(items, ending=not scope.calls)
        return reply

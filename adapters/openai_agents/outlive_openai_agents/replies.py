"""A model whose replies are committed before anything acts on them, and never asked for twice."""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from agents import (
    AgentOutputSchemaBase,
    Handoff,
    Model,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    ModelTracing,
    Tool,
    TResponseInputItem,
)
from agents.items import TResponseStreamEvent

from outlive import CurrentRun, StepKind
from outlive.adapter import ModelUsage, background
from outlive_openai_agents import encoding
from outlive_openai_agents.places import Call, Scope, current_scope
from outlive_openai_agents.private import ModelWrapper


class RecordedModel(ModelWrapper):
    def __init__(self, model: Model, name: str | None = None) -> None:
        super().__init__(model)
        own = getattr(model, "model", None)
        self._name = own if isinstance(own, str) else name or type(model).__name__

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
        ask = functools.partial(
            self.wrapped.get_response,
            input=input,
            model_settings=model_settings,
            tools=tools,
            output_schema=output_schema,
            handoffs=handoffs,
            tracing=tracing,
            **kwargs,
        )
        if (scope := current_scope.get()) is None:
            return await ask(system_instructions=system_instructions)
        turn = _Turn(scope, self._name, tools, handoffs)
        if (reply := await turn.recorded()) is None:
            reply = await ask(system_instructions=await turn.briefed(system_instructions))
            await turn.record(reply)
        turn.accept(reply)
        return reply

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
                turn.accept(reply)
                for event in encoding.as_stream(reply, self._name):
                    yield event
                return
            system_instructions = await turn.briefed(system_instructions)
        request = input, model_settings, tools, output_schema, handoffs, tracing
        stream = self.wrapped.stream_response(system_instructions, *request, **kwargs)
        items_done: list[Any] = []
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(stream, AsyncGenerator):
                stack.push_async_callback(stream.aclose)
            async for event in stream:
                if event.type == "response.output_item.done":
                    items_done.append(event.item)
                elif event.type == "response.completed" and turn is not None:
                    reply = encoding.of_stream(event.response, items_done)
                    await turn.record(reply)
                    turn.accept(reply)
                yield event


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


def discarded(key: str) -> str:
    """The key of the note that says that a reply was unusable."""
    return f"{key} discarded"


class _Turn:
    """One request to a model.

    A reply is matched with its record by position and agent, not by the model's input: instructions
    and filters may read the clock, and the reply that was acted on is the truth either way.
    """

    def __init__(self, scope: Scope, model: str, tools: list[Tool], handoffs: list[Handoff]):
        self._scope, self._model, self._attempt = scope, model, scope.replay.attempt
        self._tools = {tool.name for tool in tools}
        self._offered = self._tools | {each.tool_name for each in handoffs}
        self._key = f"{scope.name}/{scope.replies}"
        while self._attempt.has_record(discarded(self._key)):
            self._key += "+"
        scope.unused_reply = None

    async def recorded(self) -> ModelResponse | None:
        scope, attempt = self._scope, self._attempt
        if scope.saving is not None:
            await background.outcome(scope.saving)
        if (found := attempt.recorded(self._key)) is None:
            attempt.proceed()
            return None
        if (agent := found.value["agent"]) != scope.agent:
            attempt.diverged(f"a reply was recorded for agent {agent!r}, not {scope.agent!r}")
        if gone := sorted(set(found.value["tools"]) - self._offered):
            attempt.diverged(f"a reply calls {', '.join(gone)}, which {agent!r} no longer has")
        return encoding.load(found.value)

    async def briefed(self, instructions: str | None) -> str | None:
        if self._scope.outer_call_id is not None:
            return instructions
        briefing = await CurrentRun(self._attempt).plan.briefing.aio()
        return "\n\n".join(filter(None, [instructions, briefing])) if briefing else instructions

    async def record(self, reply: ModelResponse) -> None:
        # The SDK may time the request out and ask again. It must then find this commit.
        self._scope.saving = background.spawn(self._commit(reply))
        await background.outcome(self._scope.saving)

    async def _commit(self, reply: ModelResponse) -> None:
        scope, session = self._scope, self._scope.replay.session
        called = {item.name for item in reply.output if item.type == "function_call"}
        refused = scope.config is not None and scope.config.tool_not_found_behavior == "raise_error"
        acts = bool(called) and not (refused and called - self._offered)
        stored = {"agent": scope.agent, "tools": sorted(called & self._offered)}
        early = reply.to_input_items() if acts and called & self._tools else []
        top = scope.outer_call_id is None
        if top:
            await session.flush()
        await self._attempt.record.aio(
            self._key,
            stored | encoding.dump(reply),
            kind=StepKind.MODEL,
            name=scope.agent,
            usage=ModelUsage(self._model, reply.usage.input_tokens, reply.usage.output_tokens),
            also=session.ending_turn(early) if top else None,
        )
        scope.unused_reply = None if acts else self._key

    def accept(self, reply: ModelResponse) -> None:
        scope = self._scope
        calls: list[Call] = []
        for position, item in enumerate(reply.output):
            if item.type == "function_call":
                calls.append(Call(f"{self._key}/{position}", item.call_id, calls))
        scope.calls = {call.id: call for call in reversed(calls)}
        scope.replies += 1
        if scope.outer_call_id is None:
            scope.replay.session.expect(reply.to_input_items() if calls else (), ending=not calls)

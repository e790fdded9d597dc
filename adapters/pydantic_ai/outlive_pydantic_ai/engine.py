"""Outlive as an engine of `pydantic_ai.durable_exec`, for one run of one agent."""

from collections.abc import AsyncIterable, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelResponse,
    PartEndEvent,
    PartStartEvent,
    RunContext,
)
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperation,
    EventStreamHandlerId,
    JournalCallableOperationBackend,
    ModelCompactMessagesId,
    ModelRequestId,
    ModelRequestParams,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
    durable_unit_scope,
)
from pydantic_ai.exceptions import FallbackExceptionGroup
from pydantic_ai.models import Model, ModelRequestContext

from outlive import current_run
from outlive.adapter import Speech
from outlive_pydantic_ai.calls import Acting, Relay
from outlive_pydantic_ai.guarding import Guarded, Leaf, setting
from outlive_pydantic_ai.metering import count_rejected
from outlive_pydantic_ai.pauses import decided
from outlive_pydantic_ai.recording import REPLIES, Reply
from outlive_pydantic_ai.streaming import Live, heard

_speech: ContextVar[Speech[Any] | None] = ContextVar("speech", default=None)
"""Of the request whose unit this code is in."""


class OutliveDurability(BaseDurabilityCapability[Any]):
    engine_spec = DurabilityEngineSpec(
        engine_name="Outlive",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=JSON_CODEC,
    )

    def __init__(self, acting: Acting, model: Model | str | None) -> None:
        async def stream(ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
            async for event in heard(events, acting.turns.speech):
                acting.emit(event)

        handler = stream if acting.speaker.is_root else None
        super().__init__(name=acting.name, event_stream_handler=handler)
        self.acting, self.model, self.relay = acting, model, Relay(id="outlive")
        self.models: list[Model] = []

    @property
    def in_durable_context(self) -> bool:
        return True

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Otherwise the handler only listens in, if the user's code has the run streamed."""
        return self.acting.streams

    def get_wrapper_model(self, model: Model) -> Model | None:
        """The framework calls this once a step's own request is ready, and again in each unit."""
        if (speech := _speech.get()) is None or speech is not self.acting.turns.speech:
            self.acting.speaker.is_due = True
            return None
        return Live(model, speech) if speech.is_live else None

    def get_durable_operation_backend(self) -> "_Backend":
        return _Backend(self.acting)

    def get_default_run_id(self) -> str:
        return self.acting.run_id

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> Any:
        return super().for_agent(_Relayed(agent, self.relay, self.model))

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        unit = super().get_wrapper_toolset(self.relay)
        assert unit is not None and unit is not self.relay, "The framework made no unit of it."
        self.acting.unit = unit
        return Guarded(toolset.visit_and_replace(lambda leaf: Leaf(leaf, self.acting)), self.acting)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        """This capability is the last, so it gets what the user's own handlers leave."""
        return await decided(self.acting.turns, ctx, requests)

    # Other engines send a model's name to a worker, and so refuse a model that they were not told
    # of. Here it stays in the process, so any that a hook or a fallback picks is fine.

    def _admit(self, request: ModelRequestContext) -> ModelRequestContext:
        if not any(request.model is model for model in self.models):
            self.models.append(request.model)
            self.register_model(f"outlive-{len(self.models)}", request.model)
        return request

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        admitted = self._admit(request_context)
        return await super().wrap_model_request(ctx, request_context=admitted, handler=handler)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return await super().before_model_request(ctx, self._admit(request_context))

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        speaker = self.acting.speaker
        speaker.is_due = False
        request_context.messages = await speaker.withheld(request_context.messages, ctx.run_step)
        return await super().prepare_model_request(ctx, self._admit(request_context))


class _Relayed(WrapperAgent[Any, Any]):
    """The agent as the engine is bound to it: with the run's model, and one toolset.

    The framework makes units only of toolsets that have an id, are of its own three kinds and were
    given to the constructor. Any other would run unrecorded, so all calls go through the relay.
    """

    def __init__(
        self, agent: AbstractAgent[Any, Any], relay: FunctionToolset[Any], model: Model | str | None
    ) -> None:
        super().__init__(agent)
        self.relay, self.chosen = relay, model

    @property
    def toolsets(self) -> list[AbstractToolset[Any]]:
        return [self.relay]

    @property
    def model(self) -> Model | str | None:
        return self.chosen or self.wrapped.model or "overridden"


@dataclass
class _Bound:
    operation: DurableOperation[Any, Any, Any]
    perform: Callable[["_Bound", Any], Awaitable[Any]]

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        return self.operation.result_codec.load(await self.perform(self, params))

    async def body(self, params: Any) -> Any:
        with durable_unit_scope():
            return self.operation.result_codec.dump(await self.operation.handler(params))


class _Backend(JournalCallableOperationBackend[None]):
    def __init__(self, acting: Acting) -> None:
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=acting.name, config=config)
        self.acting = acting

    def execution_attempt(self) -> int:
        return self.acting.attempt.number

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> Any:
        """`execute` is not given a unit's parameters, which requests and calls need."""
        match operation.operation_id:
            case ModelRequestId():
                return _Bound(operation, self._request)
            case ToolsetCallToolId():
                return _Bound(operation, lambda unit, p: p.tool.record(lambda: unit.body(p)))
            case EventStreamHandlerId():  # a stream also carries what comes from the record
                return _Bound(operation, _Bound.body)
        return super().bind(operation)

    async def execute(self, *, name: str, body: Callable[[], Awaitable[Any]], **about: Any) -> Any:
        async def compact() -> Any:
            speaker = self.acting.speaker
            made = await speaker.replay.metered(body, lambda made: REPLIES.usage(_reply_of(made)))
            await speaker.summarised([_reply_of(made).response])
            return made

        is_paid = isinstance(about["operation_id"], ModelCompactMessagesId)
        return await current_run().step.aio(name, compact if is_paid else body)

    async def _request(self, unit: _Bound, params: ModelRequestParams) -> Any:
        acting, offer = self.acting, params.model_request_parameters
        names = [tool.name for tool in (*offer.function_tools, *offer.output_tools)]
        said = acting.so_far() if acting.so_far else None
        await acting.speaker.asking(params.run_context)
        if (reply := await acting.turns.recorded(names, said)) is None:
            acting.check(params.run_context, offer.native_tools)
            async with acting.turns.asking(params.messages, said) as request:
                try:
                    with setting(_speech, acting.turns.speech):
                        reply = _reply_of(await unit.body(replace(params, messages=request)))
                except FallbackExceptionGroup as error:
                    await count_rejected(acting.turns.replay, error)
                    raise
                await count_rejected(acting.turns.replay, reply.response)
            await acting.turns.keep(reply, said and [*said, reply.response])
        elif acting.streams:
            for index, part in enumerate(reply.response.parts):
                acting.emit(PartStartEvent(index=index, part=part))
                acting.emit(PartEndEvent(index=index, part=part))
        acting.speaker.replied(reply.response)
        await acting.note_offer(params.run_context, reply.response)
        # One attempt may stream, and the next not.
        stored = REPLIES.dump(reply)
        streams = getattr(unit.operation.operation_id, "streaming", False)
        return stored if streams and reply.beside else stored["response"]


def _reply_of(made: Any) -> Reply:
    return REPLIES.load(made if "response" in made else {"response": made})

"""The models of a runner that a guardrail, a tool or a hook starts: not recorded, but counted."""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator
from contextvars import ContextVar
from typing import Any

from agents import Agent, Model, ModelResponse, RunConfig, Usage
from agents.items import TResponseStreamEvent

from outlive.adapter import ModelUsage, Replay, current_attempt
from outlive_openai_agents import private
from outlive_openai_agents.private import ModelWrapper

bound_replay: ContextVar[Replay | None] = ContextVar("outlive_openai_replay", default=None)


def usage_of(model: str, usage: Usage) -> ModelUsage:
    cached, reasoning = usage.input_tokens_details, usage.output_tokens_details
    return ModelUsage(
        model,
        usage.input_tokens,
        usage.output_tokens,
        cached.cached_tokens,
        reasoning.reasoning_tokens,
    )


@contextlib.asynccontextmanager
async def billing(replay: Replay, model: str) -> AsyncIterator[None]:
    """Counts a request that fails, if the provider says what it has used."""
    try:
        yield
    except Exception as error:
        if (usage := private.usage_of_failure(error)) is not None:
            await replay.count.aio(usage_of(model, usage))
        raise


class MeteredModel(ModelWrapper):
    def __init__(self, model: Model, name: str | None = None) -> None:
        super().__init__(model)
        own = getattr(model, "model", None)
        self._name = own if isinstance(own, str) else name or type(model).__name__

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        ask = functools.partial(self.wrapped.get_response, *args, **kwargs)
        if (replay := _replay()) is None:
            return await ask()
        async with billing(replay, self._name):
            return await replay.metered(ask, lambda reply: usage_of(self._name, reply.usage))

    async def stream_response(
        self, *args: Any, **kwargs: Any
    ) -> AsyncIterator[TResponseStreamEvent]:
        if (replay := _replay()) is not None:
            await replay.afford.aio()
        stream = self.wrapped.stream_response(*args, **kwargs)
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(stream, AsyncGenerator):
                stack.push_async_callback(stream.aclose)
            if replay is not None:
                await stack.enter_async_context(billing(replay, self._name))
            async for event in replay.pulled(stream) if replay else stream:
                if replay is not None and event.type == "response.completed":
                    with replay.in_flight():
                        await replay.count.aio(
                            usage_of(self._name, private.usage_of(event.response))
                        )
                yield event


def _replay() -> Replay | None:
    """None outside a run, and for a model that another one asks on its own behalf."""
    replay = bound_replay.get()
    is_ours = replay is not None and replay.attempt is current_attempt() and not replay.is_asking
    return replay if is_ours else None


def _metered(model: Model, agent: Agent[Any], config: RunConfig) -> Model:
    if _replay() is None or isinstance(model, MeteredModel):
        return model
    name = config.model or agent.model
    return MeteredModel(model, name if isinstance(name, str) else None)


@functools.cache
def install() -> None:
    private.wrap_models(_metered)

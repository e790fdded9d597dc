"""What is paid for, but is no recorded reply: it is counted each time that it is asked for."""

import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import ModelMessage, ModelResponse
from pydantic_ai.exceptions import FallbackExceptionGroup
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from outlive.adapter import Replay
from outlive_pydantic_ai.recording import usage_of
from outlive_pydantic_ai.speaking import Speaker


async def count_rejected(replay: Replay, outcome: ModelResponse | FallbackExceptionGroup) -> None:
    """The replies that a `FallbackModel` has moved on from."""
    attempts = outcome.failed_attempts if isinstance(outcome, ModelResponse) else outcome.attempts
    for attempt in attempts or ():
        if attempt.usage is not None:
            await replay.count.aio(usage_of(attempt))


class _Metered(WrapperModel):
    def __init__(self, model: Model, speaker: Speaker) -> None:
        super().__init__(model)
        self.replay, self.items = speaker.replay, speaker.items

    async def _withheld(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        return (await self.replay.speech.aio(messages, self.items, shown=False)).request

    async def request(
        self, messages: list[ModelMessage], *args: Any, **given: Any
    ) -> ModelResponse:
        ask = functools.partial(
            self.wrapped.request, await self._withheld(messages), *args, **given
        )
        response = await self.replay.metered(ask, usage_of)
        await count_rejected(self.replay, response)
        return response

    @asynccontextmanager
    async def request_stream(
        self, messages: list[ModelMessage], *args: Any, **given: Any
    ) -> AsyncIterator[StreamedResponse]:
        await self.replay.afford.aio()
        async with self.wrapped.request_stream(
            await self._withheld(messages), *args, **given
        ) as stream:
            yield stream
        await self.replay.count.aio(usage_of(stream.get()))


def metered(model: Model, speaker: Speaker) -> Model:
    """The model that a hook is handed asks through the engine, which counts by itself."""
    inner = model
    while isinstance(inner, WrapperModel):
        if type(inner).__module__.startswith("pydantic_ai.durable_exec"):
            return model
        inner = inner.wrapped
    return _Metered(model, speaker)

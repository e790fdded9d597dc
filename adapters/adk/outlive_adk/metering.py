"""Requests that no plugin is told of: a summarizer's, a tool's own, those of another runner.

Each class of model has its own `generate_content_async`, so each is wrapped, once in a process.
Outside a run, and inside a request that is counted already, that only calls the model's own.
"""

import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Callable
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse

from outlive_adk.recording import current_recorder
from outlive_adk.replies import usage_of

_METHOD = "generate_content_async"


def meter_models() -> None:
    """Also those to come, since ADK imports a model's class when it first needs it."""
    stock: Any = BaseLlm.__pydantic_init_subclass__

    def on_subclass(cls: type[BaseLlm], /, **given: Any) -> None:
        stock.__func__(cls, **given)
        _meter(cls)

    BaseLlm.__pydantic_init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment, method-assign]
    _meter(BaseLlm)


def _meter(cls: type) -> None:
    if cls is not BaseLlm and inspect.isasyncgenfunction(stock := vars(cls).get(_METHOD)):
        setattr(cls, _METHOD, _metered(stock))
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        _meter(subclass)


def _metered(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    async def generate(model: BaseLlm, *args: Any, **given: Any) -> AsyncGenerator[Any, None]:
        recorder = current_recorder()
        async with contextlib.aclosing(stock(model, *args, **given)) as responses:
            if recorder is None or recorder.lanes.replay.is_asking:
                async for response in responses:
                    yield response
                return
            lanes, replay = recorder.lanes, recorder.lanes.replay
            async with lanes.halting(lanes.around()):
                await replay.afford.aio()
            whole: list[LlmResponse] = []  # held back, as a reader may leave at the first
            async for response in replay.pulled(responses):
                if response.partial:
                    yield response
                else:
                    whole.append(response)
            with replay.in_flight():
                await replay.count.aio(usage_of(model.model, whole))
        for response in whole:
            yield response

    return generate

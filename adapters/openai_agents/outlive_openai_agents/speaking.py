"""A model's reply for those who read the run's events."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from agents import Model, ModelBehaviorError, ModelResponse
from agents.items import TResponseStreamEvent

from outlive.adapter import Said, Speech
from outlive_openai_agents import encoding, private
from outlive_openai_agents.items import ITEMS
from outlive_openai_agents.places import Scope


async def begin(scope: Scope, request: list[Any]) -> Speech[Any]:
    return await scope.replay.speech.aio(request, ITEMS, agent=scope.agent, place=scope.place)


def heard(speech: Speech[Any], event: TResponseStreamEvent) -> None:
    if event.type == "response.output_text.delta" or event.type == "response.refusal.delta":
        speech.add(event.delta)


def said(speech: Speech[Any], reply: ModelResponse) -> Said:
    items = map(encoding.dump_item, reply.output)
    return speech.said([message for item in items for message in ITEMS.read(item)])


async def ask(speech: Speech[Any], model: Model, **request: Any) -> ModelResponse:
    """`get_response`, by way of a stream if someone is listening and the model has one."""
    if speech.is_live:
        with contextlib.suppress(NotImplementedError):
            return await _streamed(speech, model, request)
    return await model.get_response(**request)


async def _streamed(speech: Speech[Any], model: Model, request: dict[str, Any]) -> ModelResponse:
    if (settings := request["model_settings"]).include_usage is None:
        request = request | {"model_settings": replace(settings, include_usage=True)}
    stream, items_done, reply = model.stream_response(**request), [], None
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(stream, AsyncGenerator):
            stack.push_async_callback(stream.aclose)
        async for event in stream:
            heard(speech, event)
            stands = not getattr(private.decision_on(event), "rejected", False)
            if event.type == "response.output_item.done":
                items_done.append(event.item)
            elif event.type == "response.completed" and stands:
                reply = encoding.of_stream(event, items_done)
    if reply is None:
        raise ModelBehaviorError("The model's stream ended without a whole reply.")
    return reply

"""A model's reply as a stored value, and as the stream that would have brought it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from agents import Model, ModelResponse, Usage
from agents.items import TResponseStreamEvent
from agents.usage import deserialize_usage, serialize_usage
from openai.types import responses as api
from pydantic import BaseModel

from outlive import UnstorableValue
from outlive.adapter import values
from outlive_openai_agents import private


def dump_value(value: Any) -> Any:
    """For `values.restore`. What cannot be stored becomes the text that a model would be shown."""
    try:
        return values.capture(value)
    except UnstorableValue:
        return str(value)


def dump_item(item: Any) -> Any:
    if not isinstance(item, BaseModel):
        return item
    return item.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)


def load_items(items: Iterable[Any]) -> list[Any]:
    """Without validation, as the client reads them: providers stray from the schema."""
    return api.Response.construct(output=list(items)).output


def usage_between(before: Usage, after: Usage) -> Usage:
    return deserialize_usage(_minus(serialize_usage(after), serialize_usage(before)))


def _minus(after: Any, before: Any, name: str = "") -> Any:
    if before is None or after is None:
        return after
    if isinstance(after, dict):
        return {key: _minus(part, before.get(key), key) for key, part in after.items()}
    if name == "request_usage_entries":
        return after[len(before) :]
    # Details are stored as a list of one.
    return list(map(_minus, after, before)) if isinstance(after, list) else after - before


def dump(reply: ModelResponse) -> dict[str, Any]:
    end_turn = getattr(reply, "end_turn", None)
    return ({} if end_turn is None else {"end_turn": end_turn}) | {
        "output": [dump_item(item) for item in private.output_of(reply)],
        "usage": serialize_usage(reply.usage),
        "response_id": reply.response_id,
        "request_id": reply.request_id,
    }


def load(stored: dict[str, Any]) -> ModelResponse:
    output, usage = load_items(stored["output"]), deserialize_usage(stored["usage"])
    reply = private.make_reply(output, usage, stored["response_id"], stored.get("end_turn"))
    reply.request_id = stored["request_id"]
    return reply


def of_stream(event: api.ResponseCompletedEvent, items_done: list[Any]) -> ModelResponse:
    response, end_turn = event.response, getattr(private.decision_on(event), "end_turn", None)
    output = list(response.output or items_done)
    return private.make_reply(output, private.usage_of(response), response.id, end_turn)


def as_stream(reply: ModelResponse, model: str) -> Iterator[TResponseStreamEvent]:
    """Each text arrives as one delta."""
    numbers, used, output = itertools.count(), reply.usage, list(private.output_of(reply))
    head: dict[str, Any] = {"id": reply.response_id, "object": "response", "model": model}
    usage = api.ResponseUsage.construct(
        input_tokens=used.input_tokens,
        input_tokens_details=used.input_tokens_details,
        output_tokens=used.output_tokens,
        output_tokens_details=used.output_tokens_details,
        total_tokens=used.total_tokens,
    )
    private.attach_usage(usage, used)

    def event(cls: Any, kind: str, **fields: Any) -> Any:
        made = cls.construct(type=f"response.{kind}", sequence_number=next(numbers))
        return made.model_copy(update=fields)

    begun = api.Response.construct(**head, status="in_progress", output=[])
    yield event(api.ResponseCreatedEvent, "created", response=begun)
    for index, item in enumerate(output):
        whole = {"output_index": index, "item": item}
        within = {"output_index": index, "item_id": getattr(item, "id", None)}
        empty: dict[str, Any] = {}
        if item.type in ("message", "function_call"):
            empty = {"content": []} if item.type == "message" else {"arguments": ""}
        opened = {**whole, "item": item.model_copy(update=empty)}
        yield event(api.ResponseOutputItemAddedEvent, "output_item.added", **opened)
        if item.type == "function_call":
            kind = "function_call_arguments.delta"
            cls = api.ResponseFunctionCallArgumentsDeltaEvent
            yield event(cls, kind, **within, delta=item.arguments)
        for position, part in enumerate(item.content if item.type == "message" else ()):
            here = {**within, "content_index": position}
            blank = part.model_copy(update={"text": ""} if part.type == "output_text" else {})
            yield event(api.ResponseContentPartAddedEvent, "content_part.added", **here, part=blank)
            if part.type == "output_text":
                text: dict[str, Any] = {**here, "logprobs": []}
                yield event(
                    api.ResponseTextDeltaEvent, "output_text.delta", **text, delta=part.text
                )
                yield event(api.ResponseTextDoneEvent, "output_text.done", **text, text=part.text)
            yield event(api.ResponseContentPartDoneEvent, "content_part.done", **here, part=part)
        yield event(api.ResponseOutputItemDoneEvent, "output_item.done", **whole)
    ended = begun.model_copy(update={"status": "completed", "output": output, "usage": usage})
    last = event(api.ResponseCompletedEvent, "completed", response=ended)
    end_turn = getattr(reply, "end_turn", None)
    yield last if end_turn is None else Model.with_turn_decision(last, end_turn=end_turn)

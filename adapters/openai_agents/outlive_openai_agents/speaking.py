"""`stream` gives its caller the SDK's events. Any other reader uses `ledger.runs.events`.

```python
stream = support.stream("Refund order 17", thread="t1", user="ann", run_id="msg-4711")
async for event in stream:
    if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
        print(event.data.delta, end="")
print(stream.run.status)
```

The message is committed when you begin to iterate, and a refusal such as `ThreadWaiting` is raised
in place of the first event. A continued run streams its recorded replies again, each text as one
delta. A run that has ended, or that another process executes, gives no events: take its answer from
`stream.run.text`. `stream.stream_events()` gives the same events, for code that expects a
`RunResultStreaming`.

For a reader of `ledger.runs.events`, a run that is not streamed asks its model through
`stream_response`, and is otherwise unchanged. Such a reader gets text as it is written, except:

- If the agent or the run config has output guardrails, replies come whole, and the last only once
  it has passed. `stream` shows it before the verdict, as the SDK does.
- If a tool has output guardrails, or its result may be output that a guardrail checks, the result
  comes as the model gets it: with the next request, or at the run's end.
- A malformed reply that fails the run is followed by a `discard`.
- Output that an error handler gives comes as a reply.
- Replies come whole if the model or its server cannot stream, if a subclass overrides
  `get_response` alone, or with `preserve_raw_usage`.
- If the connection breaks in a reply, the model is asked again without a stream. With
  `ModelSettings.retry`, that policy decides instead. With tools other than functions, or a stored
  prompt, the run fails, because the provider may have acted.
"""

import contextlib
import inspect
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import replace
from typing import Any

from agents import FunctionTool, Model, ModelBehaviorError, ModelResponse
from agents.items import TResponseStreamEvent
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai import APIConnectionError

from outlive.adapter import Said, Speech, streams_alike
from outlive_openai_agents import encoding, held_output, private
from outlive_openai_agents.items import ITEMS
from outlive_openai_agents.places import Scope

_REFUSALS = 400, 403, 404, 405, 406, 415, 422, 501
"""What a server may answer, before it does any work, to a request for a stream."""


async def begin(scope: Scope, request: list[Any]) -> Speech[Any]:
    speech = await scope.replay.speech.aio(request, ITEMS, agent=scope.agent, place=scope.place)
    if speech.is_shown:
        await held_output.current.get().before(speech)
    return speech


def heard(speech: Speech[Any], event: TResponseStreamEvent) -> None:
    if event.type == "response.output_text.delta" or event.type == "response.refusal.delta":
        speech.add(event.delta)


def said(speech: Speech[Any], reply: ModelResponse) -> Said:
    if speech.is_shown:
        held_output.current.get().after(speech, reply)
    return speech.said(held_output.messages_of(reply))


async def ask(speech: Speech[Any], model: Model, **request: Any) -> ModelResponse:
    """`get_response`, by way of a stream if someone is listening and that comes to the same."""
    # Only the SDK's own runner can read the provider's raw usage off a stream.
    streams = speech.is_live and not request["model_settings"].preserve_raw_usage
    if streams and _streams_alike(model) and (reply := await _streamed(speech, model, request)):
        return reply
    return await model.get_response(**request)


def _streams_alike(model: Model) -> bool:
    return streams_alike([model, *type(model).__mro__], ["get_response"], ["stream_response"])


async def _streamed(
    speech: Speech[Any], model: Model, request: dict[str, Any]
) -> ModelResponse | None:
    """None if the model is to be asked as usual, since a reader must not make a run fail."""
    if (settings := request["model_settings"]).include_usage is None:
        request = request | {"model_settings": replace(settings, include_usage=True)}
    items_done, reply, has_begun, has_failed = [], None, False, False
    try:
        async with contextlib.AsyncExitStack() as stack:
            stream: Any = model.stream_response(**request)
            if inspect.isawaitable(stream):  # as a rule a stub, which raises
                stream = await stream
            if not isinstance(stream, AsyncIterable):
                return None
            if isinstance(stream, AsyncGenerator):
                stack.push_async_callback(stream.aclose)
            async for event in stream:
                has_begun = True
                heard(speech, event)
                if event.type == "response.output_item.done":
                    items_done.append(event.item)
                elif _is_whole(event):
                    reply = _reply_of(event, items_done)
                elif event.type in ("response.failed", "response.incomplete", "error"):
                    has_failed = True
    except Exception as error:
        is_refused = getattr(error, "status_code", None) in _REFUSALS and not has_begun
        is_cut = has_begun and _is_transports(error) and _may_repeat(request)
        if isinstance(error, NotImplementedError) or is_refused or is_cut:
            return None
        raise
    # A server that ignores `stream` seems to have said nothing, and to have used nothing.
    if reply is not None and (reply.output or reply.usage.total_tokens):
        return reply
    if has_failed or (has_begun and not _may_repeat(request)):
        raise ModelBehaviorError("The model's stream ended without a whole reply.")
    return None


def _is_whole(event: TResponseStreamEvent) -> bool:
    decision = private.decision_on(event)
    is_last = event.type == "response.completed" or getattr(decision, "checkpoint_reason", None)
    return bool(is_last) and not getattr(decision, "rejected", False)


def _reply_of(event: Any, items_done: list[Any]) -> ModelResponse:
    reply = encoding.of_stream(event, items_done)
    reply.request_id = getattr(event.response, "_request_id", None)  # public, says its client
    if reply.response_id == FAKE_RESPONSES_ID:
        reply.response_id = None
    if reason := getattr(private.decision_on(event), "checkpoint_reason", None):
        reply.checkpoint_reason = reason
    return reply


def _is_transports(error: Exception) -> bool:
    """By name, since which package has `httpx`'s errors depends on the client's version."""
    names = (cls.__name__ for cls in type(error).__mro__)
    return isinstance(error, APIConnectionError) or "TransportError" in names


def _may_repeat(request: dict[str, Any]) -> bool:
    """The client asks again after a broken connection, but not once a stream has begun.

    So that is done here, unless the application has its own rule or the provider may have acted.
    """
    is_local = all(isinstance(tool, FunctionTool) for tool in request["tools"])
    return is_local and request.get("prompt") is None and request["model_settings"].retry is None

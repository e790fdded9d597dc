"""A reply's text reaches its readers as it is produced.

`stream` yields the framework's own events: a new reply as the model sends it, and a recorded one as
whole parts. The text is in each `PartStartEvent` with a `TextPart`, and each `PartDeltaEvent` with
a `TextPartDelta`.

For a reader of `ledger.runs.events`, the model streams beneath the framework, so hooks and
validators see an ordinary run. A `FallbackModel` still judges replies, and falls back from half of
one, which readers discard. In these cases readers get something other than live text:

- A model that cannot stream, a subclass or wrapper that overrides only `request`, or a
  `FallbackModel` inside a wrapper: the reply once it is complete.
- A hook changes the reply, has it asked for again, or fails the run: the model's text, a `discard`,
  then the reply that stands.
- A capability has `wrap_run_event_stream`, or `ProcessEventStream` has a generator: only the reply
  as hooks leave it. Give a guardrail this hook to keep the model's own text from readers.
- A validator or a hook raises `ModelRetry`: both replies, as in the thread.
- An output tool: a call and its result. The output is on the `end` event's run.
- A call fails, or a capability can change results (`Hooks`, `after_tool_execute`,
  `wrap_tool_execute`, a wrapping toolset): the result comes with the next request, as the model
  gets it.
- A hook, a compaction or an inner agent asks a model: nothing.
"""

from collections.abc import AsyncIterable, AsyncIterator
from copy import copy
from typing import Any, TypeVar

from pydantic_ai import (
    ModelHTTPError,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    UserError,
)
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from outlive.adapter import Speech, streams_alike

T = TypeVar("T")


async def heard(events: AsyncIterable[T], speech: Speech[Any] | None) -> AsyncIterator[T]:
    """The same events. Their text is joined as in `ModelResponse.text`."""
    gap = ""
    async for event in events:
        match event:
            case PartStartEvent(part=TextPart(content=text)) if speech:
                speech.add(text if event.previous_part_kind == "text" else gap + text)
                gap = "\n\n"
            case PartDeltaEvent(delta=TextPartDelta(content_delta=text)) if speech:
                speech.add(text)
        yield event


class Live(WrapperModel):
    """It answers `request` by way of a stream, if that comes to the same."""

    def __init__(self, model: Model, speech: Speech[Any]) -> None:
        super().__init__(model)
        self.speech = speech

    async def request(self, *args: Any, **given: Any) -> ModelResponse:
        model, stream = self.wrapped, None
        self.speech.end()  # takes back the text of a model that has been fallen back from
        if type(model) is FallbackModel:
            # Its own stream neither judges a reply nor falls back once that has begun.
            chain = copy(model)
            chain.models = [Live(one, self.speech) for one in model.models]
            return await chain.request(*args, **given)
        if _can_stream(model):
            try:
                async with model.request_stream(*args, **given) as stream:
                    async for _ in heard(stream, self.speech):
                        pass
                return stream.get()
            except (NotImplementedError, UserError, ModelHTTPError) as error:
                # A provider may refuse to stream what it would otherwise answer.
                if stream is not None or getattr(error, "status_code", 400) not in (400, 422, 501):
                    raise
        return await model.request(*args, **given)


def _can_stream(model: Model) -> bool:
    """Not if that would go around a `request` of the user's, such as a cache's."""
    is_alike = streams_alike(type(model).__mro__, ["request"], ["request_stream"])
    if not is_alike or isinstance(model, FallbackModel):
        return False
    if isinstance(model, WrapperModel):
        return _can_stream(model.wrapped)
    return not isinstance(model, FunctionModel) or model.stream_function is not None

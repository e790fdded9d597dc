"""What was [revoked][outlive.citations] is kept from each request to a model, and from compaction.

A withheld reply loses its reasoning, annotations, approval contents and `raw_representation`, and a
withheld result its attachments. Gemini gets the stand-in that Google provides for a call's thought
signature.

A context provider can `cite` in `before_run`. The messages and instructions that it adds are then
withheld as a tool's result would be, if each has at least 20 characters. Those of
`OutliveMemoryProvider` are covered in this way.

Compaction strategies read the notices. Once anything in a thread is revoked, all its earlier
summaries are withheld, since nothing tells what each drew on.

Revocation does not reach:

- `session.state`, a workflow's state, and whatever else code has kept, unless that comes into a
  request word for word.
- A reply that middleware has reworded, once the revoked result before it has been trimmed from the
  request.
- A digest that your own strategy stored earlier without `SUMMARY_OF_MESSAGE_IDS_KEY` in its group
  annotation.
- Middleware, context providers and `get_messages`, which see history as it is stored, and so any
  cache that middleware keeps.
- Requests under the framework's own `run`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from agent_framework import BaseChatClient, Message

from outlive.adapter import Speech, notice_for
from outlive_agent_framework import items, places
from outlive_agent_framework.messages import is_summary
from outlive_agent_framework.places import Recording, Scope


async def request(
    scope: Scope,
    client: BaseChatClient[Any],
    messages: Sequence[Message],
    options: Mapping[str, Any],
    **about: Any,
) -> tuple[Speech[Message], Sequence[Message], Mapping[str, Any]]:
    """The speech of a new request, and the messages and options to send."""
    instructions = options.get("instructions")  # a context provider may have added to them
    given = [Message("system", [instructions] if isinstance(instructions, str) else []), *messages]
    kind = items.Requests(signs="gemini" in client.OTEL_PROVIDER_NAME)
    place = places.outside_providers(scope.place)
    speech = await scope.replay.speech.aio(given, kind, place=place, **about)
    if not speech.seen:
        return speech, messages, options
    system, *shown = _without_stale_summaries(speech)
    if system is not given[0]:
        options = {**options, "instructions": system.text}
    return speech, [one for one in shown if one.contents], options


def _without_stale_summaries(speech: Speech[Message]) -> list[Message]:
    """Nothing tells what an older one drew on: it may cut a result short, or reword it."""

    def is_stale(message: Message) -> bool:
        return (
            is_summary(message) and message.additional_properties.get(items.HEEDS, 0) < speech.seen
        )

    return [
        items.Requests().rewrite(one, list(map(notice_for, items.read(one))))
        if is_stale(one)
        else one
        for one in speech.request
    ]


class Heeding:
    """A compaction strategy that reads notices, since a summary would keep what it has read."""

    def __init__(self, strategy: Any, recording: Recording) -> None:
        self._strategy, self._recording = strategy, recording
        self.__name__ = getattr(strategy, "__name__", type(strategy).__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    async def __call__(self, messages: list[Message]) -> Any:
        replay, place = self._recording.replay, places.outside_providers(self._recording.here)
        speech = await replay.speech.aio(messages, items.Requests(), shown=False, place=place)
        if not speech.seen:
            return await self._strategy(messages)
        # It marks the very messages that it is given, so those hold the notices meanwhile.
        before = [(message, message.contents) for message in messages]
        pairs = zip(before, _without_stale_summaries(speech), strict=True)
        lent = [(old, own, new.contents) for (old, own), new in pairs if new is not old]
        for message, _, notice in lent:
            message.contents = notice
        try:
            return await self._strategy(messages)
        finally:
            for message, own, _ in lent:
                message.contents = own
            known = {id(message) for message, _ in before}
            for new in (one for one in messages if id(one) not in known and is_summary(one)):
                new.additional_properties[items.HEEDS] = speech.seen

"""Messages are read as neutral ones, and what is revoked in them gives way to notices.

It is withheld from the requests of every agent in the run, from compactions, token counts and
`pydantic_ai.direct`, and from `OutliveHistory.messages()`.

- With a result go its files and `metadata`, and the `ToolReturn.content` of all that reply's calls.
- With a reply go its thinking, signatures, ids and `provider_details`, its native tools' calls and
  results, and the feedback on it. `openai_conversation_id="auto"` begins a new conversation.
- A `CompactionPart`, the provider's or yours, goes with the history that it was made of.

Revoking does not reach:

- History processors and request hooks, which get the stored messages. What they reword, or send
  with a client of their own, is not recognised. Nor is a summary that they asked `direct` for
  before the revocation.
- What a tool has enqueued or put in `deps`, instructions or capability state, unless that quotes a
  whole result or reply.
- A conversation that you name in `openai_conversation_id` or `openai_previous_response_id`.
- `run.output.all_messages()`.

If an unfinished run has compacted through an agent of its own, and a second revocation in its
thread changes that agent's prompt, the run stops as diverged.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import (
    CachePoint,
    CompactionPart,
    FilePart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    SpeechPart,
    SystemPromptPart,
    TextContent,
    TextPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.messages import DataCapabilityPart, RetryFeedbackPart

from outlive.adapter import Items, Message, ToolUse, as_args, as_text, digest

_FEEDBACK = "[Withheld: this was about a reply that is withheld.]"


class Parts(Items[ModelMessage]):
    """A response is one message, and a request has one for each part that says something.

    `ToolReturn.content` is a user's part behind the results, and names no call. So such a part
    counts as the tools', unless it is one of `prompts`: the framework merges requests in a row.
    """

    def __init__(self, history: Sequence[ModelMessage] = ()) -> None:
        self.prompts: list[Any] = []
        self.admit(history)

    def admit(self, history: Sequence[ModelMessage]) -> None:
        """Note what the user has said in these, which have not been merged."""
        for message in history:
            if not any(map(is_result, message.parts)):
                self.prompts += [p.content for p in message.parts if isinstance(p, UserPromptPart)]

    def read(self, item: ModelMessage) -> list[Message]:
        return [message for _, message, _ in self._read(item)]

    def spoken(self, item: ModelMessage) -> list[Message]:
        """Those that a chat shows."""
        return [message for _, message, is_shown in self._read(item) if is_shown]

    def _read(self, item: ModelMessage) -> Iterator[tuple[int, Message, bool]]:
        if isinstance(item, ModelResponse):
            reply = _reply(item)
            is_shown = bool(reply.text or reply.calls or reply.attachments)
            yield 0, reply if is_shown else next(summaries([item]), reply), is_shown
            return
        beside = self._beside_results(item)
        for n, part in enumerate(item.parts):
            if isinstance(part, CompactionPart):
                yield n, _summary(part), False
            elif (message := _part(part)) is not None:
                role = "system" if n in beside else message.role
                at = getattr(part, "timestamp", None)
                yield n, message.model_copy(update={"role": role, "at": at}), n not in beside

    def _beside_results(self, request: ModelRequest) -> set[int]:
        first = next((n for n, p in enumerate(request.parts) if is_result(p)), len(request.parts))
        return {
            n
            for n, part in enumerate(request.parts[first:], first)
            if isinstance(part, DataCapabilityPart)
            or (isinstance(part, UserPromptPart) and part.content not in self.prompts)
        }

    def rewrite(self, item: ModelMessage, messages: Sequence[Message]) -> ModelMessage:
        if isinstance(item, ModelResponse):
            return _notice(item, messages[0])
        parts, gone = dict(enumerate(item.parts)), set[int]()
        for (n, old, _), new in zip(self._read(item), messages, strict=True):
            if new.withheld and (new.text != old.text or old.attachments):
                parts[n] = _saying(parts[n], new.text)
                gone = self._beside_results(item) if new.role == "tool" else gone
        return replace(item, parts=[part for n, part in parts.items() if n not in gone])

    def rewritten(
        self, items: Sequence[ModelMessage], changes: Mapping[int, Sequence[Message]]
    ) -> list[ModelMessage]:
        found, last, is_withheld = super().rewritten(items, changes), max(changes, default=0), False
        for n, item in enumerate(found):
            if isinstance(item, ModelResponse):
                is_withheld = n in changes
                details = dict(item.provider_details or {})
                # By this, OpenAI would go on from its own copy of what followed.
                if n < last and details.pop("conversation_id", None):
                    found[n] = replace(item, provider_details=details)
            elif is_withheld and any(map(_is_feedback, item.parts)):  # it quotes what it rejects
                parts = [_saying(p, _FEEDBACK) if _is_feedback(p) else p for p in item.parts]
                found[n] = replace(item, parts=parts)
        return found


def is_result(part: Any) -> bool:
    return isinstance(part, ToolReturnPart | RetryPromptPart) and part.tool_name is not None


def _is_feedback(part: Any) -> bool:
    is_retried = isinstance(part, ToolReturnPart) and part.outcome == "retried"
    return is_retried or isinstance(part, RetryPromptPart | RetryFeedbackPart)


def summaries(history: Sequence[ModelMessage]) -> Iterator[Message]:
    parts = (part for message in history for part in message.parts)
    return (_summary(part) for part in parts if isinstance(part, CompactionPart))


def _summary(part: CompactionPart) -> Message:
    """It counts as a reply. A reply is found again by its text, so an encrypted one gets a text."""
    return Message(role="assistant", text=part.content or digest(part.encrypted_content).hex())


def _reply(response: ModelResponse) -> Message:
    calls = tuple(
        ToolUse(id=call.tool_call_id, name=call.tool_name, args=as_args(call.args or {}))
        for call in response.tool_calls
    )
    files = tuple(part.content.media_type for part in response.parts if isinstance(part, FilePart))
    text, at = response.text or "", response.timestamp
    return Message(role="assistant", text=text, calls=calls, attachments=files, at=at)


def _part(part: Any) -> Message | None:
    if is_result(part):
        if _is_feedback(part) and isinstance(part.content, list):
            # A validation error repeats the call's arguments, which may come to be withheld.
            text = as_text([_without_input(error) for error in part.content])
        else:
            is_old = isinstance(part, RetryPromptPart)
            text = part.model_response() if is_old else part.model_response_str()
        files = tuple(file.kind for file in getattr(part, "files", ()))
        return Message(role="tool", text=text, call_id=part.tool_call_id, attachments=files)
    if isinstance(part, UserPromptPart):
        content = [part.content] if isinstance(part.content, str) else part.content
        given = [one.content if isinstance(one, TextContent) else one for one in content]
        others = (one for one in given if not isinstance(one, str | CachePoint))
        # A URL's media type is guessed, and that can fail.
        kinds = tuple(one.media_type if one.kind == "binary" else one.kind for one in others)
        text = "\n".join(one for one in given if isinstance(one, str))
        return Message(role="user", text=text, attachments=kinds)
    if isinstance(part, SpeechPart):
        return Message(role="user", text=part.transcript or "")
    return Message(role="system", text=part.content) if isinstance(part, SystemPromptPart) else None


def _without_input(error: Any) -> Any:
    return {k: v for k, v in error.items() if k != "input"} if isinstance(error, dict) else error


def _saying(part: Any, text: str) -> Any:
    if isinstance(part, ToolReturnPart):  # made anew, as a subclass has content of its own shape
        kept: dict[str, Any] = {"timestamp": part.timestamp, "outcome": part.outcome}
        return ToolReturnPart(part.tool_name, text, part.tool_call_id, retry=part.retry, **kept)
    if isinstance(part, CompactionPart | SpeechPart):
        return UserPromptPart(text)
    return replace(part, content=text)


def _notice(response: ModelResponse, message: Message) -> ModelResponse:
    """With an id or a signature, a provider would look up, or ask for, the reasoning behind it."""
    bare: dict[str, Any] = {"id": None, "provider_name": None, "provider_details": None}
    calls = [replace(call, args={}, **bare) for call in response.tool_calls]
    kept = ("usage", "model_name", "timestamp", "run_id", "conversation_id")
    parts: list[Any] = [TextPart(message.text), *calls] if message.text else calls
    return ModelResponse(parts, **{name: getattr(response, name) for name in kept})

"""Taking out of a finished request what has reached it past the session's withheld events.

That is state in an instruction, a loaded artifact, the calls that a retry puts back, and whatever
was revoked while the request's callbacks ran.
"""

import re
from collections.abc import Iterable
from typing import Any

from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from outlive.adapter import QUOTABLE, WITHHELD, WITHHELD_RESULT
from outlive_adk.items import saying, without_args
from outlive_adk.withholding import Sight, strings_in, texts_of


def take_out(request: LlmRequest, sight: Sight) -> None:
    if not sight.changed:
        return
    request.previous_interaction_id = None  # the provider's copy of the history has it all
    gone, kept = (
        [old for old, _ in sight.changed],
        [*sight.kept, *(new for _, new in sight.changed)],
    )
    allowed = {text for event in kept for text in texts_of(event)}
    quotes = _Quotes((text for event in gone for text in texts_of(event)), allowed)
    values = [value for event in gone for value in event.actions.state_delta.values() if value]
    state = _Quotes(strings_in([values, list(map(str, values))]), allowed)
    if isinstance(request.config.system_instruction, str):
        request.config.system_instruction = state.removed(request.config.system_instruction)
    uses = {_use(part) for part in _parts(gone)} - {_use(part) for part in _parts(kept)} - {None}
    files = {f"Artifact {name} is:" for name in _saved(gone, sight.events)}

    def cleaned(part: types.Part) -> types.Part:
        if _use(part) in uses:
            result = part.function_response
            return saying(result, WITHHELD_RESULT) if result else without_args(part)
        if part.text and (text := state.removed(quotes.removed(part.text))) != part.text:
            return types.Part(text=text, thought=part.thought)
        return part

    for position, content in enumerate(request.contents):
        stock = content.parts or []
        parts = [cleaned(part) for part in stock]
        if stock and stock[0].text in files:  # as `load_artifacts` adds one
            parts = [stock[0], types.Part(text=WITHHELD)]
        if parts != stock:
            parts = [part for part in parts if not part.thought] or [types.Part(text=WITHHELD)]
            request.contents[position] = content.model_copy(update={"parts": parts})


class _Quotes:
    def __init__(self, texts: Iterable[str], allowed: set[str]) -> None:
        suspect, seen = set(texts) - allowed, "\n".join(allowed)
        self._short = {text for text in suspect if len(text) < QUOTABLE}
        long = (text for text in suspect - self._short if text not in seen)
        self._long = sorted(long, key=len, reverse=True)

    def removed(self, text: str) -> str:
        """A short one counts only as the whole text, or as all that another agent has said."""
        if text.strip() in self._short:
            return WITHHELD
        for quote in self._long:
            text = text.replace(quote, WITHHELD)
        fenced = r"(?<=>>>\n).*(?=\n<<<)"
        return re.sub(fenced, lambda it: WITHHELD if it[0] in self._short else it[0], text)


def _parts(events: Iterable[Event]) -> list[types.Part]:
    return [part for event in events for part in (event.content and event.content.parts) or ()]


def _use(part: types.Part) -> Any:
    """A call or a result without its id, which ADK may have taken off."""
    if (call := part.function_call) is not None and call.args:
        return "call", call.name, repr(call.args)
    result = part.function_response
    return result and ("result", result.name, repr(result.response))


def _saved(gone: Iterable[Event], events: Iterable[Event]) -> set[str]:
    """The artifacts whose latest version came with a withheld event."""
    ids = {event.id for event in gone}
    latest = {name: event.id for event in events for name in event.actions.artifact_delta}
    names = {name for name, id in latest.items() if id in ids}
    return names | {name.removeprefix("user:") for name in names}

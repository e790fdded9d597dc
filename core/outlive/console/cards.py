"""All that a person needs beside a wait or an effect, to decide on it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from outlive.console import forms
from outlive.console.forms import Field
from outlive.effects.model import Effect
from outlive.ledger import Ledger
from outlive.operating.conversations import Conversation, leading_to
from outlive.operating.doubts import Inquiry, inquiries
from outlive.waits import checking
from outlive.waits.model import Wait, WaitKind

_ASKING = ("hint", "message", "prompt", "question")
_FOR_ADK = ("interruptId", "response_schema")


class WaitCard(NamedTuple):
    wait: Wait
    conversation: Conversation
    edit: Field | None
    answer: Field | None

    @property
    def words(self) -> str | None:
        """What it asks, which a framework may put among other things."""
        shown = self.wait.payload
        found = map(shown.get, _ASKING) if isinstance(shown, dict) else [shown]
        return next((one for one in found if isinstance(one, str)), None)

    @property
    def rest(self) -> Any:
        """What else it shows a person."""
        shown, words = self.wait.payload, self.words
        if words is None:
            return shown
        pairs = shown.items() if isinstance(shown, dict) else ()
        return {k: v for k, v in pairs if v not in (None, words) and k not in _FOR_ADK} or None


class EffectCard(NamedTuple):
    effect: Effect
    inquiry: Inquiry | None
    form: Field | None


def of_waits(ledger: Ledger, waits: Iterable[Wait]) -> list[WaitCard]:
    waits = list(waits)
    told = {id: leading_to(ledger, id) for id in dict.fromkeys(wait.run_id for wait in waits)}
    return [
        WaitCard(wait, told[wait.run_id], form_of_edit(wait), form_of_answer(wait))
        for wait in waits
    ]


def of_effects(ledger: Ledger, effects: Iterable[Effect]) -> list[EffectCard]:
    asked = inquiries(ledger, effects := list(effects))
    return [EffectCard(one, asked.get(one.id), form_of_result(one)) for one in effects]


def form_of_edit(wait: Wait) -> Field | None:
    if wait.kind is not WaitKind.APPROVAL:
        return None
    form = forms.form_of({**(wait.accepts or {}), "type": "object"}, wait.args or {})
    return None if all(part.node.get("readOnly") for part in form.parts) else form


def form_of_answer(wait: Wait) -> Field | None:
    """For a question of some type, or for an approval that shows a payload to fill in."""
    if wait.kind is WaitKind.QUESTION:
        return forms.form_of(wait.accepts) if checking.has_type(wait.accepts or {}) else None
    payload = wait.payload.get("payload") if isinstance(wait.payload, dict) else None
    return forms.form_of(None, payload, "payload") if checking.fills_in(wait, payload) else None


def form_of_result(effect: Effect) -> Field | None:
    return forms.form_of(effect.returns) if effect.returns else None

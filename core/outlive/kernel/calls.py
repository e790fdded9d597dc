"""A model's call of a tool, and what the model is told beside its result."""

import json
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from outlive import values
from outlive.base import flow
from outlive.db import Tx
from outlive.effects.errors import EffectError
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects.telling import effects_behind
from outlive.kernel.entries import Codec
from outlive.kernel.places import Place, place_id
from outlive.waits import asking
from outlive.waits.model import NoAnswer, Wait, WaitStatus
from outlive.waits.tables import waits

T = TypeVar("T")


@dataclass(eq=False)
class ToolCall:
    key: str
    """Of its record. It comes from the recorded reply, and the call's position in that."""
    name: str
    id: str
    """The id under which the thread's transcript knows it, or the outermost call around it."""
    request: Any = None
    """If the key alone does not say which call this is: its record must have the same."""
    inside: str | None = None
    """The name of its place, if that is not its key."""
    inner_ids: list[str] = field(default_factory=list)
    """Other ids under which effects inside it are filed."""
    places: list[str] = field(default_factory=list)
    """If ids can repeat in a run: the names of the places whose effects are this call's."""
    waits: list[str] = field(default_factory=list)
    """The keys of waits that are about it, and were asked outside it."""
    failure: BaseException | None = None
    """What its tool raised, whoever has turned that into a result."""
    place: Place | None = None
    """Set once its tool starts."""
    own_id: str | None = None
    """Inside another call: the id under which the inner agent's model knows it."""
    is_a_try: bool = False
    """Hooks may run its tool again with other arguments, from the place that it is asked in."""


class Results(Codec[T]):
    """A tool's results in one framework."""

    def refusal(self, text: str) -> T:
        """A result that tells the model this, as an error."""
        raise NotImplementedError

    def amended(self, result: T, text: str, about: str) -> T:
        """The result with `text` beside it. It is `about` "effects" or "edits"."""
        raise NotImplementedError

    def is_failure(self, result: T) -> bool:
        """Whether it reports a failure that `tool_raised` has not been told of."""
        return False

    def text(self, result: T) -> str | None:
        """What readers of the run's events get. If None, they get it with the next request."""
        return None


current_call: ContextVar[ToolCall | None] = ContextVar("outlive_tool_call", default=None)


def tool_raised(error: BaseException) -> str | None:
    """Call it beneath a framework's own handler of errors, with what a tool's body raised.

    A text that it returns is the call's result, in words for the model, and no failure of the run.
    """
    if (call := current_call.get()) is not None:
        call.failure = error
    return str(error) if isinstance(error, EffectError | NoAnswer) else None


async def with_the_truth(
    attempt: Attempt, call: ToolCall, result: T, results: Results[T], *, failed: bool
) -> T:
    """Told only of a failure, a model would do it all again. Nor does it know of an edit."""
    place = call.place
    may_have_effects = attempt.number > 1 or place is None or place.met_effect or place.met_run
    if failed and may_have_effects:
        told = call.failure.effect if isinstance(call.failure, EffectError) else None
        if text := await effects_behind(attempt, [call.id, *call.inner_ids], told, call.places):
            result = results.amended(result, text, "effects")
    if text := " ".join(filter(None, map(edit_of, await _waits_of(attempt, call)))):
        result = results.amended(result, text, "edits")
    return result


def edit_of(wait: Wait) -> str | None:
    """What to tell a model whose call went ahead with other arguments than its own."""
    if wait.status is not WaitStatus.APPROVED or not wait.args or wait.entered is None:
        return None
    shown = json.dumps(values.plain(wait.entered), ensure_ascii=False)
    return f"The approver changed the call of {wait.tool} to have {shown}."


async def _waits_of(attempt: Attempt, call: ToolCall) -> list[Wait]:
    """Those of the call itself, and not of the calls of an agent inside it."""
    trail, store, id = attempt.trail, attempt.store, place_id(call.inside or call.key)
    own = [mark for mark in trail.under(id) if mark.trace.scope == id]
    keys = call.key, *call.waits
    ids = [mark.wait for mark in (*map(trail.marks.get, keys), *own) if mark and mark.wait]

    def read(tx: Tx) -> list[Wait]:
        return [asking.view(tx, store, tx.get(waits, id=wait_id)) for wait_id in ids]

    return await flow.arun(store.read(read)) if ids else []

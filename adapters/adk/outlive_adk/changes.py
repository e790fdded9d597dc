"""What code changed through its ADK context, in a form from which a replay changes it again."""

import contextlib
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from outlive import OutliveError, UnstorableValue
from outlive.adapter import ContextWatch, values
from outlive_adk.notes import current_notes

if TYPE_CHECKING:
    from google.adk.agents import Context

TEMP = "temp:"
_REQUESTS = {"requested_tool_confirmations", "requested_auth_configs"}


def storable(value: Any) -> Any:
    """A form for `values.restore`. If there is none, the JSON form that a session would give it."""
    try:
        return values.capture(value)
    except UnstorableValue:
        return to_jsonable_python(value, serialize_unknown=True)


def can_keep(value: Any) -> bool:
    try:
        values.capture(value)
    except UnstorableValue:
        return False
    return True


def split(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The lasting and the temporary part, both storable. The latter may hold live objects."""
    lasting = {key: storable(value) for key, value in state.items() if not key.startswith(TEMP)}
    temporary = {k: storable(v) for k, v in state.items() if k.startswith(TEMP) and can_keep(v)}
    return lasting, temporary


def restored(state: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: values.restore(value) for key, value in (state or {}).items()}


class ActionsWatch(ContextWatch):
    """Follows a tool's changes to state, and its other actions, such as a transfer.

    Temporary state goes into an entry of its own, which is removed when the run has ended.
    """

    def __init__(self, context: "Context") -> None:
        self._context = context
        self._requests = self._count_requests()
        self._state = {key: values.dumps(storable(value)) for key, value in self._delta().items()}
        self._actions = self._other_actions()

    @classmethod
    def from_the_start(cls, context: "Context") -> "ActionsWatch":
        """Counts whatever the context holds already as changed."""
        watch = cls(context)
        watch._requests, watch._state, watch._actions = 0, {}, {}
        return watch

    def _count_requests(self) -> int:
        return sum(len(getattr(self._context.actions, name)) for name in _REQUESTS)

    def _delta(self) -> dict[str, Any]:
        return self._context.actions.state_delta

    def _other_actions(self) -> dict[str, Any]:
        return self._context.actions.model_dump(
            mode="json", exclude_defaults=True, exclude={"state_delta", *_REQUESTS}
        )

    def paused(self) -> bool:
        return self._count_requests() > self._requests

    def state(self) -> dict[str, Any]:
        delta = self._delta().items()
        return {k: v for k, v in delta if self._state.get(k) != values.dumps(storable(v))}

    def _changes(self) -> tuple[dict[str, Any], dict[str, Any]]:
        state, temporary = split(self.state())
        actions = {k: v for k, v in self._other_actions().items() if self._actions.get(k) != v}
        changes: dict[str, Any] = {"adk": [state, actions]} if state or actions or temporary else {}
        if temporary:
            changes["temporary"] = uuid.uuid4().hex
        return changes, temporary

    def changes(self) -> Any:
        changes, temporary = self._changes()
        if temporary and (notes := current_notes()):
            with contextlib.suppress(OutliveError):  # an effect's outcome has to be stored anyway
                notes.entry(changes["temporary"], "state").keep(temporary, temporary=True)
        return changes or None

    async def achanges(self) -> Any:
        changes, temporary = self._changes()
        if temporary and (notes := current_notes()):
            await notes.keep(changes["temporary"], "state", temporary, temporary=True)
        return changes or None

    def reapply(self, changes: Any) -> None:
        # The same intent may first have been carried out in another framework.
        if not isinstance(changes, dict) or "adk" not in changes:
            return
        state, actions = changes["adk"]
        self._context.state.update(restored(state))
        if "temporary" in changes and (notes := current_notes()):
            self._context.state.update(restored(notes.get(changes["temporary"])))
        typed = type(self._context.actions).model_validate(actions)
        for name in actions:
            setattr(self._context.actions, name, getattr(typed, name))

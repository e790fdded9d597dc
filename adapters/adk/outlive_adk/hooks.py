"""What the guard needs to know about this framework."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from outlive.adapter import ContextWatch, FrameworkHooks, is_storable, values

if TYPE_CHECKING:
    from google.adk.agents import Context

_REQUESTS = {"requested_tool_confirmations", "requested_auth_configs"}


def _is_a(value: object, module: str, name: str) -> bool:
    """A value cannot be of a class whose module was never imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_context(value: object) -> bool:
    return _is_a(value, "google.adk.agents.context", "Context")


def storable(value: Any) -> Any:
    """The value, or else the JSON form that a session would give it."""
    return value if is_storable(value) else to_jsonable_python(value, serialize_unknown=True)


class ActionsWatch(ContextWatch):
    """Follows a tool's changes to state, and its other actions, such as a transfer."""

    def __init__(self, context: "Context") -> None:
        self._context = context
        self._requests = self._count_requests()
        self._state = {key: values.dumps(value) for key, value in self._delta().items()}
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
        return {
            key: storable(value)
            for key, value in self._context.actions.state_delta.items()
            if not key.startswith("temp:") or is_storable(value)
        }

    def _other_actions(self) -> dict[str, Any]:
        return self._context.actions.model_dump(
            mode="json", exclude_defaults=True, exclude={"state_delta", *_REQUESTS}
        )

    def paused(self) -> bool:
        return self._count_requests() > self._requests

    def changes(self) -> Any:
        state = {k: v for k, v in self._delta().items() if self._state.get(k) != values.dumps(v)}
        actions = {k: v for k, v in self._other_actions().items() if self._actions.get(k) != v}
        return {"adk": [state, actions]} if state or actions else None

    def reapply(self, changes: Any) -> None:
        # The same intent may first have been carried out in another framework.
        if not isinstance(changes, dict) or "adk" not in changes:
            return
        state, actions = changes["adk"]
        self._context.state.update(state)
        typed = type(self._context.actions).model_validate(actions)
        for name in actions:
            setattr(self._context.actions, name, getattr(typed, name))


class _Hooks(FrameworkHooks):
    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        return name == "tool_context" or _is_context(value)

    def is_pause(self, error: BaseException) -> bool:
        return _is_a(error, "google.adk.workflow._errors", "NodeInterruptedError")

    def watch(self, injected: Mapping[str, Any]) -> ContextWatch | None:
        return next((ActionsWatch(v) for v in injected.values() if _is_context(v)), None)


HOOKS = _Hooks()

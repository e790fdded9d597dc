"""What the guard needs to know about this framework."""

from collections.abc import Mapping
from typing import Any

from agent_framework import FunctionInvocationContext
from agent_framework.exceptions import UserInputRequiredException

from outlive.adapter import ContextWatch, FrameworkHooks
from outlive_agent_framework import changes, places
from outlive_agent_framework.changes import Changes
from outlive_agent_framework.recording import current_call


class _StateWatch(ContextWatch):
    """An effect can be in the record while the call around it is not."""

    def __init__(self, call: str, state: dict[str, Any]) -> None:
        self._call, self._made = call, Changes(state)

    def changes(self) -> Any:
        stored = self._made.stored()
        return {"call": self._call, "state": stored} if stored else None

    def reapply(self, stored: Any) -> None:
        # Another call with this intent had another state, whose values would undo this one's.
        if isinstance(stored, dict) and stored.get("call") == self._call:
            changes.apply(self._made.state, stored["state"])


class _Hooks(FrameworkHooks):
    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        return isinstance(value, FunctionInvocationContext)

    def is_pause(self, error: BaseException) -> bool:
        return isinstance(error, UserInputRequiredException)

    def watch(self, injected: Mapping[str, Any]) -> ContextWatch | None:
        recording, call = places.current(), current_call.get()
        if recording is None or call is None or call.state is None:
            return None
        return _StateWatch(f"{recording.replay.attempt.key.hex()} {call.key}", call.state)


HOOKS = _Hooks()

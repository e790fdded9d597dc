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

    def __init__(self, state: dict[str, Any]) -> None:
        self._made = Changes(state)

    def changes(self) -> Any:
        return self._made.stored() or None

    def reapply(self, stored: Any) -> None:
        changes.apply(self._made.state, stored)


class _Hooks(FrameworkHooks):
    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        return isinstance(value, FunctionInvocationContext)

    def is_pause(self, error: BaseException) -> bool:
        return isinstance(error, UserInputRequiredException)

    def watch(self, injected: Mapping[str, Any]) -> ContextWatch | None:
        call = current_call.get() if places.current() else None
        return _StateWatch(call.state) if call and call.state is not None else None


HOOKS = _Hooks()

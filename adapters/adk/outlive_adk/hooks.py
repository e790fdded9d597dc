"""What the guard needs to know about this framework."""

import sys
from collections.abc import Mapping
from typing import Any

from outlive.adapter import ContextWatch, FrameworkHooks
from outlive_adk.changes import ActionsWatch


def _is_a(value: object, module: str, name: str) -> bool:
    """A value cannot be of a class whose module was never imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_context(value: object) -> bool:
    return _is_a(value, "google.adk.agents.context", "Context")


class _Hooks(FrameworkHooks):
    messages_in = ("google.genai",)

    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        return name == "tool_context" or _is_context(value)

    def is_pause(self, error: BaseException) -> bool:
        return _is_a(error, "google.adk.workflow._errors", "NodeInterruptedError")

    def watch(self, injected: Mapping[str, Any]) -> ContextWatch | None:
        return next((ActionsWatch(v) for v in injected.values() if _is_context(v)), None)


HOOKS = _Hooks()

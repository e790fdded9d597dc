"""What the guard needs to know about this framework."""

from collections.abc import Mapping
from typing import Any

from agents import RunContextWrapper

from outlive.adapter import ContextWatch, FrameworkHooks
from outlive_openai_agents.context import Watch


class _Hooks(FrameworkHooks):
    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        return isinstance(value, RunContextWrapper)

    def watch(self, injected: Mapping[str, Any]) -> ContextWatch | None:
        return Watch.current()


HOOKS = _Hooks()

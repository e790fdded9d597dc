"""What the guard needs to know about this framework."""

from typing import Any

from agents import RunContextWrapper

from outlive.adapter import FrameworkHooks


class _Hooks(FrameworkHooks):
    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        return isinstance(value, RunContextWrapper)


HOOKS = _Hooks()

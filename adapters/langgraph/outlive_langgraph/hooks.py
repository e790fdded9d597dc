"""What the guard needs to know about this framework."""

import sys
import typing
from typing import Annotated, Any

from outlive.adapter import FrameworkHooks

_INJECTED_VALUES = (
    ("langgraph.prebuilt.tool_node", "ToolRuntime"),
    ("langgraph.runtime", "Runtime"),
    ("langgraph.store.base", "BaseStore"),
    ("langchain_core.callbacks.base", "BaseCallbackManager"),
    ("langchain_core.callbacks.manager", "BaseRunManager"),
)


def _loaded(*names: tuple[str, str]) -> tuple[type, ...]:
    """A class that nobody has imported has no instances, so nothing is imported here."""
    found = (getattr(sys.modules.get(module), name, None) for module, name in names)
    return tuple(cls for cls in found if cls is not None)


def _marks_injection(annotation: Any) -> bool:
    if annotation in _loaded(("langchain_core.runnables.config", "RunnableConfig")):
        return True
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        markers = _loaded(("langchain_core.tools.base", "InjectedToolArg"))
        kinds = (part if isinstance(part, type) else type(part) for part in parts[1:])
        return any(issubclass(kind, markers) for kind in kinds) or _marks_injection(parts[0])
    return type(None) in parts and any(map(_marks_injection, parts))


class Hooks(FrameworkHooks):
    built_on = ("langgraph", "langchain", "langsmith")
    messages_in = ("langchain_core.messages",)

    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        if isinstance(value, _loaded(*_INJECTED_VALUES)) or _marks_injection(annotation):
            return True
        # LangGraph gives a node these two by name, with or without an annotation.
        if name == "config" and isinstance(value, dict):
            return {"configurable", "callbacks", "recursion_limit"} <= value.keys()
        return name == "writer" and getattr(value, "__module__", "").startswith("langgraph.")

    def is_pause(self, error: BaseException) -> bool:
        return isinstance(error, _loaded(("langgraph.errors", "GraphInterrupt")))


HOOKS = Hooks()

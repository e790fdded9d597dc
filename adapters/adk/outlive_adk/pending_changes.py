"""Whether code may still change a reply or a result, so that readers have to wait for its event."""

from google.adk.agents import InvocationContext
from google.adk.planners import BuiltInPlanner
from google.adk.plugins import BasePlugin


class OwnPlugin(BasePlugin):
    """Its callbacks are the adapter's, and are never recorded."""


def has_callback(plugin: BasePlugin, name: str) -> bool:
    """One of the application's."""
    is_absent = getattr(getattr(plugin, name), "__func__", None) is getattr(BasePlugin, name)
    return not (is_absent or isinstance(plugin, OwnPlugin))


def _is_screened(invocation: InvocationContext, name: str) -> bool:
    plugins, names = invocation.plugin_manager.plugins, (name, "on_event_callback")
    in_a_plugin = any(has_callback(plugin, one) for plugin in plugins for one in names)
    return in_a_plugin or bool(getattr(invocation.agent, name, None))


def screens_replies(invocation: InvocationContext) -> bool:
    """ADK's own planner turns text into thoughts, and a code executor cuts a reply short."""
    planner = getattr(invocation.agent, "planner", None)
    return (
        _is_screened(invocation, "after_model_callback")
        or not isinstance(planner, BuiltInPlanner | None)
        or getattr(invocation.agent, "code_executor", None) is not None
    )


def screens_results(invocation: InvocationContext) -> bool:
    return _is_screened(invocation, "after_tool_callback")

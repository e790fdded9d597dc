"""What a plugin keeps in its own attributes, such as a count of failures.

That cannot be restored from a record, since all runs in a process share the plugin. So a plugin in
another process is shown the callbacks that changed it once more.
"""

import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Mapping

from google.adk.plugins import BasePlugin

_MOST_VALUES = 2000
"""Of one plugin, nearest first. Beyond them lie the insides of its clients."""
_MOST_CALLBACKS = 50_000
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType)

_seen: dict[int, OrderedDict[tuple[bytes, str], None]] = {}


def picture(plugin: BasePlugin) -> list[object]:
    """Differs from an earlier one if the plugin has changed."""
    found: list[object] = []
    left, met = deque[object]([plugin]), set()
    while left and len(found) < _MOST_VALUES:
        value = left.popleft()
        if value is None or isinstance(value, str | bytes | int | float):
            found.append(value)
        elif id(value) not in met and not isinstance(value, _OPAQUE):
            met.add(id(value))
            parts = _parts(value)
            found.append((type(value), len(parts)) if parts else id(value))
            left.extend(parts[-_MOST_VALUES // 10 :])  # the newest, of a table of invocations
    return found


def _parts(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    attributes: Mapping[str, object] = getattr(value, "__dict__", {})
    is_machinery = type(value).__module__.partition(".")[0] in ("asyncio", "logging", "outlive")
    return [] if is_machinery else list(attributes.values())


def is_news(plugin: BasePlugin, run: bytes, key: str) -> bool:
    """Whether this very object comes to this callback of the run for the first time."""
    if (seen := _seen.get(id(plugin))) is None:
        seen = _seen[id(plugin)] = OrderedDict()
        weakref.finalize(plugin, _seen.pop, id(plugin), None)
    if (run, key) in seen:
        return False
    seen[run, key] = None
    if len(seen) > _MOST_CALLBACKS:
        seen.popitem(last=False)
    return True

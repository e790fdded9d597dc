"""The one mapping between LangGraph's namespaces and Outlive's spaces and users.

`("memories", user)` is the user's default space, and `("memories", user, space)` any other. Every
other namespace is a space of its own, which belongs to a user only if it starts with those two.

It is in core because a process without the adapter, such as `outlive erase`, needs it too.
"""

import re
from collections.abc import Callable

from outlive.base.names import check_name
from outlive.memory.model import DEFAULT_SPACE, Shelf, Shelves

Namespace = tuple[str, ...]

_ROOT = "memories"
_OTHER = "langgraph:"


def escape(name: str) -> str:
    return re.sub("%(?=2E|25)", "%25", name).replace(".", "%2E")


def _unescape(label: str) -> str:
    return re.sub("%(2E|25)", lambda found: chr(int(found[1], 16)), label)


def memory_namespace(user: str, space: str = DEFAULT_SPACE) -> Namespace:
    """The namespace of a user's memories. It escapes periods, which LangGraph forbids."""
    labels = _ROOT, escape(check_name(user, "user")), escape(space)
    return labels[:2] if space == DEFAULT_SPACE else labels


def own_space(namespace: Namespace) -> str:
    return _OTHER + "".join(f"{label}." for label in namespace)


def _user_in(namespace: Namespace) -> str | None:
    return _unescape(namespace[1]) if len(namespace) > 1 and namespace[0] == _ROOT else None


def place_of(namespace: Namespace) -> tuple[str, str | None]:
    """The space and the user."""
    user = _user_in(namespace)
    if user is not None and len(namespace) <= 3:
        space = _unescape(namespace[2]) if len(namespace) == 3 else DEFAULT_SPACE
        if memory_namespace(user, space) == namespace and not space.startswith(_OTHER):
            return space, user
    return own_space(namespace), user


def namespace_of(shelf: Shelf) -> Namespace:
    if shelf.user is None or shelf.space.startswith(f"{_OTHER}{_ROOT}."):
        return tuple(shelf.space.removeprefix(_OTHER).split(".")[:-1])
    return memory_namespace(shelf.user, shelf.space)


def holds_memories(space: str) -> bool:
    return not space.startswith(_OTHER)


def under(prefix: Namespace, test: Callable[[Namespace], bool] = lambda _: True) -> Shelves:
    """The shelves whose namespaces start with `prefix` and pass `test`."""

    def accepts(shelf: Shelf) -> bool:
        namespace = namespace_of(shelf)
        return namespace[: len(prefix)] == prefix and test(namespace)

    start = own_space(prefix) if prefix and prefix[0] != _ROOT else ""
    return Shelves(_user_in(prefix), start, accepts)

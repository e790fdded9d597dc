"""A run's state comes back as it was, also where the serializer would change it.

Such a value is stored twice: in the serializer's form for every other reader, and as it is.
"""

import contextlib
import sys
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from outlive import UnreadableValue, UnstorableValue
from outlive.adapter import values

KIND = "outlive-exact"

_STAY = ("langchain", "langchain_core", "langgraph")
_NAMES_A_CLASS = range(6)
"""The stock serializer's extension codes whose data starts with a module and a name."""


def exact_form(serde: SerializerProtocol, value: Any, what: str) -> dict[str, str] | None:
    """What to store beside the serializer's form, if anything.

    That is the value's own `text`, why it is `lost`, or the `classes` that it needs.
    """
    kind, data = serde.dumps_typed(value)
    back = serde.loads_typed((kind, data))
    if not values.identical(value, back):
        with contextlib.suppress(UnstorableValue):
            return {"text": values.dumps(values.capture(value, what)).decode("latin-1")}
        if changed := _changed_class(value, back):
            return {"lost": f"{what} holds a {changed}, which its serializer changes"}
    classes = _own_classes(data) if kind == "msgpack" else ""
    return {"classes": classes} if classes else None


def _changed_class(value: Any, back: Any) -> str | None:
    """For what only the serializer can store, such as an array, the classes are all to go by."""
    if type(value) is not type(back):
        return type(value).__name__
    if isinstance(value, list | tuple):
        pairs = list(zip(value, back, strict=False))
    else:
        ours, theirs = (
            v if isinstance(v, dict) else getattr(v, "__dict__", {}) for v in (value, back)
        )
        public = (key for key in ours if key in theirs and not str(key).startswith("_"))
        pairs = [(ours[key], theirs[key]) for key in public]
    return next(filter(None, (_changed_class(*pair) for pair in pairs)), None)


def value_of(form: dict[str, str]) -> Any:
    return values.restore(values.loads(form["text"].encode("latin-1")))


def check(form: dict[str, str], run_id: str) -> None:
    """For a run that is continued with the serializer's form, once that has been read."""
    if "lost" in form and form["run"] == run_id:
        raise UnreadableValue(
            f"The run cannot be continued: {form['lost']}. Keep such a value out of the state, or "
            "give the saver a `serde=` that gives it back."
        )
    # The stock serializer gives a dict or None for an object whose class it cannot find.
    for path in form.get("classes", "").split():
        module, _, name = path.partition(":")
        if not hasattr(sys.modules.get(module), name):
            raise UnreadableValue(
                f"The run's state holds a {module}.{name}, which is no longer there. Make that "
                "name importable again, and retry the run."
            )


def _own_classes(data: bytes) -> str:
    found: set[str] = set()

    def look(code: int, inner: bytes) -> str:
        if code in _NAMES_A_CLASS:
            module, name, *_ = unpack(inner)
            package = module.partition(".")[0]
            if package not in sys.stdlib_module_names and package not in _STAY:
                found.add(f"{module}:{name}")
        return ""

    def unpack(packed: bytes) -> Any:
        return ormsgpack.unpackb(packed, ext_hook=look, option=ormsgpack.OPT_NON_STR_KEYS)

    unpack(data)
    return " ".join(sorted(found))

"""A run's state comes back as it was, also where the serializer would change it.

Such a value is stored twice: in the serializer's form for every other reader, and as it is.
"""

import sys
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol

from outlive import UnreadableValue, UnstorableValue
from outlive.adapter import values

KIND = "outlive-exact"

_NAMES_A_CLASS = range(6)
"""The stock serializer's extension codes whose data starts with a module and a name."""


def exact_form(serde: SerializerProtocol, value: Any, what: str) -> dict[str, str] | None:
    """None if the serializer gives the value back. Otherwise its `text`, or why it is `lost`."""
    back = serde.loads_typed(serde.dumps_typed(value))
    if values.identical(value, back):
        return None
    try:
        return {"text": values.dumps(values.capture(value, what)).decode("latin-1")}
    except UnstorableValue:
        changed = _changed_class(value, back)
    return (changed and {"lost": f"{what} holds a {changed}, which its serializer changes"}) or None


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


def lost(form: dict[str, str]) -> UnreadableValue:
    return UnreadableValue(
        f"The run cannot be continued: {form['lost']}. Keep such a value out of the state, or give "
        "the saver a `serde=` that gives it back."
    )


def check_classes(data: bytes) -> None:
    """The stock serializer gives a dict or None for an object whose class it cannot find."""
    missing: list[str] = []

    def look(code: int, inner: bytes) -> None:
        if code in _NAMES_A_CLASS:
            module, name, *_ = unpack(inner)
            if not hasattr(sys.modules.get(module), name):
                missing.append(f"{module}.{name}")

    def unpack(packed: bytes) -> Any:
        return ormsgpack.unpackb(packed, ext_hook=look, option=ormsgpack.OPT_NON_STR_KEYS)

    unpack(data)
    if missing:
        raise UnreadableValue(
            f"The run's state holds a {missing[0]}, which is no longer there. Make that name "
            "importable again, and retry the run."
        )

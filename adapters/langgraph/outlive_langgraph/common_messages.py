"""The four classes that most conversations are made of, and quick ways to compare and read them.

The stock serializer spends most of its time on a message in finding and calling its class.
"""

from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import EXT_PYDANTIC_V2

# Exactly these classes are known to be nothing but their fields.
KINDS: dict[Any, bytes] = {
    HumanMessage: b"H",
    AIMessage: b"A",
    ToolMessage: b"T",
    SystemMessage: b"S",
}
_BY_LETTER = {letter[0]: kind for kind, letter in KINDS.items()}
_BY_PATH = {
    (type(blank).__module__, type(blank).__name__): (type(blank), blank.model_dump())
    for blank in (
        HumanMessage("", id=""),
        AIMessage("", id=""),
        ToolMessage("", id="", tool_call_id=""),
        SystemMessage("", id=""),
    )
}
_ONLY_PLAIN_TYPES = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_LIST_OF_ONE = b"msgpack\0\x91"
_HEADERS = {_LIST_OF_ONE + b"\xc7": 12, _LIST_OF_ONE + b"\xc8": 13, _LIST_OF_ONE + b"\xc9": 15}
"""How a list of one msgpack extension starts, and where that has its data, just after its code."""
_set = object.__setattr__


def plain(value: object) -> bytes | None:
    """The value's bytes, if it is made of nothing but msgpack's own types."""
    try:
        return ormsgpack.packb(value, option=_ONLY_PLAIN_TYPES)
    except TypeError:
        return None


def mark(value: Any) -> bytes | None:
    """All that a common message holds, many times faster than a serializer finds it out."""
    letter = KINDS.get(type(value))
    if letter is None or value.__pydantic_extra__ or value.__pydantic_private__:
        return None
    try:
        return letter + ormsgpack.packb(value.__dict__, option=_ONLY_PLAIN_TYPES)
    except TypeError:
        return None


def rebuild(marked: bytes) -> Any:
    """A message of its own for each reader, equal to the one that has this mark."""
    return _holding(_BY_LETTER[marked[0]], ormsgpack.unpackb(marked[1:]))


def read(stored: bytes) -> list[Any] | None:
    """What the stock serializer gives for a list of one common message, or else None.

    Every allow-list has these classes. A message that holds any other is left to the serializer.
    """
    start = _HEADERS.get(stored[:10])
    try:
        if start is None or stored[start - 1] != EXT_PYDANTIC_V2:
            return None
        module, name, fields, _ = ormsgpack.unpackb(stored[start:])
        kind, blank = _BY_PATH[module, name]
        is_text = type(fields["content"]) is type(fields["id"]) is str
        if is_text and {**fields, "content": "", "id": ""} == blank:
            return [_holding(kind, fields)]
        if fields.keys() != blank.keys():
            return None
        # Given just their fields, the constructors only pass them on to this.
        validator = kind.__pydantic_validator__
        return [validator.validate_python(fields, self_instance=kind.__new__(kind))]
    except Exception:  # the serializer has its own answer to each
        return None


def _holding(kind: Any, fields: dict[str, Any]) -> Any:
    message = kind.__new__(kind)
    _set(message, "__dict__", fields)
    _set(message, "__pydantic_fields_set__", set(fields))
    _set(message, "__pydantic_extra__", {})
    _set(message, "__pydantic_private__", None)
    return message

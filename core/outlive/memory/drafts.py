"""A memory on its way in, and a stored one on its way out."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Required, TypedDict

from outlive import values
from outlive.base.names import check_optional_name, new_id
from outlive.db import Row, Store
from outlive.db.damage import unreadable
from outlive.db.records import moment, seconds
from outlive.errors import UnreadableValue, UsageError
from outlive.memory import words
from outlive.memory.model import DEFAULT_IMPORTANCE, Found, Memory, Shelf


class MemoryFields(TypedDict, total=False):
    """One memory of a batch: the arguments of `remember`."""

    text: Required[str]
    ref: str | None
    category: str | None
    importance: float
    metadata: Mapping[str, Any] | None
    ttl: timedelta | float | None
    happened_at: datetime | None
    if_version: int | None


def check_importance(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise UsageError(f"{what} must be a number from 0 to 1, not {value!r}.")
    return float(value)


@dataclass
class Draft:
    text: str
    ref: str | None = None
    category: str | None = None
    importance: float = DEFAULT_IMPORTANCE
    metadata: Mapping[str, Any] | None = None
    ttl: timedelta | float | None = None
    happened_at: datetime | None = None
    if_version: int | None = None

    # For adapters
    native: dict[str, Any] = field(default_factory=dict)
    keywords: str | None = None
    """What keyword search sees, if not the text."""
    passages: list[str] | None = None
    """What is embedded, if not the text. A memory scores as its best passage."""
    alias: str | None = None
    """A second name to forget it by, which others may share."""
    sliding: bool = False
    """A read may start its lifetime anew."""
    keep_versions: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise UsageError(f"A memory's text must be a string, not {type(self.text).__name__}.")
        if not isinstance(self.ref, str | None):
            raise UsageError(f"ref must be a string, not {type(self.ref).__name__}.")
        if not isinstance(self.metadata, Mapping | None):
            raise UsageError(f"metadata must be a dict, not {type(self.metadata).__name__}.")
        if not isinstance(self.happened_at, datetime | None):
            raise UsageError(f"happened_at must be a datetime, not {self.happened_at!r}.")
        if self.if_version is not None:
            if self.ref is None:
                raise UsageError("if_version needs the ref of the memory that it is about.")
            if type(self.if_version) is not int or self.if_version < 0:
                raise UsageError(f"if_version must be a version, or 0; got {self.if_version!r}.")
        self.name = new_id() if self.ref is None else self.ref
        self.lifetime = None if self.ttl is None else seconds(self.ttl, "ttl")
        optional = {
            "category": check_optional_name(self.category, "category"),
            "metadata": dict(self.metadata) if self.metadata else None,
            "happened_at": self.happened_at,
            "native": self.native or None,
            "keywords": None if self.keywords == self.text else self.keywords,
            "passages": None if self.passages == [self.text] else self.passages,
        }
        self.content: dict[str, Any] = {
            "name" if self.ref is None else "ref": self.name,
            "text": self.text,
            "importance": check_importance(self.importance, "importance"),
            **{name: value for name, value in optional.items() if value is not None},
        }
        self.encoded = values.dumps(self.content, "memory")

    @functools.cached_property
    def terms(self) -> Counter[int]:
        return terms_of(self.content)


def terms_of(content: dict[str, Any]) -> Counter[int]:
    text = content.get("keywords", content["text"])
    return Counter(words.terms(text, content.get("happened_at")) if text else ())


def passages_of(content: dict[str, Any]) -> list[str]:
    return [text for text in content.get("passages", [content["text"]]) if text.strip()]


class Stamp(NamedTuple):
    """What storing adds to a draft."""

    id: str
    version: int
    run_id: str | None
    thread: str | None
    created_at: float
    updated_at: float
    expires_at: float | None

    @classmethod
    def of(cls, row: Row) -> "Stamp":
        times = row.created_at, row.updated_at, row.expires_at
        return cls(row.key.hex(), row.version, row.run_id, row.thread, *times)


def memory_of(shelf: Shelf, content: dict[str, Any], stamp: Stamp) -> Memory:
    return Memory.model_construct(
        id=stamp.id,
        ref=content.get("ref"),
        text=content["text"],
        user=shelf.user,
        space=shelf.space,
        category=content.get("category"),
        importance=content["importance"],
        metadata=content.get("metadata", {}),
        run_id=stamp.run_id,
        thread=stamp.thread,
        version=stamp.version,
        happened_at=content.get("happened_at"),
        created_at=moment(stamp.created_at),
        updated_at=moment(stamp.updated_at),
        expires_at=moment(stamp.expires_at),
        score=None,
    )


def found_in(store: Store, shelf: Shelf, row: Row, *, strict: bool = False) -> Found:
    """Unless `strict`, nothing fails a whole search.

    An object whose class is gone comes as a dict, and a memory that cannot be read as damaged.
    """
    try:
        content = _checked(store.unpack(row.payload), row)
    except UnreadableValue:
        if strict:
            raise
        content = content_of(store, row)
    memory = memory_of(shelf, content, Stamp.of(row))
    if content is _NOTHING:
        memory = memory.model_copy(update={"category": row.category, "damaged": _CONTENT})
    name: Any = content.get("ref", content.get("name"))
    return Found(memory, name, content.get("native", {}), row.slides_by is not None)


_CONTENT = "text", "ref", "metadata"
_NOTHING: dict[str, Any] = {"text": "", "importance": DEFAULT_IMPORTANCE, "name": ""}


def content_of(store: Store, row: Row) -> dict[str, Any]:
    """As a damaged memory counts as empty, it can be replaced, and holds up no reindexing."""
    try:
        return _checked(store.unpack(row.payload, strict=False), row)
    except UnreadableValue:
        return _NOTHING


def _checked(content: Any, row: Row) -> dict[str, Any]:
    if not (isinstance(content, dict) and "text" in content and "importance" in content):
        raise unreadable(f"Memory {row.key.hex()}", "text")
    return content

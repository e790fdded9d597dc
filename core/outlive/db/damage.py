"""Records of which a part cannot be read: they are shown, and never acted on."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError

from outlive.base.telemetry import log
from outlive.db.records import Record
from outlive.db.store import Store
from outlive.errors import UnreadableValue

R = TypeVar("R", bound=Record)

MALFORMED = (UnreadableValue, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
"""What reading a damaged row raises. A value without a checksum can parse, in the wrong shape."""


class Damage:
    """Collects the names of a record's fields that could not be read. If `strict`, it raises."""

    def __init__(self, store: Store, *, strict: bool = False) -> None:
        self._store, self.strict = store, strict
        self.fields: list[str] = []

    def read(self, fields: str, read: Callable[[], Any], instead: Any = None) -> Any:
        """`fields` are separated by spaces."""
        try:
            return read()
        except MALFORMED as error:
            if self.strict and isinstance(error, UnreadableValue):
                raise
            if self.strict:
                raise unreadable("A record", *fields.split()) from error
            self.fields += fields.split()
            return instead

    def unpack(self, field: str, stored: bytes | None) -> Any:
        if stored is None:
            return None
        return self.read(field, lambda: self._store.unpack(stored, strict=self.strict))

    def record(self, kind: type[R], /, **fields: Any) -> R:
        try:
            return kind(**fields, damaged=tuple(dict.fromkeys(self.fields)))  # type: ignore[call-arg]
        except ValidationError as error:
            wrong = [str(one["loc"][0]) for one in error.errors()]
        if self.strict:
            raise unreadable("A record", *wrong)
        fields |= dict.fromkeys(wrong) | {"damaged": tuple(dict.fromkeys(self.fields + wrong))}
        return kind.model_construct(**fields)


def readable(store: Store, stored: bytes, what: str) -> bool:
    """For a framework's list, which has no way to show a damaged entry, and so leaves it out."""
    damage = Damage(store)
    damage.unpack("value", stored)
    if damage.fields:
        log.error("%s is damaged, and is left out of a list", what)
    return not damage.fields


def whole(record: R, what: str, *, unless: bool = False) -> R:
    """For code that may act on what `record` holds."""
    if not unless and (fields := getattr(record, "damaged", ())):
        raise unreadable(what, *fields)
    return record


def unreadable(what: str, *fields: str) -> UnreadableValue:
    return UnreadableValue(
        f"{what} is damaged: its {', '.join(fields)} cannot be read. Restore it from a backup, or "
        "remove it. `outlive doctor` lists what is damaged."
    )

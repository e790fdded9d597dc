"""A value that is cut short or has a flipped bit costs only the record that it is part of.

Lists serve that record among the others, with those fields empty and named in `damaged`. `get`
raises `UnreadableValue`, but for a run, an effect, a wait or a schedule, `allow_damaged=True`
returns it as a list would. A notice holds its records as a list would, so a handler checks
`damaged` before it acts on one.

- **A run,** or its steps or plan, also has an event of the kind `damaged`. You can cancel, prune or
  erase it, or delete its thread. Asking for a damaged output raises.
- **An effect** can be resolved if it is unknown. It is never sent again for lack of its result.
- **A wait** cannot be answered, since nobody can see what it asks. Cancel its run.
- **A schedule** with a damaged input makes runs that fail. Declare it again, or delete it.
- **A memory** is marked in `list`, `versions` and `recall`, and left out of frameworks' searches
  and models' tools. Remember it again, or forget it.
- **Settings** are marked in `versions`. `update` with `if_version=` goes on without that part.
- **A message** is marked, as is its thread if it was the preview. A framework that reads it gets
  `UnreadableValue`. Delete the thread.
- **ADK's state and artifacts** are left out of its lists, which is logged, and reading one raises.
  Set it again, or delete it.
- **An A2A task** is listed with its id, its state and `{"damaged": true}` as metadata. Delete it,
  or save it again.

A run that needs a damaged part of its own record, or of a child's result, fails with
`UnreadableValue` and sends nothing more. Neither its code nor its model can catch that.

A row that a worker cannot deal with, such as a schedule whose rule does not parse, is logged and
put off by a minute at a time. A stored time beyond the calendar is shown as year 1 or 9999.

Every value is written with a checksum, or with its authentication tag if it is encrypted. Release
0.1 wrote values under 4 KB, and those that do not compress, without one, so a flipped bit that
leaves valid JSON goes unnoticed in those. Other columns, such as names and times, have only the
database's own protection: turn on PostgreSQL's data checksums.
"""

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

"""A conversation in one form, whichever framework has held it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from outlive import values
from outlive.db.records import Record
from outlive.errors import UnstorableValue

T = TypeVar("T")


class ToolUse(Record):
    """A call of a tool, as a model asked for it."""

    id: str
    name: str
    args: Any = None
    """Usually a dict. It is the model's own text if that was not JSON."""


class Message(Record):
    """One message of a thread, in the same form for every framework."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: tuple[ToolUse, ...] = ()
    """The tool calls that a reply asks for."""
    call_id: str | None = None
    """In a tool's message: the id of the call whose result it is."""
    id: str = ""
    """Unique in its thread. `ledger.threads.fork` takes it as `at=`."""
    agent: str | None = None
    """The agent that wrote it, where the framework keeps that."""
    at: datetime | None = None
    """When it was written, where the framework keeps that."""
    attachments: tuple[str, ...] = ()
    """What it holds besides text: a media type, or the framework's word, for each."""
    withheld: bool = False
    """Access to what it drew on was revoked, and a notice stands in its place."""
    damaged: tuple[str, ...] = ()
    """Not empty if the message stands in for an item of the history that could not be read."""


class Items(Generic[T]):
    """The items of a request to a model, in one framework."""

    def identify(self, item: T) -> str:
        """Text that is the same for this item in every request, and seldom for another."""
        raise NotImplementedError

    def message(self, text: str) -> T:
        """A user's message."""
        raise NotImplementedError

    def read(self, item: T) -> Sequence[Message]:
        """The messages in it. A model's reasoning is none."""
        raise NotImplementedError

    def rewrite(self, item: T, messages: Sequence[Message]) -> T:
        """A copy that says these in place of what `read` gave, one for one.

        Of one that is `withheld` nothing else may remain: no reasoning, attachment or raw form.
        """
        raise NotImplementedError

    def rewritten(self, items: Sequence[T], changes: Mapping[int, Sequence[Message]]) -> list[T]:
        """`rewrite` by position. For a framework in which a change concerns its neighbours too."""
        return [
            self.rewrite(one, changes[n]) if n in changes else one for n, one in enumerate(items)
        ]

    @property
    def can_read(self) -> bool:
        return type(self).read is not Items.read


def as_text(value: Any) -> str:
    """A tool's result, as a message's text."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(values.plain(value), ensure_ascii=False)
    except UnstorableValue:
        return str(value)


def as_args(given: Any) -> Any:
    """A call's arguments, which a provider may give as JSON text."""
    try:
        return json.loads(given or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return given

"""Taking in a conversation, each turn as a memory that is also found by its neighbours' words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outlive.base.names import digest
from outlive.db import Store, Tx
from outlive.memory.drafts import Draft
from outlive.memory.model import Shelf
from outlive.memory.reading import is_live
from outlive.memory.tables import SLOTS, memories
from outlive.memory.writing import Source, Writer


class Turn(NamedTuple):
    name: str
    exchange: str
    """Shared by the turns that are taken back together."""
    draft: Draft | None
    """None for a turn without text, which may still mark where its exchange began."""
    is_users: bool = False
    other_name: str | None = None
    """If it is stored under this one, it is not stored again."""


@dataclass
class Conversation:
    """All or part of a conversation. What is stored already and not mentioned here stays."""

    name: str
    thread: str | None
    turns: Sequence[Turn]
    retracted: Sequence[str] = ()
    """The names of turns that were taken back."""
    rewound_to: Sequence[str] = ()
    """Exchanges that were taken back, with all that is stored after them."""
    updates: bool = True
    """A turn that is stored already takes on its draft."""
    check: Callable[[Tx], None] = lambda _: None
    """Joins the transaction before any change, and raises if it must not be taken in."""

    def keys(self, shelf: Shelf) -> list[bytes]:
        return [shelf.key_of(turn.name) for turn in self.turns]


def take_in(
    writer: Writer, store: Store, conversation: Conversation, of_agent: Source, of_user: Source
) -> None:
    shelf, keys = writer.shelf, conversation.keys(writer.shelf)
    key = digest("conversation", *shelf, conversation.name)
    stored = writer.tx.find(memories, conversation=key)
    writer.know(stored)
    writer.has_turns = True

    others = [shelf.key_of(turn.other_name or turn.name) for turn in conversation.turns]
    rewound = {digest(exchange) for exchange in conversation.rewound_to}
    cut = min((row.seq for row in stored if row.exchange in rewound), default=None)
    retracted, given = {shelf.key_of(name) for name in conversation.retracted}, {*keys, *others}
    kept = []
    for row in stored:
        taken_back = row.key in retracted or (cut is not None and row.seq >= cut)
        forgotten = row.payload is None and row.version > 0
        if taken_back and row.key not in given and not forgotten:
            writer.remove(row)
        else:
            kept.append(row)

    begun = {row.exchange for row in kept}
    last = max((row.slot for row in kept if row.version > 0), default=None)
    writer.load(given)
    for turn_key, other, turn in zip(keys, others, conversation.turns, strict=True):
        if other != turn_key and (copy := writer.row(other)) is not None and copy.version > 0:
            turn_key = other
        row, exchange = writer.row(turn_key), digest(turn.exchange)
        source = of_user if turn.is_users else of_agent
        place = {"conversation": key, "exchange": exchange}
        if turn.draft is None:
            if row is None and exchange not in begun:
                writer.add(turn_key, **place)
        elif row is None or row.version == 0:
            # The last slots of a range stay free, so that two conversations never adjoin.
            last = writer.next_slot if last is None or last % SLOTS > SLOTS - 10 else last + 1
            writer.put(store, turn_key, turn.draft, source, **place, slot=last)
        elif conversation.updates and is_live(writer.tx, row):
            writer.put(store, turn_key, turn.draft, source)
        begun.add(exchange)

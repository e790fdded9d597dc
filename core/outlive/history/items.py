"""A thread's items, ordered by sequence number and never by a clock."""

from collections.abc import Sequence
from typing import NamedTuple

from outlive.db import Row, Tx
from outlive.history import threads
from outlive.history.tables import items


class Item(NamedTuple):
    payload: bytes
    """Already sealed."""
    ref: bytes | None = None
    stamp: float | None = None


def append(tx: Tx, thread: Row, batch: Sequence[Item]) -> Row:
    """Add `batch` to a locked thread, and return the thread's row as it is afterwards."""
    rows = [
        {"thread": thread.key, "seq": seq, **item._asdict()}
        for seq, item in enumerate(batch, thread.last_seq + 1)
    ]
    tx.insert_many(items, rows)
    return threads.advance(tx, thread, len(batch))

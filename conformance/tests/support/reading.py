"""What a chat page makes of a run's events, and what a database holds."""

import sqlalchemy as sa

from outlive.adapter import flow, store_of
from outlive.db.declared import metadata
from outlive.db.schema import Payload


def page(events):
    """The text of each reply that stands."""
    replies = {}
    for event in events:
        if event.kind == "text":
            replies[event.message] = replies.get(event.message, "") + event.text
        elif event.kind == "discard":
            del replies[event.message]
    return list(replies.values())


def outline(events):
    """All that is not text or a status."""
    return [
        (str(e.kind), e.call.name if e.call else e.wait.tool if e.wait else e.status)
        for e in events
        if e.kind not in ("text", "status")
    ]


def rows(ledger, table):
    query = sa.select(metadata.tables[table])
    return flow.run(store_of(ledger).read(lambda tx: tx.all(query)))


def places_of(ledger, text):
    """The columns in which the text can be found."""
    found = set()
    for table in metadata.tables.values():
        for row in rows(ledger, table.name):
            for column, value in zip(table.c, row, strict=True):
                if value is not None and isinstance(column.type, Payload):
                    value = store_of(ledger).unseal(value)
                if text.encode() in (value if isinstance(value, bytes) else str(value).encode()):
                    found.add(str(column))
    return found

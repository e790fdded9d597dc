"""Forgetting or correcting the memory that a model names."""

import contextlib

from outlive.base.names import digest
from outlive.db import Row, Store
from outlive.memory.drafts import Draft, content_of
from outlive.memory.reading import is_live
from outlive.memory.writing import Source, Writer


def ref_for(text: str) -> str:
    """For a memory that a model gives no ref. One that repeats itself then adds nothing."""
    return digest(text).hex()[:12]


def correct(writer: Writer, store: Store, name: str, text: str, source: Source) -> str | None:
    """Without a `text`, forget it. Gives the id of what was forgotten or is stored, if anything."""
    if (row := _named(writer, name)) is None:
        return None
    if not text:
        writer.forget(row)
        return str(row.key.hex())
    old = content_of(store, row)
    ref = old.get("ref")
    # Its conversation, or its old text, may be stored again, and must not undo the correction.
    if row.conversation is not None or not ref or ref == ref_for(old["text"]):
        writer.forget(row)
        ref = ref_for(text)
    draft = Draft(
        text,
        ref=ref,
        category=row.category,
        importance=old["importance"],
        # A framework's item has its whole value there, with what was wrong.
        metadata=None if "native" in old and row.conversation is None else old.get("metadata"),
        ttl=row.expires_at and row.expires_at - writer.tx.now,
        happened_at=old.get("happened_at"),
    )
    return writer.put(store, writer.shelf.key_of(ref), draft, source).id


def _named(writer: Writer, name: str) -> Row | None:
    """By its ref or its id. An id may be of any shelf."""
    keys = [writer.shelf.key_of(name)]
    with contextlib.suppress(ValueError):
        keys.append(bytes.fromhex(name))
    rows = (row for row in map(writer.row, keys) if row is not None and row.shelf == writer.id)
    return next((row for row in rows if is_live(writer.tx, row)), None)

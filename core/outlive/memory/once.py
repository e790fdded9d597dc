"""Making a write once, though its caller or a replayed run may ask for it again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from outlive.base.names import digest, user_key
from outlive.db import Store, Tx
from outlive.kernel.attempt import current_attempt
from outlive.memory.model import MemoryConflict, Shelf
from outlive.memory.tables import receipts


class Receipt(NamedTuple):
    key: bytes
    shelf: Shelf
    run: bytes | None = None
    request: bytes | None = None


def in_run(shelf: Shelf, about: Callable[[], bytes], *, idempotent: bool) -> Receipt | None:
    """The receipt by which a replay knows this write, which is the n-th of its kind in its place.

    Outside any place a repeat cannot be told from a replay. There a write that is `idempotent` is
    simply made again, and any other is made once in the run.
    """
    attempt = current_attempt()
    if attempt is None:
        return None
    place = attempt.locate()
    if place is None and idempotent:
        return None
    what = about().hex()
    where = what if place is None else place.key("memory", shelf.key.hex(), what)
    return Receipt(digest("replay", attempt.key.hex(), *shelf, where), shelf, attempt.key)


def once(tx: Tx, store: Store, receipt: Receipt | None, write: Callable[[], Any]) -> Any:
    """What `write` returns, or returned the first time. Call it under the shelf's lock."""
    if receipt is None:
        return write()
    if (first := tx.get(receipts, key=receipt.key)) is not None:
        if first.request != receipt.request:
            raise MemoryConflict(
                "This key was used for a batch with other memories. Give each batch its own key."
            )
        return store.unpack(first.answer)
    answer = write()
    tx.insert(
        receipts,
        key=receipt.key,
        user_key=user_key(receipt.shelf.tenant, receipt.shelf.user),
        run=receipt.run,
        request=receipt.request,
        answer=store.pack(answer, "The answer to a batch"),
    )
    return answer

"""When a replay asks the same question, though it shows a new id or the present time."""

from collections.abc import Callable
from typing import Any

from outlive import values
from outlive.db import Store, Tx
from outlive.runs.tables import contents, steps
from outlive.values import freshness


def is_same(old: Any, then: float, new: Any, now: float, known: Callable[[], set[str]]) -> bool:
    """Whether what was shown `then` differs from what is shown `now` only in fresh ids and times.

    An id that is `known` to the run was not made for the question: it names something.
    """
    ids = freshness.renewed_ids(values.plain(old), then, values.plain(new), now)
    return ids is not None and (not ids or known().isdisjoint(id for pair in ids for id in pair))


def known_ids(tx: Tx, store: Store, run_key: bytes) -> set[str]:
    """Those in the run's input and data, and in the replies and results that it has recorded."""
    content = tx.get(contents, run=run_key)
    packed = [content.input, content.data, *(row.value for row in tx.find(steps, run=run_key))]
    return freshness.ids_in([store.unpack(one, strict=False) for one in packed])

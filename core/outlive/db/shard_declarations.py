"""Storing what a process has declared in every shard, since one without the code may write to any.

The first shard is the last to get it. So what that has is known to all, and a process that declares
nothing new can do without a shard that is away.
"""

import json
from collections.abc import Sequence

from sqlalchemy import select

from outlive.base.flow import Flow
from outlive.db.backend import Op
from outlive.db.database import Database, Read, Write
from outlive.db.query import Query
from outlive.db.schema import meta
from outlive.db.tx import Tx
from outlive.errors import DatabaseError

_DECLARED = Query(select(meta.c.handlers, meta.c.namespaces))


class _IsNew(Exception):
    """It rolls the trial back."""


def _declared(tx: Tx) -> set[str]:
    return {str(one) for stored in tx.tuples(_DECLARED)[0] for one in json.loads(stored or "[]")}


def spread(database: Database, pending: Sequence[Op[None]], count: int) -> Flow[None]:
    def store(tx: Tx) -> None:
        for op in pending:
            op(tx)

    def try_out(tx: Tx) -> set[str]:
        before = _declared(tx)
        store(tx)
        if _declared(tx) != before:
            raise _IsNew
        return before

    try:
        known = yield Write(database, try_out, 0)
    except _IsNew:
        for shard in reversed(range(count)):
            yield Write(database, store, shard)
        return
    for shard in range(1, count):
        try:
            is_behind = (yield Read(database, _declared, True, shard)) != known
        except DatabaseError:
            continue
        if is_behind:  # another declaration was cut short
            yield Write(database, store, shard)

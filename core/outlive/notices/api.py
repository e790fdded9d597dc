"""`ledger.handlers`: those that the database knows, whichever process declared them."""

import builtins

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name
from outlive.db import Store, Tx
from outlive.db.schema import meta
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.notices import handlers
from outlive.notices.handlers import Handler


class Handlers:
    """The database's list of the functions that are declared with `@ledger.on`.

    A handler is added by the first write of a process that declares it, such as a worker's start,
    and hears of what happens from then on. When you delete or rename one, `remove` it, or its
    notices pile up. `outlive status` shows a handler that is failing or that no worker serves, and
    `ledger.runs.list(agent=name)` has its runs.

    While the list is empty, notices cost nothing. Otherwise each write to PostgreSQL takes one more
    round trip.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def list(self) -> Flow[builtins.list[Handler]]:
        """Every handler, or on a scoped ledger those that are told of its tenant."""
        store = self._store
        if store.database.pending:
            yield from store.write(lambda _: None)
        known: dict[Handler, None] = {}
        for shard in (yield from Store(store.database).shards()):
            row = yield from shard.read(lambda tx: tx.get(meta, id=1), single=True)
            known.update(dict.fromkeys(handlers.parse(row.handlers)))
        own = store.own_tenant
        return [one for one in known if own is None or one.tenant in (None, own)]

    @operation
    def remove(self, name: str, *, by: str | None = None) -> Flow[bool]:
        """Make no more notices for a handler whose code is gone. False if there was none.

        One that was declared on a scoped ledger is removed through that.
        """
        store, name = self._store, check_name(name, "The handler's name")
        decider, home = Decider(store, by), (yield from store.layout()).shard_of(store.tenant)

        def remove(tx: Tx) -> bool:
            if (found := handlers.remove(tx, name, store.own_tenant)) and tx.shard == home:
                decider.note_if_named(tx, Action.REMOVE_HANDLER, Subject(name))
            return found

        was_there = False
        for shard in (yield from Store(store.database).shards()):
            was_there |= yield from shard.write(remove)
        return was_there

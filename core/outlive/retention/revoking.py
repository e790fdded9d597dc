"""`ledger.revoke`. It can be repeated, and finishes what an interrupted call began."""

from functools import partial

from sqlalchemy import bindparam, select

from outlive.base.flow import Flow
from outlive.base.names import check_name, check_optional_name, user_key
from outlive.citations import log
from outlive.citations.tables import citations
from outlive.db import Query, Store, Tx
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.retention.model import Revoked


def revoke(store: Store, source: str, user: str | None, by: str | None) -> Flow[Revoked]:
    from outlive.memory import withholding

    tenant, actor = store.tenant, check_optional_name(by, "by")
    key = log.source_key(tenant, check_name(source, "The source"))
    whose = user_key(tenant, check_optional_name(user, "user"))
    decider, subject = Decider(store, by), Subject(key.hex(), user_key=whose)
    citing = select(citations.c.turn).where(citations.c.source == bindparam("source")).distinct()
    theirs = citing if whose is None else citing.where(citations.c.user_key == whose)

    def commit(tx: Tx) -> list[bytes]:
        log.take_turn(tx, tenant)
        log.add_revocation(tx, tenant, key, whose, actor)
        decider.note_if_named(tx, Action.REVOKE, subject, {"source": source, "user": user})
        return [turn for (turn,) in tx.tuples(theirs, source=key)]

    linking, runs, memories = Query(citing), set[str](), 0

    def reach(tx: Tx, turn: bytes) -> tuple[set[str], int, set[bytes]]:
        """Its runs that were not reached before, their memories, and the threads that cite them."""
        log.take_turn(tx, tenant)
        found, further = log.revoked_runs(log.read(tx, store, turn)) - runs, set[bytes]()
        for id in sorted(found):
            if linked := tx.tuples(linking, source=log.link_key(tenant, id)):
                log.revoke_link(tx, tenant, id)
                further.update(turn for (turn,) in linked)
        return found, withholding.withhold(tx, store, tenant, sorted(found)), further

    left = set((yield from store.write(commit, fenced=False)))
    while left:
        found, count, further = yield from store.write(
            partial(reach, turn=left.pop()), fenced=False
        )
        runs |= found
        left |= further
        memories += count
    return Revoked(runs=len(runs), memories=memories)

"""`ledger.revoke`. It can be repeated, and finishes what an interrupted call began."""

from sqlalchemy import func, select

from outlive.base.flow import Flow
from outlive.base.names import check_name, check_optional_name, user_key
from outlive.citations import log
from outlive.citations.tables import citations, revocations
from outlive.db import Row, Store, Tx
from outlive.retention import tombstones
from outlive.retention.model import Revoked


def revoke(store: Store, source: str, user: str | None, by: str | None) -> Flow[Revoked]:
    from outlive.memory import withholding

    tenant, actor = store.tenant, check_optional_name(by, "by")
    key = log.source_key(tenant, check_name(source, "The source"))
    whose = user_key(tenant, check_optional_name(user, "user"))
    latest = select(func.max(revocations.c.number)).where(revocations.c.tenant == tenant)

    def commit(tx: Tx) -> None:
        log.take_turn(tx, tenant)
        number = (tx.scalar(latest) or 0) + 1
        tx.insert(
            revocations,
            tenant=tenant,
            number=number,
            source=key,
            user_key=whose,
            actor=actor,
            at=tx.now,
        )

    runs: set[str] = set()

    def withhold(tx: Tx, thread: Row) -> int:
        log.take_turn(tx, tenant)
        runs.update(found := log.revoked_runs(log.read(tx, store, thread.turn)))
        return withholding.withhold(tx, store, tenant, sorted(found))

    yield from store.write(commit, fenced=False)
    citing = select(citations.c.turn).where(citations.c.source == key).distinct()
    citing = citing if whose is None else citing.where(citations.c.user_key == whose)
    memories = yield from tombstones.in_batches(store, citing, withhold, size=1)
    return Revoked(runs=len(runs), memories=memories)

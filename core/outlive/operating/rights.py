"""The check that a PostgreSQL role may use every table of the ledger."""

from sqlalchemy import func, select

from outlive.db import Tx, grants
from outlive.db.location import PostgresServer
from outlive.ledger import Ledger
from outlive.operating.findings import Findings, Level


def rights(ledger: Ledger) -> Findings:
    def advice(tx: Tx) -> str | None:
        return grants.advice(tx, tx.schema or tx.scalar(select(func.current_schema())))

    database = ledger._store.database
    if isinstance(database.location, PostgresServer):
        # A read would open the ledger, which may be what this role cannot do.
        if lacking := database.backend.migrate(advice):
            yield Level.FAILED, lacking
        else:
            yield Level.OK, "This role has every right that the ledger needs."

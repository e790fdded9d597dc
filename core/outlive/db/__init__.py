"""The database layer: everything that differs between SQLite and PostgreSQL is in here."""

from outlive.db.query import Clock, Query
from outlive.db.schema import Payload, Secret, metadata
from outlive.db.store import Store
from outlive.db.tx import Row, Tx

__all__ = ["Clock", "Payload", "Query", "Row", "Secret", "Store", "Tx", "metadata"]

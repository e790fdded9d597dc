from collections.abc import Callable

from pydantic import SecretStr
from sqlalchemy import Column, Double, Integer, LargeBinary, Table, Text, bindparam, select

from outlive.base.names import check_name, digest
from outlive.db import Payload, Query, Row, Secret, Store, Tx, metadata
from outlive.db.damage import Damage
from outlive.db.records import moment
from outlive.settings.model import AgentSettings

# Versions are never changed or removed: a run that started with one may be resumed at any time.
settings = Table(
    "outlive_settings",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("content", Payload, nullable=False),
    Column("secrets", Secret),
    Column("actor", Text, nullable=False),
    Column("created_at", Double, nullable=False),
)

_LATEST = Query(
    select(settings)
    .where(settings.c.key == bindparam("key"))
    .order_by(settings.c.version.desc())
    .limit(1)
)


def settings_key(tenant: str, agent: str) -> bytes:
    return digest("settings", tenant, check_name(agent, "The agent's name"))


def find(tx: Tx, key: bytes, version: int | None) -> Row:
    """That version, or the latest; None if there is none."""
    if version is None:
        return tx.first(_LATEST, key=key)
    return tx.get(settings, key=key, version=version) if version else None


def latest_soon(tx: Tx, key: bytes) -> Callable[[], Row]:
    return tx.guess_unchanged(_LATEST, key=key)


def view(store: Store, agent: str, row: Row, *, strict: bool = True) -> AgentSettings:
    if row is None:
        return AgentSettings(agent=agent)
    damage = Damage(store, strict=strict)
    secrets = damage.read("secrets", lambda: dict(store.unpack(row.secrets) or {}), {})
    return damage.record(
        AgentSettings,
        agent=agent,
        version=row.version,
        values=damage.read("values", lambda: dict(store.unpack(row.content)), {}),
        secrets={name: SecretStr(secret) for name, secret in secrets.items()},
        by=row.actor,
        at=moment(row.created_at),
    )

"""Which runs a list holds, as conditions that an index serves."""

from sqlalchemy import ColumnElement

from outlive.base.names import check_name, user_key
from outlive.db.records import member
from outlive.db.schema import spelled
from outlive.runs.model import ENDED, RunStatus
from outlive.runs.tables import IS_KEPT, IS_KEPT_AND_ENDED, run_key, runs, turn_key


def listed(
    tenant: str,
    status: str | None = None,
    agent: str | None = None,
    thread: str | None = None,
    user: str | None = None,
    parent: str | None = None,
) -> list[ColumnElement[bool]]:
    where: list[ColumnElement[bool]] = [IS_KEPT_AND_ENDED if status in tuple(ENDED) else IS_KEPT]
    # These keys hold their tenant. Naming that too would draw SQLite to the tenant's index.
    if thread is None and user is None and parent is None:
        where.append(runs.c.tenant == tenant)
    if status is not None:  # spelled, or PostgreSQL may settle on one plan for common and rare ones
        where.append(runs.c.status.in_(spelled([member(RunStatus, status, "status")])))
    if agent is not None:
        where.append(runs.c.agent == check_name(agent, "agent"))
    if thread is not None:
        where.append(runs.c.turn == turn_key(tenant, check_name(thread, "thread")))
    if user is not None:
        where.append(runs.c.user_key == user_key(tenant, check_name(user, "user")))
    if parent is not None:
        where.append(runs.c.parent == run_key(tenant, parent))
    return where

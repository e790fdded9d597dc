"""Which effects a list holds, as conditions that an index serves."""

from sqlalchemy import ColumnElement, select

from outlive.base.names import check_name
from outlive.db.records import member
from outlive.db.schema import spelled
from outlive.effects.model import EffectState
from outlive.effects.tables import IS_KEPT_AND_SETTLED, IS_LISTED, SETTLED, calls, effects
from outlive.runs.tables import run_key


def listed(
    tenant: str,
    state: str | None = None,
    name: str | None = None,
    run_id: str | None = None,
    flagged: bool | None = None,
) -> list[ColumnElement[bool]]:
    ours = effects.c.tenant == tenant
    if flagged or run_id is not None:
        ours = effects.c.tenant + "" == tenant  # or SQLite goes through all of the tenant's
    where = [IS_KEPT_AND_SETTLED if state in SETTLED else IS_LISTED, ours]
    if state is not None:  # spelled, or PostgreSQL may settle on one plan for common and rare ones
        where.append(effects.c.state.in_(spelled([member(EffectState, state, "state")])))
    if name is not None:
        where.append(effects.c.name == check_name(name, "name"))
    if run_id is not None:
        met = select(calls.c.effect).where(calls.c.run == run_key(tenant, run_id))
        where.append(effects.c.key.in_(met))
    if flagged is not None:
        few = select(effects.c.key).where(effects.c.flagged)
        where.append(effects.c.key.in_(few) if flagged else ~effects.c.flagged)
    return where

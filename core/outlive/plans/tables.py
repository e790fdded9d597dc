from pydantic import ValidationError
from sqlalchemy import Column, LargeBinary, Table

from outlive.db import Payload, Row, Store, Tx, metadata
from outlive.db.damage import unreadable
from outlive.plans.model import Plan

plans = Table(
    "outlive_plans",
    metadata,
    Column("run", LargeBinary, primary_key=True),
    Column("plan", Payload, nullable=False),
    info={"run": "run"},
)


def load(tx: Tx, store: Store, run: bytes, *, strict: bool = False) -> Plan | None:
    row = tx.get(plans, run=run)
    return None if row is None else view(store, row, strict=strict)


def view(store: Store, row: Row, *, strict: bool = False) -> Plan:
    try:
        return Plan.model_validate(store.unpack(row.plan, strict=strict))
    except ValidationError as error:
        raise unreadable("The run", "plan") from error


def save(tx: Tx, store: Store, run: bytes, plan: Plan) -> None:
    # As plain fields, so that the stored form does not depend on where the classes live.
    steps = [{**dict(step), "status": str(step.status)} for step in plan.steps]
    packed = store.pack({**dict(plan), "steps": steps}, "The plan")
    tx.insert(plans, "update", run=run, plan=packed)

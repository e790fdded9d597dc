from sqlalchemy import Column, LargeBinary, Table

from outlive.db import Payload, metadata

plans = Table(
    "outlive_plans",
    metadata,
    Column("run", LargeBinary, primary_key=True),
    Column("plan", Payload, nullable=False),
    info={"run": "run"},
)

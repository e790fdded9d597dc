"""Where and when a run met each thing that it recorded, and whose `reconcile` an effect has."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"
additive = True


def upgrade() -> None:
    op.add_column("outlive_steps", sa.Column("trace", sa.Text(), nullable=True))
    op.add_column("outlive_effect_calls", sa.Column("trace", sa.Text(), nullable=True))
    op.add_column("outlive_effects", sa.Column("reconciler", sa.LargeBinary(), nullable=True))

"""The first schema."""

from alembic import op

from outlive.tables import metadata

revision = "0001"
down_revision = None
additive = False


def upgrade() -> None:
    metadata.create_all(op.get_bind())

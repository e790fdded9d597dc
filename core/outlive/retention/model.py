from outlive.db.records import Record


class Removed(Record):
    """How many records an erasure or a pruning removed. Runs and effects leave tombstones."""

    runs: int = 0
    effects: int = 0
    threads: int = 0
    memories: int = 0
    signals: int = 0
    other: dict[str, int] = {}  # noqa: RUF012
    """Rows of further kinds, such as schedules and user-scoped state and artifacts."""


class Revoked(Record):
    """What a revocation has reached."""

    runs: int
    """How many runs of the threads that it concerns now have something withheld."""
    memories: int
    """How many memories were withheld."""

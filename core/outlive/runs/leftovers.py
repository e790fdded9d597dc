"""What a thread's earlier runs left behind when they ended abnormally."""

from outlive import flow
from outlive.runs import turns
from outlive.runs.attempt import Attempt
from outlive.runs.model import Run
from outlive.runs.views import view


async def unfinished_before(attempt: Attempt) -> list[Run]:
    """The thread's earlier runs that may have left tool calls open, oldest first."""
    if attempt.row.position == 1:
        return []
    store = attempt.store
    return await flow.arun(
        store.read(
            lambda tx: [view(tx, store, r) for r in turns.unfinished_before(tx, attempt.row)]
        )
    )

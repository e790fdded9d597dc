"""What a thread's earlier runs left behind when they ended abnormally.

A run's input is committed before its framework stores it as a message. If the run ends in between,
the thread's next run adds that message before its own.
"""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select

from outlive.base import flow
from outlive.db import Query, Row, Tx
from outlive.kernel.attempt import Attempt
from outlive.runs import journal, turns
from outlive.runs.model import StepKind
from outlive.runs.tables import steps
from outlive.runs.views import view

_STORED = "message stored"
_JOURNAL = Query(
    select(steps.c.kind, steps.c.name).where(steps.c.run == bindparam("run")).distinct()
)


class Unfinished(NamedTuple):
    id: str
    agent: str
    input: Any
    journal: frozenset[tuple[StepKind, str]]
    """The kind and the name of each of its steps."""
    has_input: bool = True
    """False if that is damaged."""


async def unfinished_before(attempt: Attempt) -> list[Unfinished]:
    """The runs that began and ended abnormally since the thread's last good one, oldest first."""
    if attempt.row.position == 1 or attempt.follows_completed:
        return []
    store = attempt.store

    def describe(tx: Tx, row: Row) -> Unfinished:
        entries = frozenset((StepKind(s.kind), s.name) for s in tx.all(_JOURNAL, run=row.key))
        run = view(tx, store, row)
        return Unfinished(row.id, row.agent, run.input, entries, "input" not in run.damaged)

    def read(tx: Tx) -> dict[bytes, Unfinished]:
        return {row.key: describe(tx, row) for row in turns.unfinished_before(tx, attempt.row)}

    def drop_temporary(tx: Tx) -> None:
        for run in found:  # now that the thread has gone on, none of them can be retried
            journal.drop_temporary(tx, run)

    if found := await flow.arun(store.read(read)):
        await flow.arun(store.write(drop_temporary))
    return list(found.values())


async def split_unstored(
    runs: Sequence[Unfinished], has_stored: Callable[[Unfinished], bool | Awaitable[bool]]
) -> tuple[Sequence[Unfinished], Sequence[Unfinished]]:
    """The runs whose messages reached the thread, and then those whose messages have yet to.

    `has_stored` is the framework's evidence about one run. It speaks for those before it too,
    because a run adds their messages first.
    """
    count = len(runs)
    for run in reversed(runs):
        if (StepKind.NOTE, _STORED) in run.journal:
            break
        ask = functools.partial(has_stored, run)
        if run.has_input and await flow.arun(flow.call(ask, inline=True)):
            break
        count -= 1
    return runs[:count], [run for run in runs[count:] if run.has_input]


async def note_stored(attempt: Attempt) -> None:
    """For a run that fails with its message stored, which must not outlive a deleted history."""
    await attempt.record.aio(_STORED, None, kind=StepKind.NOTE, name=_STORED)

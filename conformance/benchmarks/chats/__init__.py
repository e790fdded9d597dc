"""A chat in each framework, over a model that answers at once with 1 KB.

Each module has `ways(ledger)`. They also run on the released code, so those of the frameworks
that it has use only its API.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from harness import check, text

from outlive import Durable

Turn = Callable[[str], Awaitable[object]]
"""Sends a message on a thread."""


class Ways(NamedTuple):
    store: Turn
    """The framework's own runner, over Outlive's store."""
    durable: Turn


def durably(agent: Durable) -> Turn:
    async def turn(thread: str) -> None:
        run = await agent.run(text(), thread=thread, user="ann")
        check(len(run.text or "") == 1024, "the model's reply")

    return turn

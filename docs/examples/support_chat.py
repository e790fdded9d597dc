"""A chat with a support agent, which is the same for each framework's example beside this file."""

import asyncio
import tempfile
from collections.abc import Callable
from pathlib import Path

from outlive import Durable, Ledger

ORDERS = {"17": {"item": "teapot", "cents": 2500}}


def look_up(order_id: str) -> str:
    """Look up an order."""
    return str(ORDERS.get(order_id, "There is no such order."))


async def chat(build: Callable[[Ledger], Durable], database: Path) -> None:
    message = "Please refund order 17. I prefer contact by email."
    async with Ledger(database) as ledger:
        support = build(ledger)
        run = await support.run(message, thread="monday", user="ann", run_id="msg-1")
        print(f"run: {run.status}")

    # The run is in the database, so what follows could be another process, days later.
    async with Ledger(database) as ledger:
        support = build(ledger)
        for wait in await ledger.waits.list.aio(status="open"):
            print(f"bob approves: {wait.tool} {wait.args}")
            await ledger.waits.approve.aio(wait.id, by="bob")
        run = await support.resume("msg-1")
        print(f"agent: {run.text}")

        # A message that is delivered twice gets the same answer, and no second refund.
        run = await support.run(message, thread="monday", user="ann", run_id="msg-1")
        print(f"agent, asked again: {run.text}")

        run = await support.run("How will you contact me?", thread="friday", user="ann")
        print(f"agent: {run.text}")
        for memory in await ledger.memory.list.aio(user="ann"):
            print(f"remembered: {memory.text}")


def play(build: Callable[[Ledger], Durable]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(chat(build, Path(folder) / "support.db"))

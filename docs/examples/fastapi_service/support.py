"""The agent. It knows nothing of HTTP, so any worker can continue any of its runs."""

import os
from dataclasses import dataclass
from typing import Any

from agents import Agent, RunContextWrapper, function_tool
from psycopg_pool import AsyncConnectionPool
from stand_ins import Bank, StandInModel

from outlive import Applied, CurrentRun, Effect, Ledger, NotApplied, current_effect
from outlive_openai_agents import durable

URL = os.environ["DATABASE_URL"]
MODEL = StandInModel()  # For a real model, put its name here and set OPENAI_API_KEY.

# None of these connects yet, so gunicorn may fork after making them.
ledger = Ledger(URL, lease=float(os.environ.get("LEASE", "15")))
pool = AsyncConnectionPool(URL, min_size=1, max_size=8, open=False)
bank = Bank(URL)


@dataclass
class Desk:
    pool: AsyncConnectionPool
    tenant: str
    user: str | None

    async def price(self, order_id: str) -> int | None:
        """None unless the order is this user's."""
        query = "SELECT cents FROM orders WHERE tenant = %s AND customer = %s AND id = %s"
        async with self.pool.connection() as db:
            row = await (await db.execute(query, (self.tenant, self.user, order_id))).fetchone()
        return None if row is None else int(row[0])


async def find_refund(effect: Effect) -> Applied | NotApplied:
    """Asked when a process died without hearing from the bank."""
    receipt = await bank.find(reference=effect.key)
    return NotApplied() if receipt is None else Applied(receipt)


@ledger.effect(intent="refund:{order_id}", approval=True, reconcile=find_refund)
async def pay_back(order_id: str, cents: int) -> str:
    return await bank.refund(order_id, cents, reference=current_effect().key)


@function_tool
async def refund(desk: RunContextWrapper[Desk], order_id: str) -> str:
    """Refund one of the customer's orders in full."""
    # Outside the effect, so that a failed lookup cannot put the refund in doubt.
    cents = await desk.context.price(order_id)
    if cents is None:
        return f"You have no order {order_id}."
    return f"Refunded {cents} cents, receipt {await pay_back(order_id, cents)}."


def options(run: CurrentRun) -> dict[str, Any]:
    return {"context": Desk(pool, run.tenant, run.user)}


agent = Agent[Desk](name="support", instructions="Help with orders.", model=MODEL, tools=[refund])
support = durable(agent, ledger, options=options)

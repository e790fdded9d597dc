"""A child node that turns its cancellation into an error."""

import asyncio

from google.adk.workflow import Workflow, node

from outlive import current_run
from outlive_adk import durable


async def test_a_timeout_takes_the_same_branch_on_replay(ledger):
    sent = []

    @ledger.effect
    async def ship(way):
        sent.append(way)

    @node
    async def quote():
        try:
            await (asyncio.Future() if current_run().attempt == 1 else asyncio.sleep(0))
        except asyncio.CancelledError:
            raise ConnectionError("The quote was cut off.") from None
        return "air"

    @node(rerun_on_resume=True)
    async def order(ctx):
        try:
            way = await asyncio.wait_for(ctx.run_node(quote), 0.5)
        except Exception:
            way = "road"
        await ship(way)
        return await current_run().ask.aio("Go on?")

    agent = durable(Workflow(name="shop", edges=[("START", order)]), ledger)
    ledger.waits.answer((await agent.run("Go", run_id="r")).waits[0], "yes", by="ann")
    assert ((await agent.resume("r")).status, sent) == ("completed", ["road"])

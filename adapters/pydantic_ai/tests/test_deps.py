"""What tools change in `deps` is there again when a run continues."""

from dataclasses import dataclass

import pytest
from pydantic_ai import Agent, RunContext

from outlive import StepKind
from outlive_pydantic_ai import durable


@dataclass
class Cart:
    total: int = 0


@pytest.mark.parametrize("keep", [["total"], "total"], ids=["a list", "one name"])
async def test_a_kept_field_counts_each_call_once_though_one_was_interrupted(
    sqlite_ledger, world, keep
):
    carts, faults = [], [ConnectionError()]

    def options(run):
        carts.append(Cart())
        return {"deps": carts[-1]}

    async def add(ctx: RunContext[Cart], cents: int) -> str:
        ctx.deps.total += cents
        if cents == 1 and faults:
            # If the other call has begun beside this one, let it record a total with this change.
            while not await has_a_result() and ctx.deps.total > 1:
                pass
            raise faults.pop()
        return "added"

    async def has_a_result():
        return any(step.kind is StepKind.TOOL for step in await sqlite_ledger.runs.steps.aio("r"))

    model = world.model([("add", {"cents": 1}), ("add", {"cents": 20})], "Done.")
    agent = Agent(model, name="shop", deps_type=Cart, tools=[add])
    shop = durable(agent, sqlite_ledger, options=options, keep=keep)
    with pytest.raises(ConnectionError):
        await shop.run("Add both", run_id="r")

    assert (await shop.resume("r")).text == "Done."
    assert carts[-1].total == 21

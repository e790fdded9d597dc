"""What tools and context providers do beside their results is there again on a replay."""

import dataclasses

import pytest
from agent_framework import Agent, ContextProvider, FunctionInvocationContext, tool

from outlive import UsageError, current_run
from outlive_agent_framework import OutliveSessionStore, durable

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")

CONFIRM = [("confirm", {})]


@dataclasses.dataclass
class Tally:
    count: int = 0


async def confirm() -> str:
    return await current_run().ask.aio("Go on?")


async def replayed(agent, ledger, **settings):
    desk = durable(agent, ledger, **settings)
    run = await desk.run("Go", thread="t")
    ledger.waits.answer(run.waits[0], "yes", by="ann")
    return await desk.resume(run.id)


async def test_a_providers_tool_keeps_the_objects_that_it_holds_and_spares_shared_ones(world, book):
    defaults = {"language": "en"}

    class Cart(ContextProvider):
        async def before_run(self, *, agent, session, context, state):
            items, tally = state.setdefault("items", []), state.setdefault("tally", Tally())
            state.setdefault("settings", defaults)

            def add(item: str) -> None:
                items.append(item)
                tally.count += 1
                state["settings"] = state["settings"] | {"latest": item}

            context.extend_tools(self.source_id, [add])

    steps = [("add", {"item": "tea"})], CONFIRM, [("add", {"item": "jam"})], "Done."
    agent = Agent(world.model("desk", *steps), tools=[confirm], context_providers=[Cart("cart")])
    await replayed(agent, book)
    assert (await OutliveSessionStore(book).get("t")).state["cart"] == {
        "items": ["tea", "jam"],
        "tally": Tally(2),
        "settings": {"language": "en", "latest": "jam"},
    }
    assert defaults == {"language": "en"}


@pytest.mark.parametrize("guard", ["decorator", "strict"])
async def test_an_effect_that_changed_the_tools_changes_them_on_replay_too(world, book, guard):
    def balance() -> str:
        return "17"

    def log_in(ctx: FunctionInvocationContext) -> None:
        world.note("log in")
        ctx.add_tools([balance])
        ctx.remove_tools("log_in")

    model = world.model("desk", [("log_in", {})], CONFIRM, [("balance", {}), ("log_in", {})], "Ok.")
    agent = Agent(model, tools=[book.effect(log_in) if guard == "decorator" else log_in, confirm])
    await replayed(agent, book, strict=guard == "strict", read_only=["confirm"])
    assert world.heard()[2] == "17" and "not found" in world.heard()[3]
    assert world.events.count("log in") == 1


async def test_a_tool_that_an_effect_made_itself_stops_the_replay_with_advice(world, book):
    @book.effect
    def log_in(ctx: FunctionInvocationContext) -> None:
        ctx.add_tools([tool(lambda: "17", name="balance")])

    model = world.model("desk", [("log_in", {})], CONFIRM, "Ok.")
    with pytest.raises(UsageError, match="log_in added balance"):
        await replayed(Agent(model, tools=[log_in, confirm]), book)


async def test_security_labels_work_but_results_hidden_behind_random_names_are_refused(world, book):
    from agent_framework.security import ContentLabel, SecureAgentConfig  # it warns

    def desk(**settings):
        provider = SecureAgentConfig(enable_policy_enforcement=False, **settings)
        model = world.model("desk", CONFIRM, "Done.")
        return Agent(model, tools=[confirm], context_providers=[provider])

    with pytest.raises(UsageError, match="auto_hide_untrusted=False"):
        await durable(desk(), book).run("Go")
    assert world.events == []
    labelled = desk(auto_hide_untrusted=False, message_labeler=lambda *_: ContentLabel())
    assert (await replayed(labelled, book)).text == "Done."

"""A continued run does not pay by card once it has paid by transfer in the card's place."""

import pytest
from google.adk.agents import Context
from google.adk.tools import AgentTool
from google.adk.workflow import RetryConfig, Workflow, node
from pydantic import BaseModel

from outlive import Applied, EffectFailed, Ledger, Refused
from outlive_adk import durable

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

CARD, TRANSFER = ("card", {}), ("transfer", {})


class Shop:
    def __init__(self, world, ledger, *, declines=True):
        self.world = world

        @ledger.effect
        async def card() -> str:
            """Pay by card."""
            world.note("sent", "card")
            if declines and self.is_first("decline"):
                raise Refused("declined")
            return "card"

        @ledger.effect
        async def transfer() -> str:
            """Pay by transfer."""
            world.note("sent", "transfer")
            return "transfer"

        self.card, self.transfer = card, transfer

    def is_first(self, what):
        self.world.note(what, None)
        return len(self.world.noted(what)) == 1

    def finish(self, *_):
        if self.is_first("finish"):
            raise ConnectionError
        return "done"

    def clerk(self, card, **fields):
        steps = CARD, TRANSFER, self.finish
        return self.world.agent("shop", *steps, tools=[card, self.transfer], **fields)


def tell(tool, args, tool_context, error):
    return {"error": str(error)}


def in_a_tool(shop):
    async def pay() -> str:
        try:
            await shop.card()
        except EffectFailed:
            await shop.transfer()
        return shop.finish()

    return shop.world.agent("shop", ("pay", {}), "done", tools=[pay])


def in_dynamic_nodes(shop):
    async def first():
        return await shop.card()

    async def second():
        return await shop.transfer()

    @node(rerun_on_resume=True)
    async def pay(ctx: Context):
        try:
            await ctx.run_node(first)
        except Exception:
            await ctx.run_node(second)
        return shop.finish()

    return Workflow(name="shop", edges=[("START", pay)])


def in_a_callback(shop):
    async def fall_back(tool, args, tool_context, tool_response):
        if "error" in tool_response:
            await shop.transfer()

    steps = CARD, shop.finish
    return shop.world.agent("shop", *steps, tools=[shop.card], after_tool_callback=fall_back)


def by_the_model(shop):
    return shop.clerk(shop.card)


def by_a_model_that_an_error_callback_told(shop):
    async def card() -> str:
        try:
            return await shop.card()
        except EffectFailed as error:
            raise ValueError("The card was declined.") from error

    return shop.clerk(card, on_tool_error_callback=tell)


@pytest.mark.parametrize(
    "shape",
    [
        in_a_tool,
        in_dynamic_nodes,
        in_a_callback,
        by_the_model,
        by_a_model_that_an_error_callback_told,
    ],
)
def test_a_refusal_stands_once_its_fallback_is_done(world, sqlite_ledger, shape):
    agent = durable(shape(Shop(world, sqlite_ledger)), sqlite_ledger)
    with pytest.raises(ConnectionError):
        agent.run_sync("go", run_id="r")
    assert agent.resume_sync("r").status == "completed"
    assert world.noted("sent") == ["card", "transfer"]


def after_an_error(shop):
    async def card() -> str:
        if shop.is_first("lookup"):
            raise ConnectionError("The card's details could not be read.")
        return await shop.card()

    return shop.clerk(card, on_tool_error_callback=tell)


def after_a_veto(shop):
    def limit(tool, args, tool_context):
        if tool.name == "card" and shop.is_first("veto"):
            return {"error": "Over today's limit."}
        return None

    return shop.clerk(shop.card, before_tool_callback=limit)


@pytest.mark.parametrize("shape", [after_an_error, after_a_veto])
def test_a_call_that_a_callback_answered_is_not_made_on_replay(world, sqlite_ledger, shape):
    agent = durable(shape(Shop(world, sqlite_ledger, declines=False)), sqlite_ledger)
    with pytest.raises(ConnectionError):
        agent.run_sync("go", run_id="r")
    assert agent.resume_sync("r").text == "done"
    assert world.noted("sent") == ["transfer"]


def test_a_callbacks_answer_keeps_its_actions_on_replay(world, sqlite_ledger):
    shop = Shop(world, sqlite_ledger)

    def card() -> str:
        raise ConnectionError

    def hand_over(tool, args, tool_context, error):
        tool_context.actions.transfer_to_agent = "bank"
        return {"error": "down"}

    bank = world.agent("bank", TRANSFER, shop.finish, tools=[shop.transfer])
    fields = {"tools": [card], "sub_agents": [bank], "on_tool_error_callback": hand_over}
    agent = durable(world.agent("shop", CARD, **fields), sqlite_ledger)
    with pytest.raises(ConnectionError):
        agent.run_sync("go", run_id="r")
    assert (agent.resume_sync("r").text, world.noted("sent")) == ("done", ["transfer"])


def test_a_callback_that_answers_an_error_does_not_hide_the_effect_before_it(world, sqlite_ledger):
    shop = Shop(world, sqlite_ledger)

    async def pay() -> str:
        await shop.transfer()
        raise ConnectionError("no receipt")

    root = world.agent("shop", ("pay", {}), repr, tools=[pay], on_tool_error_callback=tell)
    text = durable(root, sqlite_ledger).run_sync("go").text
    assert "no receipt" in text and "transfer was done" in text


def test_a_callback_that_let_a_call_through_cannot_veto_it_on_replay(world, sqlite_ledger):
    @sqlite_ledger.effect
    async def pay() -> str:
        world.note("sent", "pay")
        raise TimeoutError

    def limit(tool, args, tool_context):
        return {"error": "Over today's limit."} if world.noted("sent") else None

    root = world.agent("shop", ("pay", {}), repr, tools=[pay], before_tool_callback=limit)
    agent = durable(root, sqlite_ledger)
    assert agent.run_sync("go", run_id="r").status == "waiting"
    [unknown] = sqlite_ledger.effects.list(state="unknown")
    sqlite_ledger.effects.resolve(unknown, Applied("paid"), by="ann")
    assert agent.resume_sync("r").text == "[[{'result': 'paid'}]]"


AT_ONCE = RetryConfig(max_attempts=2, initial_delay=0)


def retried_function(shop):
    @node(retry_config=AT_ONCE)
    async def pay():
        return shop.finish(await shop.transfer())

    return pay


def retried_agent_whose_answer_was_malformed(shop):
    class Receipt(BaseModel):
        paid: bool

    def answer(heard):
        return "oops" if shop.is_first("finish") else '{"paid": true}'

    fields = {"tools": [shop.transfer], "retry_config": AT_ONCE, "output_schema": Receipt}
    return shop.world.agent("a", TRANSFER, answer, **fields)


def retried_parent_of_an_agent(shop):
    agent = shop.world.agent("a", TRANSFER, shop.finish, tools=[shop.transfer])

    @node(retry_config=AT_ONCE, rerun_on_resume=True)
    async def pay(ctx: Context):
        return await ctx.run_node(agent, "go")

    return pay


def retried_parent_of_an_agent_that_finished(shop):
    agent = shop.world.agent("a", TRANSFER, "done", tools=[shop.transfer])

    @node(retry_config=AT_ONCE, rerun_on_resume=True)
    async def pay(ctx: Context):
        return shop.finish(await ctx.run_node(agent, "go", run_id="order-17"))

    return pay


def retried_agent_whose_model_raised(shop):
    return shop.world.agent("a", TRANSFER, shop.finish, tools=[shop.transfer], retry_config=AT_ONCE)


def retried_parent(shop):
    async def inner():
        return shop.finish(await shop.transfer())

    @node(retry_config=AT_ONCE, rerun_on_resume=True)
    async def pay(ctx: Context):
        return await ctx.run_node(inner)

    return pay


def retried_workflow(shop):
    async def pay():
        return await shop.transfer()

    def finish():
        return shop.finish()

    return Workflow(name="inner", edges=[("START", pay, finish)], retry_config=AT_ONCE)


@pytest.mark.parametrize(
    "shape",
    [
        retried_function,
        retried_agent_whose_answer_was_malformed,
        retried_parent_of_an_agent,
        retried_parent_of_an_agent_that_finished,
        retried_agent_whose_model_raised,
        retried_parent,
        retried_workflow,
    ],
)
def test_a_node_that_adk_retries_repeats_no_effect(world, sqlite_ledger, shape):
    root = Workflow(name="shop", edges=[("START", shape(Shop(world, sqlite_ledger)))])
    assert durable(root, sqlite_ledger).run_sync("go").status == "completed"
    assert (world.noted("sent"), len(world.noted("finish"))) == (["transfer"], 2)


def test_a_retried_agent_that_is_killed_later_goes_on_where_it_was(
    world, sqlite_ledger, sqlite_url
):
    def build(ledger):
        shop = Shop(world, ledger, declines=False)
        steps = TRANSFER, lambda heard: shop.finish() and CARD, repr
        clerk = world.agent("a", *steps, tools=[shop.card, shop.transfer], retry_config=AT_ONCE)
        return durable(Workflow(name="shop", edges=[("START", clerk)]), ledger)

    world.kill("model a 2", lambda: build(Ledger(sqlite_url)).run("go", run_id="r"))
    assert (
        build(sqlite_ledger).resume_sync("r").text
        == "[[{'result': 'transfer'}], [{'result': 'card'}]]"
    )
    assert world.noted("sent") == ["transfer", "card"]


@pytest.mark.parametrize("kind", ["single turn", "agent tool", "workflow"])
def test_a_sub_agent_that_fails_after_an_effect_tells_its_caller_of_both(
    world, sqlite_ledger, kind
):
    shop = Shop(world, sqlite_ledger)
    mode = {"mode": "single_turn"} if kind == "single turn" else {}
    inner = world.agent("a", TRANSFER, shop.finish, tools=[shop.transfer], **mode)
    if kind == "single turn":
        fields = {"sub_agents": [inner]}
    elif kind == "agent tool":
        fields = {"tools": [AgentTool(inner)]}
    else:

        class Request(BaseModel):
            request: str

        edges = [("START", inner.model_copy(update={"name": "b"}))]
        fields = {
            "tools": [Workflow(name="a", description="Pay", input_schema=Request, edges=edges)]
        }
    root = world.agent(
        "shop", ("a", {"request": "pay"}), repr, on_tool_error_callback=tell, **fields
    )
    assert durable(root, sqlite_ledger).run_sync("go").text.count("transfer was done") == 1

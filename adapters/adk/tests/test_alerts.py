"""An error callback that answers nothing has only sent an alert, and the error is tried again."""

import pytest
from google.adk.agents import Context, LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool
from google.adk.workflow import RetryConfig, Workflow, node
from google.genai import types

from outlive_adk import ModelError, durable

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


class Shop:
    """Its card service is down for the first `outages` requests."""

    def __init__(self, world, ledger, outages):
        self.world, self.outages = world, outages
        self.pay, self.gated = world.pay(ledger), world.pay(ledger, name="gated", approval=True)

    def reach(self, *_):
        self.world.note("tried", None)
        if len(self.world.noted("tried")) <= self.outages:
            raise ConnectionError
        return "done"

    async def alert(self, **_):
        await self.pay("alert")

    def clerk(self, failing, **fields):
        async def card():
            self.reach()
            return await self.pay("card")

        fields = {f"on_{failing}_error_callback": self.alert, **fields}
        first = ("card", {}) if failing == "tool" else lambda _: self.reach() and ("card", {})
        return self.world.agent("clerk", first, "done", tools=[card], **fields)


def fail_twice_then_finish(world, agent):
    with pytest.raises(ConnectionError):
        agent.run_sync("go", run_id="r")
    with pytest.raises(ConnectionError):
        agent.resume_sync("r")
    assert agent.resume_sync("r").status == "completed"
    assert world.noted("paid") == ["alert", "card"]


@pytest.mark.parametrize("failing", ["model", "tool"])
def test_an_error_that_was_only_reported_is_tried_again(world, sqlite_ledger, failing):
    fail_twice_then_finish(
        world, durable(Shop(world, sqlite_ledger, 2).clerk(failing), sqlite_ledger)
    )


def test_so_is_one_that_its_callback_raised_again(world, sqlite_ledger):
    shop = Shop(world, sqlite_ledger, 2)

    async def alert(error, **_):
        await shop.alert()
        raise error

    fail_twice_then_finish(
        world, durable(shop.clerk("model", on_model_error_callback=alert), sqlite_ledger)
    )


def test_so_is_that_of_a_workflows_tool_node(world, sqlite_ledger):
    shop = Shop(world, sqlite_ledger, 2)

    class Alerts(BasePlugin):
        on_tool_error_callback = staticmethod(shop.alert)

    async def card():
        shop.reach()
        return await shop.pay("card")

    def begin():
        return {}

    root = Workflow(name="shop", edges=[("START", begin, FunctionTool(card))])
    app = App(name="shop", root_agent=root, plugins=[Alerts("alerts")])
    fail_twice_then_finish(world, durable(app, sqlite_ledger))


def test_so_is_an_error_that_a_model_gave_in_place_of_a_reply(world, sqlite_ledger):
    shop = Shop(world, sqlite_ledger, 1)

    class Busy(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            try:
                yield LlmResponse(content=types.ModelContent(shop.reach()))
            except ConnectionError:
                yield LlmResponse(error_code="BUSY")

    async def alert(llm_response, **_):
        if llm_response.error_code:
            await shop.alert()

    agent = durable(
        LlmAgent(name="a", model=Busy(model="m"), after_model_callback=alert), sqlite_ledger
    )
    with pytest.raises(ModelError):
        agent.run_sync("go", run_id="r")
    assert (agent.resume_sync("r").text, world.noted("paid")) == ("done", ["alert"])


def test_a_node_retries_an_error_that_was_only_reported(world, sqlite_ledger):
    retry = RetryConfig(max_attempts=3, initial_delay=0)
    clerk = Shop(world, sqlite_ledger, 2).clerk("model", retry_config=retry)
    assert (
        durable(Workflow(name="w", edges=[("START", clerk)]), sqlite_ledger).run_sync("go").text
        == "done"
    )
    assert world.noted("paid") == ["alert", "card"]


@pytest.mark.parametrize("failing", ["model", "tool"])
def test_a_reported_error_stands_once_a_parent_has_paid_by_other_means(
    world, sqlite_ledger, failing
):
    shop = Shop(world, sqlite_ledger, 1)

    async def alert(**_):
        await shop.pay(f"alert {len(world.noted('paid'))}")

    clerk = shop.clerk(failing, **{f"on_{failing}_error_callback": alert})

    @node(rerun_on_resume=True)
    async def settle(ctx: Context):
        try:
            return await ctx.run_node(clerk, "go")
        except Exception:
            await shop.pay("bank")
            return await shop.gated("notice")

    agent = durable(Workflow(name="shop", edges=[("START", settle)]), sqlite_ledger)
    sqlite_ledger.waits.approve(agent.run_sync("go", run_id="r").waits[0], by="ann")
    assert agent.resume_sync("r").status == "completed"
    assert world.noted("paid") == ["alert 0", "bank", "notice"]


def test_an_error_stands_if_a_later_callback_paid_and_then_failed(world, sqlite_ledger):
    shop = Shop(world, sqlite_ledger, 1)

    async def by_bank(**_):
        receipt = await shop.pay("bank")
        world.note("filed", None)
        if len(world.noted("filed")) == 1:
            raise TimeoutError
        return receipt

    agent = durable(shop.clerk("tool", on_tool_error_callback=[shop.alert, by_bank]), sqlite_ledger)
    with pytest.raises(TimeoutError):
        agent.run_sync("go", run_id="r")
    assert (agent.resume_sync("r").text, world.noted("paid")) == ("done", ["alert", "bank"])

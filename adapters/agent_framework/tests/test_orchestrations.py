"""Agents inside workflows. The differential family compares the orchestrations with stock."""

import pytest
from agent_framework import (
    Agent,
    AgentExecutor,
    AgentResponse,
    AgentResponseUpdate,
    BaseAgent,
    Executor,
    FunctionExecutor,
    Message,
    RawAgent,
    WorkflowBuilder,
    WorkflowContext,
    handler,
    tool,
)
from agent_framework.orchestrations import HandoffBuilder, SequentialBuilder

from outlive import ConfigurationError, EffectPolicy, UsageError, current_run
from outlive_agent_framework import OutliveHistoryProvider, durable, workflow_probe

REFUND = [("refund", {"order": "a", "cents": 500})]


async def test_an_edited_approval_reaches_the_tool_and_the_next_agent(book, world, refund):
    asks = refund(book, approval_mode="always_require")
    clerk = Agent(world.model("clerk", REFUND, "Refunded."), name="clerk", tools=[asks])
    writer = Agent(world.model("writer", "Dear Ann."), name="writer")
    flow = durable(SequentialBuilder(participants=[clerk, writer]).build(), book)
    stream = flow.stream("Refund a.")
    assert "request_info" not in [event.type async for event in stream]
    (wait,) = stream.run.waits
    await book.waits.approve.aio(wait, args={"order": "a", "cents": 300}, by="ann")
    run = await flow.resume(stream.run_id)
    assert world.events == ["clerk 0", "refund a 300", "clerk 1", "writer 0"]
    assert run.text == "Dear Ann."
    assert [one.text for one in world.asked[-1] if one.text] == ["Refund a.", "Refunded."]


@pytest.mark.parametrize(
    ("killed_at", "streamed", "given"),
    [("built", True, AgentResponseUpdate), ("writer 1", False, AgentResponse)],
)
async def test_the_first_attempt_that_records_anything_decides_whether_agents_stream(
    world, book, refund, killed_at, streamed, given
):
    def flow(ledger):
        def build():
            if is_declared:
                world.note("built")
            writer = Agent(world.model("writer", REFUND, "Done."), tools=[refund(ledger)])
            return WorkflowBuilder(start_executor=AgentExecutor(writer, id="writer")).build()

        is_declared = False
        made, is_declared = durable(build, ledger), True
        return made

    async def stream(ledger):
        return [event async for event in flow(ledger).stream("Go.", run_id="r")]

    world.killed(killed_at, stream if streamed else lambda one: flow(one).run("Go.", run_id="r"))
    assert {type(event.data) for event in await stream(book) if event.type == "output"} == {given}
    assert world.events.count("writer 0") == world.events.count("refund a 500") == 1


async def test_a_handoff_and_its_conversation_outlive_the_process(world, refund):
    def support(ledger):
        def agent(name, *steps, **fields):
            saves = {"require_per_service_call_history_persistence": True}
            return Agent(world.model(name, *steps), name=name, **saves, **fields)

        triage = agent("triage", [("handoff_to_clerk", {})])
        clerk = agent("clerk", REFUND, "Anything else?", tools=[refund(None)])
        workflow = HandoffBuilder(participants=[triage, clerk]).with_start_agent(triage).build()
        return durable(workflow, ledger, effects={"refund": EffectPolicy()})

    world.killed("clerk 1", lambda ledger: support(ledger).run("Refund a.", run_id="r"))
    with world.ledger() as ledger:
        (wait,) = (await support(ledger).resume("r")).waits
        assert wait.payload == {"agent_response": "Anything else?"}
        ledger.waits.answer(wait, [], by="ann")
        assert (await support(ledger).resume("r")).text == "Anything else?"
    assert world.events == ["triage 0", "clerk 0", "refund a 500", "clerk 1", "clerk 1"]


async def test_an_agent_that_an_executor_only_names_is_recorded_and_guarded(book, world, refund):
    clerk = Agent(world.model("clerk", REFUND, "Refunded."), name="clerk", tools=[refund(None)])

    async def handle(text: str, ctx: WorkflowContext[str, str]) -> None:
        response = await clerk.run(text)
        await current_run().ask.aio("Tell her?")
        await ctx.yield_output(response.text)

    workflow = WorkflowBuilder(start_executor=FunctionExecutor(handle)).build()
    with pytest.raises(UsageError, match="refnud"):
        durable(workflow, book, effects={"refnud": EffectPolicy()})
    flow = durable(workflow, book, effects={"refund": EffectPolicy()})
    run = await flow.run("Refund a.")
    await book.waits.answer.aio(run.waits[0], "yes", by="ann")
    assert (await flow.resume(run.id)).text == "Refunded."
    assert world.events == ["clerk 0", "refund a 500", "clerk 1"]
    assert [effect.name for effect in book.effects.list()] == ["refund"]


async def test_no_run_hears_what_was_said_in_another(book, world):
    stored = Agent(
        world.model("a", "A."), name="a", context_providers=[OutliveHistoryProvider(book)]
    )
    plain = Agent(world.model("b", "B."), name="b")
    flow = durable(SequentialBuilder(participants=[stored, plain]).build(), book)
    await flow.run("One.")
    await flow.run("Two.")
    assert [[one.text for one in asked] for asked in world.asked[2:]] == [["Two."], ["Two.", "A."]]
    assert plain.context_providers == []


async def test_an_agent_of_ones_own_runs_once_and_an_unseen_one_is_refused(book, world):
    class Own(BaseAgent):
        async def run(self, messages=None, **_):
            world.note("own")
            return AgentResponse(messages=[Message("assistant", ["Mine."])])

    builder = SequentialBuilder(participants=[Own(name="own")])
    flow = durable(builder.with_request_info().build(), book)
    run = await flow.run("Go.")
    await book.waits.answer.aio(run.waits[0], "Again.", by="ann")
    run = await flow.resume(run.id)
    await book.waits.answer.aio(run.waits[0], [], by="ann")
    assert ((await flow.resume(run.id)).text, world.events) == ("Mine.", ["own", "own"])

    raw = RawAgent(world.model("raw", "Hi."), name="raw")
    with pytest.raises(UsageError, match="cannot see what this RawAgent sends"):
        durable(SequentialBuilder(participants=[raw]).build(), book)


def test_an_untested_release_is_tried_and_refused_if_executors_go_unrecorded(book, monkeypatch):
    async def handle(text: str) -> None:
        pass

    workflow = WorkflowBuilder(start_executor=FunctionExecutor(handle)).build()
    monkeypatch.setitem(workflow_probe.SEAMS.tested, "agent-framework-core", ("0.1", "0.1"))
    monkeypatch.setattr(workflow_probe.SEAMS, "_passed", False)
    durable(workflow, book)

    def execute(self):
        return super(FunctionExecutor, self).execute

    monkeypatch.setattr(workflow_probe.SEAMS, "_passed", False)
    monkeypatch.setattr(FunctionExecutor, "execute", property(execute, lambda *_: None), False)
    with pytest.raises(ConfigurationError, match=r"Executor\.execute no longer records"):
        durable(workflow, book)


@pytest.mark.parametrize("kind", ["method", "tool", "effect", "closure", "unstorable"])
async def test_a_tool_changes_its_own_runs_executor_and_a_replay_has_that(book, world, kind):
    adds = [("add", {"item": "a"}), ("add", {"item": "b"})]

    @tool(approval_mode="always_require")
    def ship() -> None:
        pass

    class Shop(Executor):
        def __init__(self):
            super().__init__("shop")

            def add(item: str) -> None:
                self.add(item)

            own = {"tool": self.as_tool, "effect": self.as_effect, "closure": add}
            model = world.model("m", adds, [("ship", {})], "Shipped.")
            self.cart, self.agent = [], Agent(model, tools=[own.get(kind, self.add), ship])

        def add(self, item: str) -> None:
            world.note("add")
            self.cart.append(item)
            self.live = world.note if kind == "unstorable" else None

        as_tool, as_effect = tool(add), book.effect()(add)

        @handler
        async def sell(self, text: str, ctx: WorkflowContext[str, list]) -> None:
            await self.agent.run(text)
            await ctx.yield_output(self.cart)

    def build():
        return WorkflowBuilder(start_executor=Shop()).build()

    if kind == "closure":
        with pytest.raises(UsageError, match="uses add of executor 'shop'"):
            durable(build(), book)
    flow = durable(build if kind == "closure" else build(), book)
    for _ in range(2):
        run = await flow.run("Go.")
        await book.waits.approve.aio(run.waits[0], by="ann")
        assert (await flow.resume(run.id)).output.get_outputs() == [["a", "b"]]
    assert world.events.count("add") == 4 or kind == "unstorable"


async def test_what_a_tool_does_through_its_handlers_context_is_done_on_a_replay_too(book, world):
    async def handle(text: str, ctx: WorkflowContext[str, str]) -> None:
        async def remember() -> None:
            ctx.set_state("tier", "gold")

        async def announce() -> None:
            await ctx.yield_output("Found.")

        model = world.model("m", [("remember", {}), ("announce", {})], "Done.")
        await Agent(model, tools=[remember, announce]).run(text)
        await current_run().ask.aio("Go on?")
        await ctx.yield_output(ctx.get_state("tier"))

    flow = durable(WorkflowBuilder(start_executor=FunctionExecutor(handle)).build(), book)
    run = await flow.run("Go.")
    await book.waits.answer.aio(run.waits[0], "yes", by="ann")
    assert (await flow.resume(run.id)).output.get_outputs() == ["Found.", "gold"]

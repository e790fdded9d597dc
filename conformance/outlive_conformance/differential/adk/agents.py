"""Agents that work together: transfers, tools, sequences, loops and branches."""

from collections.abc import AsyncGenerator
from typing import Any

from google.adk.agents import BaseAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.events import Event, EventActions
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.tool_context import ToolContext

from outlive_conformance.differential import shop
from outlive_conformance.differential.adk.driver import APP, agent, model
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import Receipt, paying
from outlive_conformance.differential.world import World, call


@program(inputs=["Pay", "Thanks"])
def transfer_that_lasts(w: World) -> Any:
    billing = agent(w, "billing", paying("a"), "Paid.", "Welcome.", tools=[w.effect(shop.pay)])
    return agent(w, "desk", call("transfer_to_agent", agent_name="billing"), sub_agents=[billing])


@program()
def agent_as_tool(w: World) -> Any:
    clerk = agent(w, "clerk", paying("a"), "Paid.", tools=[w.effect(shop.pay)], output_key="said")
    steps = call("clerk", request="Pay a"), "Done."
    return agent(w, "desk", *steps, tools=[AgentTool(clerk)], instruction="Clerk: {said?}")


@program()
def task_sub_agent(w: World) -> Any:
    steps = paying("a"), call("finish_task", result="paid"), "Paid."
    clerk = agent(w, "clerk", *steps, tools=[w.effect(shop.pay)], mode="task")
    return agent(w, "desk", call("clerk", request="Pay a"), "Done.", sub_agents=[clerk])


@program()
def pipeline_with_structured_output(w: World) -> Any:
    order = '{"order": "a", "cents": 100}'
    read = agent(w, "read", order, output_schema=Receipt, output_key="bill")
    settle = agent(
        w, "settle", paying("a"), "Paid.", tools=[w.effect(shop.pay)], instruction="Pay {bill}"
    )
    return SequentialAgent(name="pipeline", sub_agents=[read, settle])


@program(concurrent=True)
def parallel_agents_then_merge(w: World) -> Any:
    def in_one_order(callback_context: Any, llm_request: Any) -> None:
        """The branches' events come in any order, on the stock runner too."""
        llm_request.contents.sort(key=lambda content: content.model_dump_json())

    pay = w.effect(shop.pay)
    a = agent(w, "a", paying("a"), "Paid a.", tools=[pay], output_key="a")
    b = agent(w, "b", "Nothing is due.", output_key="b")
    merge = agent(w, "merge", "Done.", instruction="{a} {b}", before_model_callback=in_one_order)
    both = ParallelAgent(name="both", sub_agents=[b, a])
    return SequentialAgent(name="root", sub_agents=[both, merge])


@program()
def loop_until_a_tool_escalates(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def instalment(tool_context: ToolContext) -> dict[str, Any]:
        """Pay the next instalment."""
        tool_context.state["paid"] = tool_context.state.get("paid", 0) + 1
        if tool_context.state["paid"] == 2:
            tool_context.actions.escalate = tool_context.actions.skip_summarization = True
        return await pay("a", tool_context.state["paid"])

    payer = agent(w, "payer", call("instalment"), "One.", call("instalment"), tools=[instalment])
    return LoopAgent(name="loop", sub_agents=[payer], max_iterations=4)


@program()
def loop_with_a_custom_checker(w: World) -> Any:
    class Checker(BaseAgent):
        async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
            rounds = ctx.session.state.get("rounds", 0) + 1
            actions = EventActions(state_delta={"rounds": rounds}, escalate=rounds == 3)
            yield Event(author=self.name, actions=actions)

    writer = agent(w, "writer", "One.", "Two.", "Three.", instruction="Round {rounds?}")
    return LoopAgent(name="loop", sub_agents=[writer, Checker(name="checker")], max_iterations=5)


@program()
def custom_agent_that_branches(w: World) -> Any:
    mail = w.effect(shop.mail)

    class Router(BaseAgent):
        async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
            judge, apologise = self.sub_agents
            async for event in judge.run_async(ctx):
                yield event
            ctx.session.state["tries"] = ctx.session.state.get("tries", 0) + 1
            if ctx.session.state["tone"] == "angry":
                mail("boss", f"Try {ctx.session.state['tries']}")
                async for event in apologise.run_async(ctx):
                    yield event

    judge = agent(w, "judge", "angry", output_key="tone")
    return Router(name="router", sub_agents=[judge, agent(w, "apologise", "Sorry.")])


@program(inputs=["Pay", "Thanks", "Bye"])
def compaction(w: World) -> Any:
    desk = agent(w, "desk", paying("a"), "Paid.", "Welcome.", "Bye.", tools=[w.effect(shop.pay)])
    summarizer = LlmEventSummarizer(llm=model(w, "summary", "Order a was paid."))
    config = EventsCompactionConfig(summarizer=summarizer, compaction_interval=2, overlap_size=0)
    return App(name=APP, root_agent=desk, events_compaction_config=config)

"""The programs in Google ADK."""

import asyncio
import functools
import json
from typing import Any

from google.adk.agents import (
    BaseAgent,
    Context,
    LlmAgent,
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
)
from google.adk.events import Event, EventActions, RequestInput
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.tools import AgentTool, FunctionTool, ToolContext
from google.adk.workflow import Workflow, node
from google.genai import types
from unfinished_runs import call, program
from unfinished_runs_agents import add_shared_programs

from outlive_adk import durable, plan_tools

own = functools.partial(program, "adk")


class Scripted(BaseLlm):
    script: Any

    async def generate_content_async(self, llm_request, stream=False):
        shown = [part for content in llm_request.contents for part in content.parts or ()]
        results = [part.function_response for part in shown if part.function_response]
        reply = self.script({result.id: json.dumps(result.response) for result in results})
        if isinstance(reply, str):
            parts = [types.Part(text=reply)]
        else:
            calls = [types.FunctionCall(id=id, name=tool, args=args) for id, tool, args in reply]
            parts = [types.Part(function_call=made) for made in calls]
        yield LlmResponse(
            content=types.Content(role="model", parts=parts),
            usage_metadata=types.GenerateContentResponseUsageMetadata(
                prompt_token_count=1, candidates_token_count=1
            ),
        )


def agent(name, script, tools, **fields):
    tools = [
        FunctionTool(tool, require_confirmation=True)
        if getattr(tool, "__name__", None) == "confirmed"
        else tool
        for tool in tools
    ]
    return LlmAgent(
        name=name, model=Scripted(model="scripted", script=script), tools=tools, **fields
    )


def as_tool(inner):
    return AgentTool(inner), call("inner", request="go")


add_shared_programs("adk", agent, as_tool, durable, plan_tools)


def sender(world, name, *calls, tools=(), **fields):
    """An agent that makes these calls, one in each reply."""
    script = world.script(name, *([made] for made in calls))
    return agent(name, script, [world.send, world.gated, *tools], **fields)


def root(world, made):
    return durable(made, world.ledger, name=world.name)


@own("model:main a model:main model:other b model:other", "c model:other", "<b><c>")
def transfer(world):
    other = sender(world, "other", call("send", "b"), call("gated", "c"))
    calls = call("send", "a"), call("transfer_to_agent", agent_name="other")
    return root(world, sender(world, "main", *calls, sub_agents=[other]))


@own(
    "model:one a model:one model:two b model:two",
    "c model:two model:three a_again model:three",
    "<a_again>",
)
def sequence(world):
    def again(tool_context: ToolContext) -> str:
        """Send what the first agent said."""
        return world.send(tool_context.state["said"].strip("<>") + "_again")

    one = sender(world, "one", call("send", "a"), output_key="said")
    two = sender(world, "two", call("send", "b"), call("gated", "c"))
    three = sender(world, "three", call("again"), tools=[again])
    return root(world, SequentialAgent(name="main", sub_agents=[one, two, three]))


@own(
    "model:one a model:one model:two a model:two",
    "b model:two model:three z model:three",
    "<z>",
)
def branches(world):
    finished = asyncio.Event()

    async def wait_for_one(tool, **_):
        if world.stopping and tool.name == "gated":
            await finished.wait()

    def finish(callback_context):
        finished.set()

    one = sender(world, "one", call("send", "a"), after_agent_callback=finish)
    calls = call("send", "a"), call("gated", "b")
    two = sender(world, "two", *calls, before_tool_callback=wait_for_one)
    both = ParallelAgent(name="both", sub_agents=[one, two])
    three = sender(world, "three", call("send", "z"))
    return root(world, SequentialAgent(name="main", sub_agents=[both, three]))


@own("model:one a model:one a model:one", "b model:one a model:two z model:two", "<z>")
def loop(world):
    def turn(tool_context: ToolContext) -> str:
        """Take a turn."""
        turns = tool_context.state["turns"] = tool_context.state.get("turns", 0) + 1
        tool_context.actions.skip_summarization = True
        tool_context.actions.escalate = turns == 4
        return world.gated("b") if turns == 3 else world.send("a")

    one = sender(world, "one", *[call("turn")] * 4, tools=[turn])
    rounds = LoopAgent(name="rounds", sub_agents=[one], max_iterations=6)
    two = sender(world, "two", call("send", "z"))
    return root(world, SequentialAgent(name="main", sub_agents=[rounds, two]))


def counting(world, last):
    """A custom agent whose first event has no `invocation_id`."""

    class Counting(BaseAgent):
        async def _run_async_impl(self, ctx):
            await world.post("own")
            counted = {"count": ctx.session.state.get("count", 0) + 1}
            yield Event(author=self.name, actions=EventActions(state_delta=counted))
            async for event in self.sub_agents[0].run_async(ctx):
                yield event
            text = await world.post(last.format(**ctx.session.state))
            yield Event(
                author=self.name, invocation_id=ctx.invocation_id, content=types.ModelContent(text)
            )

    one = sender(world, "one", call("send", "a"), call("gated", "b"))
    return root(world, Counting(name="main", sub_agents=[one]))


@own("own model:one a model:one", "b model:one z", "<z>")
def custom_agent(world):
    return counting(world, "z")


@own("own model:one a model:one", "b model:one count_1", "<count_1>")
def custom_agent_that_reads_its_state(world):
    return counting(world, "count_{count}")


@own("model:main a model:main", "b model:main runs_1_sends_1 model:main", "<a><b><runs_1_sends_1>")
def callbacks_that_change_state(world):
    def count_run(callback_context):
        callback_context.state["runs"] = callback_context.state.get("runs", 0) + 1

    def count_send(tool, tool_context, **_):
        if tool.name == "send":
            tool_context.state["sends"] = tool_context.state.get("sends", 0) + 1

    def report(tool_context: ToolContext) -> str:
        """Send the counts."""
        return world.send(f"runs_{tool_context.state['runs']}_sends_{tool_context.state['sends']}")

    calls = call("send", "a"), call("gated", "b"), call("report")
    callbacks = {"before_agent_callback": count_run, "after_tool_callback": count_send}
    return root(world, sender(world, "main", *calls, tools=[report], **callbacks))


@own(
    "started model:main before_a a after_a model:main before_b",
    "b after_b model:main before_z z after_z model:main",
    "<a><b><z>",
)
def effects_in_callbacks(world):
    async def start(callback_context):
        await world.post("started")

    async def before(args, **_):
        await world.post(f"before_{args['what']}")

    async def after(args, **_):
        await world.post(f"after_{args['what']}")

    calls = call("send", "a"), call("gated", "b"), call("send", "z")
    callbacks = {"before_tool_callback": before, "after_tool_callback": after}
    return root(world, sender(world, "main", *calls, before_agent_callback=start, **callbacks))


@own("a model:one b model:one c", "d price_50", "<b><c><d><price_50>")
def workflow(world):
    def prepare(ctx: Context):
        ctx.state["price"] = 25
        return world.send("a")

    async def settle(node_input: str):
        return node_input + await world.post("c") + world.gated("d")

    def end(ctx: Context, node_input: str):
        return node_input + world.send(f"price_{ctx.state['price'] * 2}")

    one = sender(world, "one", call("send", "b"))
    return root(world, Workflow(name="main", edges=[("START", prepare, one, settle, end)]))


@own("a a b c", "d z", "<a><a><b><c><d><z>")
def workflow_with_run_node(world):
    async def child(node_input: str):
        return await world.post(node_input)

    def waiting():
        return world.send("c") + world.gated("d")

    @node(rerun_on_resume=True)
    async def parent(ctx: Context):
        made = [await ctx.run_node(child, "a")]
        made += await asyncio.gather(*(ctx.run_node(child, what) for what in "ab"))
        made += [await ctx.run_node(waiting), await ctx.run_node(child, "z")]
        return "".join(made)

    return root(world, Workflow(name="main", edges=[("START", parent)]))


@own("a b", "yes", "<yes>")
def workflow_with_request_input(world):
    def prepare():
        return world.send("a")

    def ask():
        world.send("b")
        yield RequestInput(message="Go on?")

    def end(node_input: str):
        return world.send(node_input)

    return root(world, Workflow(name="main", edges=[("START", prepare, ask, end)]))

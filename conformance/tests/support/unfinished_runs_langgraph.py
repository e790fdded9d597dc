"""The programs in LangGraph."""

import asyncio
import functools
import operator
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt
from unfinished_runs import call, program
from unfinished_runs_agents import add_shared_programs

from outlive import current_run
from outlive_langgraph import durable, plan_tools

own = functools.partial(program, "langgraph")
graphed = functools.partial(own, input={"made": ""}, read=lambda run: run.output["made"])
functional = functools.partial(own, read=lambda run: run.output)


class Scripted(BaseChatModel):
    script: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, *_, **__):
        return self

    def _generate(self, messages, *_, **__):
        reply = self.script({m.tool_call_id: str(m.text) for m in messages if m.type == "tool"})
        if isinstance(reply, str):
            message = AIMessage(reply)
        else:
            calls = [{"id": id, "name": tool, "args": args} for id, tool, args in reply]
            message = AIMessage("", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def agent(name, script, tools, middleware=()):
    if any(getattr(tool, "__name__", None) == "confirmed" for tool in tools):
        middleware = [HumanInTheLoopMiddleware({"confirmed": True})]
    return create_agent(Scripted(script=script), tools, middleware=middleware, name=name)


def as_tool(graph):
    async def inner(request: str) -> str:
        """Delegate."""
        return (await graph.ainvoke({"messages": [("user", request)]}))["messages"][-1].text

    return inner, call("inner", request="go")


add_shared_programs("langgraph", agent, as_tool, durable, plan_tools)


class State(TypedDict):
    made: str


def chain(**nodes):
    """A graph of these nodes in a row. Each is a graph, or a function whose text is appended."""

    def appending(fn):
        return lambda state: {"made": state["made"] + fn()}

    steps = [(name, appending(fn) if callable(fn) else fn) for name, fn in nodes.items()]
    return StateGraph(State).add_sequence(steps).add_edge(START, steps[0][0]).compile()


def root(world, graph):
    return durable(graph, world.ledger, name=world.name)


def waiting_subgraph(world):
    return chain(one=lambda: world.send("b"), two=lambda: world.send("c") + world.gated("d"))


@graphed("a b c", "d z", "<a><b><c><d><z>")
def subgraph_as_a_node(world):
    inner = waiting_subgraph(world)
    return root(world, chain(one=lambda: world.send("a"), inner=inner, end=lambda: world.send("z")))


@graphed("a f f b c", "d z", "<a><f><f><b><c><d><z>")
def subgraphs_invoked_from_a_node(world):
    finished, waiting = chain(only=lambda: world.send("f")), waiting_subgraph(world)

    def outer():
        made = world.send("a")
        for graph in (finished, finished, waiting):
            made += graph.invoke({"made": ""})["made"]
        return made

    return root(world, chain(outer=outer, end=lambda: world.send("z")))


@own("model:main a b c", "d model:main z model:main", "<a><b><c><d><z>")
def subgraph_invoked_from_a_tool(world):
    inner = waiting_subgraph(world)

    def work() -> str:
        """Do several things."""
        return world.send("a") + inner.invoke({"made": ""})["made"]

    script = world.script("main", [call("work")], [call("send", "z")])
    return root(world, agent("main", script, [work, world.send]))


@graphed("a b", "yes z", "<a><b><yes><z>")
def interrupted(world):
    def ask():
        return world.send("b") + world.send(interrupt({"question": "Go on?"}))

    return root(world, chain(one=lambda: world.send("a"), ask=ask, end=lambda: world.send("z")))


@graphed("a a b", "yes", "<a><a><b><yes>")
def fan_out(world):
    class Gathered(TypedDict):
        made: Annotated[str, operator.add]

    def each(what: str):
        return {"made": world.send(what) + (world.send(interrupt("Go on?")) if what == "b" else "")}

    builder = StateGraph(Gathered).add_node(each)
    builder.add_conditional_edges(START, lambda state: [Send("each", what) for what in "aab"])
    return root(world, builder.compile())


@functional("a a task own b", "c z", "<a><a><task><own><b><c><z>")
def tasks(world):
    @task
    def deliver(what):
        return world.send(what)

    @task
    def look():
        return world.note("task")

    @task
    def wait():
        return world.send("b") + world.gated("c")

    @entrypoint()
    def main(input):
        made = deliver("a").result() + deliver("a").result() + look().result() + world.send("own")
        return made + wait().result() + deliver("z").result()

    return root(world, main)


@functional("task_a a task_a a task_b b", "task_yes yes", "<a><a><b><yes>")
def gathered_tasks(world):
    @task
    async def deliver(what):
        world.note(f"task_{what}")
        return await world.post(what)

    @entrypoint()
    async def main(input):
        made = await asyncio.gather(*(deliver(what) for what in "aab"))
        return "".join(made) + await deliver(interrupt("Go on?"))

    return root(world, main)


@functional("a b", "c z", "<a><b><c><z>", stop="killed")
def killed_in_a_task(world):
    @task
    def deliver(what):
        made = world.send(what)
        if what == "b":
            world.die()
            made += world.send("c")
        return made

    @entrypoint()
    def main(input):
        return "".join(deliver(what).result() for what in "abz")

    return root(world, main)


@own(
    "model:main before_a a after_a model:main before_b",
    "b after_b model:main before_z z after_z model:main",
    "<a><b><z>",
)
def effects_in_middleware(world):
    @wrap_tool_call
    async def audit(request, handler):
        what = request.tool_call["args"]["what"]
        await world.post(f"before_{what}")
        result = await handler(request)
        await world.post(f"after_{what}")
        return result

    script = world.script("main", [call("send", "a")], [call("gated", "b")], [call("send", "z")])
    return root(world, agent("main", script, [world.send, world.gated], [audit]))


def deciding(world, ask):
    model = Scripted(script=world.script("main", [call("send", "a")]))

    def settle():
        return world.send(**ask(model).tool_calls[0]["args"]) + world.gated("b")

    return root(world, chain(settle=settle, end=lambda: world.send("z")))


@graphed("model:main a", "b z", "<a><b><z>", unrecorded={"0001": "model:main"})
def model_in_a_node(world):
    return deciding(world, lambda model: model.invoke("go"))


@graphed("model:main a", "b z", "<a><b><z>")
def model_in_a_step(world):
    return deciding(world, lambda model: current_run().step("decide", model.invoke, "go"))

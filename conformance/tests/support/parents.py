"""Where a framework runs the application's code outside a tool. Each parent awaits `work()`."""

import asyncio
from typing import TypedDict

import agent_framework as af
import agents
import pydantic_ai
from google.adk.workflow import Workflow, node
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from pydantic_ai.capabilities import AbstractCapability

import outlive_adk
import outlive_agent_framework
import outlive_langgraph
import outlive_openai_agents
import outlive_pydantic_ai
from outlive_conformance import harnesses


def stock_agent(desk, *tools, **blueprint):
    module = type(desk.harness).__module__.rpartition(".")[2]
    return getattr(harnesses, module)._agent(desk.blueprint(*tools, **blueprint))


def adk_node(desk, work):
    async def run() -> str:
        return await work()

    flow = Workflow(name="clerk", edges=[("START", node(run, rerun_on_resume=True))])
    return outlive_adk.durable(flow, desk.ledger)


def adk_callback(desk, work):
    async def before(callback_context):
        await work()

    agent = stock_agent(desk)
    agent.before_agent_callback = before
    return outlive_adk.durable(agent, desk.ledger)


def openai_agents_hook(desk, work):
    class Hooks(agents.AgentHooks):
        async def on_end(self, context, agent, output):
            await work()

    return outlive_openai_agents.durable(stock_agent(desk).clone(hooks=Hooks()), desk.ledger)


def openai_agents_guardrail(desk, work):
    @agents.input_guardrail
    async def check(context, agent, input):
        return agents.GuardrailFunctionOutput(await work(), False)

    agent = stock_agent(desk).clone(input_guardrails=[check])
    return outlive_openai_agents.durable(agent, desk.ledger)


class _State(TypedDict):
    messages: list
    said: str


def _graph(run):
    return StateGraph(_State).add_node("run", run).add_edge(START, "run").compile()


def langgraph_sync_node(desk, work):
    graph = _graph(lambda state: {"said": asyncio.run(work())})
    return outlive_langgraph.durable(graph, desk.ledger, name="clerk")


def langgraph_subgraph(desk, work):
    async def run(state):
        return {"said": await work()}

    return outlive_langgraph.durable(_graph(_graph(run)), desk.ledger, name="clerk")


def langgraph_task(desk, work):
    @task
    async def run():
        return await work()

    @entrypoint()
    async def clerk(_):
        return await run()

    return outlive_langgraph.durable(clerk, desk.ledger)


def agent_framework_executor(desk, work):
    async def run(_: str, ctx: af.WorkflowContext[str, str]) -> None:
        await ctx.yield_output(await work())

    flow = af.WorkflowBuilder(start_executor=af.FunctionExecutor(run, "run")).build()
    return outlive_agent_framework.durable(flow, desk.ledger, name="clerk")


def agent_framework_middleware(desk, work):
    @af.agent_middleware
    async def around(context, call_next):
        await call_next()
        await work()

    agent = stock_agent(desk)
    agent.middleware = [around]
    return outlive_agent_framework.durable(agent, desk.ledger)


def pydantic_ai_hook(desk, work):
    class Hook(AbstractCapability):
        async def after_model_request(self, ctx, *, response, **_):
            await work()
            return response

    agent = pydantic_ai.Agent(stock_agent(desk).model, name="clerk", capabilities=[Hook()])
    return outlive_pydantic_ai.durable(agent, desk.ledger)


def pydantic_ai_validator(desk, work):
    agent = stock_agent(desk)

    @agent.output_validator
    async def check(output):
        return await work()

    return outlive_pydantic_ai.durable(agent, desk.ledger)


PARENTS = {
    "adk": [adk_node, adk_callback],
    "openai-agents": [openai_agents_hook, openai_agents_guardrail],
    "langgraph": [langgraph_sync_node, langgraph_subgraph, langgraph_task],
    "agent-framework": [agent_framework_executor, agent_framework_middleware],
    "pydantic-ai": [pydantic_ai_hook, pydantic_ai_validator],
}

"""The programs in Microsoft Agent Framework."""

import json

import agent_framework as af
from unfinished_runs import call, program
from unfinished_runs_agents import add_shared_programs

from outlive_agent_framework import durable, plan_tools


class Scripted(af.FunctionInvocationLayer, af.ChatMiddlewareLayer, af.BaseChatClient):
    def __init__(self, script):
        super().__init__()
        self.script = script

    def _inner_get_response(self, *, messages, stream, **_):
        async def updates():
            for update in (await self.reply(messages)).to_updates():
                yield update

        return self._build_response_stream(updates()) if stream else self.reply(messages)

    async def reply(self, messages):
        contents = (content for message in messages for content in message.contents)
        results = {c.call_id: str(c.result) for c in contents if c.type == "function_result"}
        if isinstance(reply := self.script(results), str):
            return af.ChatResponse(messages=af.Message("assistant", [reply]))
        calls = [
            af.Content.from_function_call(id, tool, arguments=json.dumps(args))
            for id, tool, args in reply
        ]
        return af.ChatResponse(messages=af.Message("assistant", calls))


def agent(name, script, tools):
    def wrap(tool):
        mode = "always_require" if tool.__name__ == "confirmed" else "never_require"
        return af.tool(tool, approval_mode=mode)

    tools = [tool if isinstance(tool, af.FunctionTool) else wrap(tool) for tool in tools]
    return af.Agent(Scripted(script), name=name, tools=tools)


def as_tool(inner):
    return inner.as_tool(description="Delegate.", arg_name="task"), call("inner", task="go")


add_shared_programs("agent_framework", agent, as_tool, durable, plan_tools)


@program("agent_framework", "a b c", "yes z", "<a><b>,<a><c><yes>,1<z>")
def workflow(world):
    """It fans out, one branch asks a person, and the last executor needs both and the state."""

    @af.executor
    async def start(text: str, ctx: af.WorkflowContext[str]) -> None:
        ctx.set_state("starts", ctx.get_state("starts", 0) + 1)
        await ctx.send_message(await world.post("a"))

    @af.executor
    async def direct(text: str, ctx: af.WorkflowContext[str]) -> None:
        await ctx.send_message(text + await world.post("b"))

    class Asker(af.Executor):
        @af.handler
        async def ask(self, text: str, ctx: af.WorkflowContext) -> None:
            await ctx.request_info(text + await world.post("c"), str)

        @af.response_handler
        async def go_on(self, asked: str, answer: str, ctx: af.WorkflowContext[str]) -> None:
            await ctx.send_message(asked + await world.post(answer))

    @af.executor
    async def join(texts: list[str], ctx: af.WorkflowContext[str, str]) -> None:
        told = ",".join([*sorted(texts), str(ctx.get_state("starts"))])
        await ctx.yield_output(told + await world.post("z"))

    both = [direct, Asker("asker")]
    builder = af.WorkflowBuilder(start_executor=start).add_fan_out_edges(start, both)
    return durable(builder.add_fan_in_edges(both, join).build(), world.ledger, name=world.name)

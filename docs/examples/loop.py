"""A small agent framework: one model in a loop with its tools. It has never heard of Outlive."""

import asyncio
import inspect
import json

from outlive_conformance.protocol import Message


class Hooks:
    """The framework's seams: one around each request to the model, one around each tool."""

    async def model(self, agent, said, ask):
        return await ask(said)

    async def tool(self, agent, call, tool, run):
        return await run(call.args)


async def run(agent, said, hooks):
    """Add replies and results to `said` until the model calls nothing, and return its text."""
    tools = {tool.__name__: tool for tool in agent.tools}

    async def ask(messages, on_text=None):
        """With `on_text`, the model streams its reply."""
        reply = await agent.model(messages)
        if on_text is not None:
            async for piece in agent.pieces(reply.text):
                on_text(piece)
        return reply

    async def use(call):
        async def run_tool(args):
            result = await asyncio.to_thread(tools[call.tool], **args)
            return json.dumps(await result if inspect.isawaitable(result) else result)

        text = await hooks.tool(agent, call, tools[call.tool], run_tool)
        return Message("tool", text, answers=call.id)

    while True:
        said.append(reply := await hooks.model(agent, said, ask))
        if not reply.calls:
            return reply.text
        said += await asyncio.gather(*map(use, reply.calls))

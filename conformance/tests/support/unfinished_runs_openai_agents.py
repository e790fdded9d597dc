"""The programs in the OpenAI Agents SDK."""

import functools
from dataclasses import dataclass, field

from agents import (
    Agent,
    FunctionTool,
    GuardrailFunctionOutput,
    Model,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    ToolGuardrailFunctionOutput,
    Usage,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.testing import assistant_message, function_call
from unfinished_runs import call, program
from unfinished_runs_agents import add_shared_programs

from outlive_openai_agents import durable, plan_tools

own = functools.partial(program, "openai")


class Scripted(Model):
    def __init__(self, script):
        self.script = script

    async def get_response(self, system_instructions, input, *_, **__):
        items = [] if isinstance(input, str) else input
        outputs = [item for item in items if item.get("type") == "function_call_output"]
        reply = self.script({item["call_id"]: str(item["output"]) for item in outputs})
        if isinstance(reply, str):
            output = [assistant_message(reply)]
        else:
            output = [function_call(tool, args, call_id=id) for id, tool, args in reply]
        return ModelResponse(output=output, usage=Usage(requests=1), response_id=None)

    def stream_response(self, *_, **__):
        raise NotImplementedError


def agent(name, script, tools, **fields):
    tools = [
        tool
        if isinstance(tool, FunctionTool)
        else function_tool(tool, needs_approval=tool.__name__ == "confirmed")
        for tool in tools
    ]
    return Agent(name=name, model=Scripted(script), tools=tools, **fields)


def as_tool(inner):
    return inner.as_tool("inner", "Delegate."), call("inner", input="go")


add_shared_programs("openai", agent, as_tool, durable, plan_tools)


@dataclass
class Desk:
    notes: list = field(default_factory=list)


@own("model:main a model:main handed model:other b model:other", "c model:other", "<b><c>")
def handed_off(world):
    script = world.script("other", [call("send", "b")], [call("gated", "c")])
    other = agent("other", script, [world.send, world.gated])
    to_other = handoff(other, on_handoff=lambda context: world.send("handed"))
    script = world.script("main", [call("send", "a")], [call("transfer_to_other")])
    main = agent("main", script, [world.send], handoffs=[to_other])
    return durable(main, world.ledger, name=world.name)


@own(
    "input model:main tool_input a tool_output model:main",
    "b model:main tool_input z tool_output model:main output",
    "<a><b><z>",
)
def guardrails(world):
    @input_guardrail
    def check_input(context, agent, input):
        return GuardrailFunctionOutput(world.note("input"), tripwire_triggered=False)

    @output_guardrail
    def check_output(context, agent, output):
        return GuardrailFunctionOutput(world.note("output"), tripwire_triggered=False)

    @tool_input_guardrail
    def check_call(data):
        return ToolGuardrailFunctionOutput.allow(world.note("tool_input"))

    @tool_output_guardrail
    def check_result(data):
        return ToolGuardrailFunctionOutput.allow(world.note("tool_output"))

    send = function_tool(
        world.send, tool_input_guardrails=[check_call], tool_output_guardrails=[check_result]
    )
    script = world.script("main", [call("send", "a")], [call("gated", "b")], [call("send", "z")])
    checks = {"input_guardrails": [check_input], "output_guardrails": [check_output]}
    main = agent("main", script, [send, world.gated], **checks)
    return durable(main, world.ledger, name=world.name)


def report(world):
    def report(context: RunContextWrapper[Desk]) -> str:
        """Send the notes."""
        return world.send("_".join(context.context.notes))

    return report


@own("model:main a b model:main", "c model:main a_b model:main", "<a><b><c><a_b>")
def kept_context(world):
    def jot(context: RunContextWrapper[Desk], what: str) -> str:
        """Send something, and note it."""
        context.context.notes.append(what)
        return world.send(what)

    rounds = [call("jot", "a"), call("jot", "b")], [call("gated", "c")], [call("report")]
    main = agent("main", world.script("main", *rounds), [jot, world.gated, report(world)])
    settings = {"options": lambda run: {"context": Desk()}, "keep": ["notes"]}
    return durable(main, world.ledger, name=world.name, **settings)


@own(
    "started model:main a after_send model:main",
    "b after_gated model:main start_send_gated after_report model:main",
    "<a><b><start_send_gated>",
)
def hooks(world):
    class Noting(RunHooks):
        async def on_agent_start(self, context, agent):
            context.context.notes.append("start")
            await world.post("started")

        async def on_tool_end(self, context, agent, tool, result):
            context.context.notes.append(tool.name)
            await world.post(f"after_{tool.name}")

    script = world.script("main", [call("send", "a")], [call("gated", "b")], [call("report")])
    main = agent("main", script, [world.send, world.gated, report(world)])
    settings = {"options": lambda run: {"context": Desk(), "hooks": Noting()}}
    return durable(main, world.ledger, name=world.name, **settings)

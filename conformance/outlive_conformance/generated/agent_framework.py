"""A program as the executors of an Agent Framework workflow."""

from agent_framework import (
    Executor,
    FunctionExecutor,
    Workflow,
    WorkflowBuilder,
    WorkflowContext,
    WorkflowExecutor,
    handler,
    response_handler,
)

import outlive_agent_framework
from outlive import Durable
from outlive_conformance.generated import grammar as g
from outlive_conformance.generated.forms import NAME
from outlive_conformance.generated.interpreter import DONE, Interpreter, answer_to


def workflow(program: g.Program, code: Interpreter) -> Durable:
    return outlive_agent_framework.durable(_workflow(program, "", code), code.ledger, name=NAME)


def _workflow(program: g.Program, outer: str, code: Interpreter) -> Workflow:
    before: Executor = FunctionExecutor(_pass_on, "start")
    end = FunctionExecutor(_end, "end")
    builder = WorkflowBuilder(start_executor=before, output_from=[end])
    for parts in g.labelled(program, outer):
        executors = [_executor(part, label, code) for label, part in parts]
        join = FunctionExecutor(_pass_on, f"after_{parts[0][0]}")
        if executors[1:]:
            builder.add_fan_out_edges(before, executors).add_fan_in_edges(executors, join)
        else:
            builder.add_chain([before, executors[0], join])
        before = join
    return builder.add_edge(before, end).build()


async def _pass_on(_: str | list[str], ctx: WorkflowContext[str]) -> None:
    await ctx.send_message(DONE)


async def _end(_: str, ctx: WorkflowContext[str, str]) -> None:
    await ctx.yield_output(DONE)


def _executor(part: g.Node | g.Nested, label: str, code: Interpreter) -> Executor:
    if isinstance(part, g.Nested):
        inner = _workflow(part.rounds, label, code)
        return WorkflowExecutor(inner, label, propagate_request=True)

    return _part(part, label, code)


def _part(part: g.Node, label: str, code: Interpreter) -> Executor:
    async def work(ctx: WorkflowContext[str], node: g.Node, at: str) -> None:
        await ctx.send_message(await code.part(node, at))

    class Part(Executor):
        """A question with which a part begins is asked in the framework's own way."""

        @handler
        async def begin(self, _: str, ctx: WorkflowContext[str]) -> None:
            match part:
                case g.Pause():
                    await ctx.request_info(label, str)
                case g.Then(first=g.Pause()):
                    await ctx.request_info(f"{label}.0", str)
                case _:
                    await work(ctx, part, label)

        @response_handler
        async def go_on(self, asked: str, answer: str, ctx: WorkflowContext[str]) -> None:
            if answer != answer_to(asked):
                code.world.note("mixed up", f"{asked} got {answer!r}")
            if isinstance(part, g.Then):
                await work(ctx, part.second, f"{label}.1")
            else:
                await ctx.send_message(DONE)

    return Part(label)

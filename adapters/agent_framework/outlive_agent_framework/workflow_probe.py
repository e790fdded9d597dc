"""What durable workflows rely on in the engine, and a tiny one that shows it at work."""

from collections.abc import Callable

from agent_framework import FunctionExecutor, Workflow, WorkflowBuilder, WorkflowContext

from outlive import Durable, Ledger
from outlive.adapter import Probe, Seams
from outlive_agent_framework import private

SEAMS = Seams(private.SEAMS.tested)
SEAMS.need(
    "agent_framework:Executor.execute", "self, message, source_executor_ids, state, runner_context"
)
SEAMS.need(
    "agent_framework:Workflow.__init__",
    "self, edge_groups, executors, start_executor, runner_context, name, description, "
    "max_iterations, output_from, intermediate_output_from",
)
SEAMS.need("agent_framework:Workflow.to_dict", uses="output_executors intermediate_executors")


def program(durable: Callable[[Workflow, Ledger], Durable], probe: Probe) -> Durable:
    ran, routed = probe.mark("Executor.execute"), probe.mark("Edge.should_route")
    chose, kept = probe.mark("FanOutEdgeGroup.selection_func"), probe.mark("WorkflowContext.state")

    async def start(text: str, ctx: WorkflowContext[str]) -> None:
        ran()
        ctx.set_state("text", text)
        await ctx.send_message(text)

    async def forward(text: str, ctx: WorkflowContext[str]) -> None:
        await ctx.send_message(text)

    async def pause(text: str, ctx: WorkflowContext[str]) -> None:
        await probe.pause()
        if ctx.get_state("text") == text:
            kept()

    def route(_: str) -> bool:
        routed()
        return True

    def choose(_: str, targets: list[str]) -> list[str]:
        chose()
        return targets[:1]

    first, second = FunctionExecutor(start), FunctionExecutor(forward)
    builder = WorkflowBuilder(start_executor=first).add_edge(first, second, route)
    last = [FunctionExecutor(pause), FunctionExecutor(forward, "other")]
    builder.add_multi_selection_edge_group(second, last, choose)
    return durable(builder.build(), probe.ledger)

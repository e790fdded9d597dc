"""Workflows: state, routes, fan-out, requests for input, inner workflows and orchestrations."""

import json
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Never

from agent_framework import (
    Case,
    Default,
    Executor,
    FunctionExecutor,
    Message,
    SubWorkflowRequestMessage,
    SubWorkflowResponseMessage,
    Workflow,
    WorkflowBuilder,
    WorkflowContext,
    WorkflowExecutor,
    handler,
    response_handler,
)
from agent_framework_orchestrations import (
    ConcurrentBuilder,
    GroupChatBuilder,
    GroupChatState,
    HandoffBuilder,
    MagenticBuilder,
    SequentialBuilder,
)

from outlive_conformance.differential import shop
from outlive_conformance.differential.agent_framework.driver import agent
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import QUOTE, Quote, Receipt, paying
from outlive_conformance.differential.world import World, call


@dataclass
class Basket:
    price: Decimal
    lines: list[str] = field(default_factory=list)


def _chain(*executors: Executor) -> Workflow:
    return WorkflowBuilder(start_executor=executors[0]).add_chain(executors).build()


def _node(w: World, function: Any) -> Executor:
    return FunctionExecutor(w.watched(function))


async def _forward(text: str, ctx: WorkflowContext[str]) -> None:
    await ctx.send_message(text)


@program()
def workflow_with_typed_state_and_a_message_changed_in_place(w: World) -> Any:
    mail = w.effect(shop.mail)

    async def quote(text: str, ctx: WorkflowContext[Basket]) -> None:
        ctx.set_state("quote", (QUOTE, {1, 2}))
        ctx.set_state("draft", text)
        await ctx.send_message(Basket(QUOTE.price))

    async def fill(basket: Basket, ctx: WorkflowContext[Basket, Quote]) -> None:
        await ctx.send_message(basket)
        basket.lines.append("after it was sent")
        ctx.state.delete("draft")
        await ctx.yield_output(QUOTE)

    def offer(basket: Basket, ctx: WorkflowContext) -> None:
        mail("ann", f"{basket.price * 2} {basket.lines} {ctx.state.export_state().get('quote')}")
        mail("bob", ctx.get_state("draft", "no draft"))

    return _chain(_node(w, quote), _node(w, fill), _node(w, offer))


@program()
def workflow_that_switches_and_loops_on_an_executors_state(w: World) -> Any:
    pay = w.effect(shop.pay)

    @w.watched
    async def instalment(number: int) -> Any:
        return await pay("a", number)

    class Payer(Executor):
        def __init__(self) -> None:
            super().__init__("payer")
            self.paid: list[Any] = []
            self.seen = Counter[str]()

        @handler
        async def go(self, message: str | int, ctx: WorkflowContext[int, str]) -> None:
            self.seen[type(message).__name__] += 1
            self.paid.append(await instalment(len(self.paid) + 1))
            await ctx.yield_output(f"{self.paid} {self.seen}")
            await ctx.send_message(len(self.paid))

    async def again(paid: int, ctx: WorkflowContext[int]) -> None:
        await ctx.send_message(paid)

    async def report(paid: int, ctx: WorkflowContext[Never, int]) -> None:
        await ctx.yield_output(paid)

    def is_short(paid: int) -> bool:
        w.count("condition")
        return paid < 2

    payer, more, end = Payer(), FunctionExecutor(again), _node(w, report)
    builder = WorkflowBuilder(
        start_executor=payer, output_from=[end], intermediate_output_from=[payer]
    )
    builder.add_switch_case_edge_group(payer, [Case(is_short, more), Default(end)])
    return builder.add_edge(more, payer).build()


@program(raises="WorkflowConvergenceException")
def workflow_that_meets_its_iteration_limit(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def round(text: str, ctx: WorkflowContext[str]) -> None:
        await pay(text, 1)
        await ctx.send_message(f"{text}+")

    node = FunctionExecutor(round)
    return WorkflowBuilder(start_executor=node, max_iterations=2).add_edge(node, node).build()


@program(concurrent=True)
def workflow_that_fans_out_shares_state_and_joins(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def left(text: str, ctx: WorkflowContext[int]) -> None:
        ctx.set_state("seen", seen := [*ctx.get_state("seen", []), "left"])
        await ctx.send_message((await pay("a", len(seen)))["cents"])

    async def right(text: str, ctx: WorkflowContext[int]) -> None:
        ctx.set_state("seen", [*ctx.get_state("seen", []), "right"])
        await ctx.send_message(7)

    async def total(cents: list[int], ctx: WorkflowContext[Never, str]) -> None:
        await ctx.yield_output(f"{cents} {ctx.get_state('seen')}")

    start, both = FunctionExecutor(_forward), [FunctionExecutor(left), _node(w, right)]
    builder = WorkflowBuilder(start_executor=start).add_fan_out_edges(start, both)
    return builder.add_fan_in_edges(both, _node(w, total)).build()


def _asker(w: World, *orders: str) -> Executor:
    pay = w.effect(shop.pay)

    class Asker(Executor):
        asked = 0

        @handler
        async def ask(self, text: str, ctx: WorkflowContext) -> None:
            for order in orders:
                self.asked += 1
                await ctx.request_info(order, Receipt)

        @response_handler
        async def hear(self, order: str, answer: Receipt, ctx: WorkflowContext[Never, str]) -> None:
            self.asked -= 1
            await ctx.yield_output(f"{await pay(order, answer.cents)}, {self.asked} to go")

    return Asker("asker")


@program(answer={"order": "any", "cents": 5})
def workflow_that_makes_two_requests_at_once(w: World) -> Any:
    return _chain(FunctionExecutor(_forward), _asker(w, "a", "b"))


@program(answer={"order": "any", "cents": 5})
def inner_workflows_whose_requests_are_answered_and_passed_on(w: World) -> Any:
    class Parent(Executor):
        @handler
        async def begin(self, text: str, ctx: WorkflowContext[str]) -> None:
            await ctx.send_message(text)

        @handler
        async def answer(
            self,
            request: SubWorkflowRequestMessage,
            ctx: WorkflowContext[SubWorkflowResponseMessage],
        ) -> None:
            await ctx.send_message(request.create_response(Receipt(order="own", cents=1)))

    def inner(order: str, **settings: Any) -> WorkflowExecutor:
        workflow = WorkflowBuilder(start_executor=_asker(w, order)).build()
        return WorkflowExecutor(workflow, order, **settings)

    parent, first = Parent("parent"), inner("a")
    last = inner("b", propagate_request=True, allow_direct_output=True)
    builder = WorkflowBuilder(start_executor=parent).add_edge(parent, first).add_edge(first, last)
    return builder.add_edge(first, parent, lambda sent: not isinstance(sent, str)).build()


@program()
def executor_that_keeps_a_session_with_an_agent_of_its_closure(w: World) -> Any:
    clerk = agent(w, "clerk", paying("a"), "Paid.", "Still paid.", tools=[w.foreign(shop.pay)])

    class Desk(Executor):
        def __init__(self) -> None:
            super().__init__("desk")
            self.session = clerk.create_session()

        @handler
        async def ask(self, text: str, ctx: WorkflowContext[str, Any]) -> None:
            await ctx.yield_output(response := await clerk.run(text, session=self.session))
            if response.text == "Paid.":
                await ctx.send_message("Are you sure?")

    desk = Desk()
    return WorkflowBuilder(start_executor=desk).add_edge(desk, desk).build()


@program(answer=[])
def sequence_of_agents_with_a_review(w: World) -> Any:
    clerk = agent(w, "clerk", paying("a"), "Paid.", tools=[w.effect(shop.pay)])
    builder = SequentialBuilder(participants=[clerk, agent(w, "writer", "Dear Ann.")])
    return builder.with_request_info(agents=["clerk"]).build()


@program(concurrent=True)
def concurrent_agents_that_make_the_same_call(w: World) -> Any:
    pay = w.effect(shop.pay)
    both = [agent(w, name, paying("a"), f"{name} paid.", tools=[pay]) for name in ("one", "two")]
    return ConcurrentBuilder(participants=both).build()


@program(answer="Then pay it.")
def handoffs_with_a_turn_of_the_users(w: World) -> Any:
    saves: dict[str, Any] = {"require_per_service_call_history_persistence": True}
    triage = agent(w, "triage", "It is unpaid.", call("handoff_to_clerk"), **saves)
    clerk = agent(w, "clerk", paying("a"), "Paid.", tools=[w.effect(shop.pay)], **saves)

    def is_over(conversation: list[Message]) -> bool:
        w.count("termination")
        return conversation[-1].text == "Paid."

    builder = HandoffBuilder(participants=[triage, clerk], termination_condition=is_over)
    return builder.with_start_agent(triage).build()


@program(concurrent=True)
def group_chat_with_a_selection_function(w: World) -> Any:
    clerk = agent(w, "clerk", paying("a"), "Paid.", "Yes.", tools=[w.effect(shop.pay)])

    def select(state: GroupChatState) -> str:
        w.count("selection")
        return ("clerk", "critic")[state.current_round % 2]

    participants = [clerk, agent(w, "critic", "Really?")]
    return GroupChatBuilder(participants=participants, selection_func=select, max_rounds=3).build()


def _progress(*, is_done: bool) -> str:
    answers = {
        "is_request_satisfied": is_done,
        "is_in_loop": False,
        "is_progress_being_made": True,
        "next_speaker": "clerk",
        "instruction_or_question": "Pay.",
    }
    return json.dumps({name: {"reason": "", "answer": one} for name, one in answers.items()})


@program(answer=[])
def magentic_with_a_review_of_its_plan(w: World) -> Any:
    steps = "Facts.", "Plan.", _progress(is_done=False), _progress(is_done=True), "All paid."
    clerk = agent(w, "clerk", paying("a"), "Paid.", tools=[w.effect(shop.pay)])
    manager = agent(w, "manager", *steps)
    builder = MagenticBuilder(participants=[clerk], manager_agent=manager, enable_plan_review=True)
    return builder.build()

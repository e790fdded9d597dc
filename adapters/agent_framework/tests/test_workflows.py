"""Workflows without agents: what is recorded of an executor, in which order, and for whom."""

import asyncio
import contextlib
import os
import signal
import threading
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace

import pytest
from agent_framework import (
    Case,
    Default,
    Executor,
    FunctionExecutor,
    InMemoryCheckpointStorage,
    Message,
    SubWorkflowRequestMessage,
    WorkflowBuilder,
    WorkflowContext,
    WorkflowConvergenceException,
    WorkflowExecutor,
    handler,
    response_handler,
)
from agent_framework import workflow as functional
from pydantic import BaseModel, Field, field_validator

from outlive import InvalidInput, NoAnswer, ReplayDiverged, UsageError, current_run
from outlive.kernel import trail
from outlive_agent_framework import durable


@dataclass
class Order:
    id: str
    price: Decimal
    notes: list[str] = field(default_factory=list)


class Verdict(BaseModel):
    cents: int
    id: uuid.UUID = Field(default_factory=uuid.uuid4)

    @field_validator("cents")
    @classmethod
    def _is_lucky(cls, cents):
        assert cents != 13, "unlucky"
        return cents


class Ask(Executor):
    """Asks about each message, and sends on the answer."""

    def __init__(self, id="ask", wanted=str):
        super().__init__(id)
        self.wanted = wanted

    @handler
    async def ask(self, about: object, ctx: WorkflowContext) -> None:
        await ctx.request_info(about, self.wanted)

    @response_handler
    async def hear(self, about: object, answer: object, ctx: WorkflowContext[object]) -> None:
        await ctx.send_message(answer)


def node(function, id=None):
    """An executor of `function(message, ctx)` that takes, sends and yields anything."""

    async def run(message: object, ctx: WorkflowContext[object, object]) -> None:
        await function(message, ctx)

    return FunctionExecutor(run, id or function.__name__)


async def forward(message, ctx):
    await ctx.send_message(message)


async def show(message, ctx):
    await ctx.yield_output(message)


def chain(*executors, **settings):
    builder = WorkflowBuilder(start_executor=executors[0], **settings)
    return (builder.add_chain(executors) if executors[1:] else builder).build()


def fan(*siblings, then=None):
    start = node(forward)
    builder = WorkflowBuilder(start_executor=start).add_fan_out_edges(start, siblings)
    for sibling in siblings if then else ():
        builder.add_edge(sibling, then)
    return builder.build()


def paying(world, ledger, **policy):
    @ledger.effect(**policy)
    async def pay(what: str) -> str:
        world.note(f"pay {what}")
        return f"paid {what}"

    return pay


async def answered(flow, run, answer="yes", wait=0):
    await flow.ledger.waits.answer.aio(run.waits[wait], answer, by="ann")
    return await flow.resume(run.id)


def refunds(world, ledger):
    pay = paying(world, ledger)

    async def quote(order, ctx):
        world.note("quote")
        await ctx.send_message(Order(f"{order}-{uuid.uuid4()}", Decimal("25.10")))

    async def settle(cents, ctx):
        receipt = await pay(str(cents))
        world.note("settled")
        await ctx.yield_output(receipt)

    return durable(chain(node(quote), Ask(wanted=int), node(settle)), ledger)


async def test_a_workflow_killed_at_its_pause_and_after_its_effect_asks_and_pays_once(world, url):
    world.url = url

    async def until_it_waits(ledger):
        await refunds(world, ledger).run("a", run_id="r")
        os.kill(os.getpid(), signal.SIGKILL)

    world.killed(None, until_it_waits)
    with world.ledger() as ledger:
        (wait,) = (await refunds(world, ledger).resume("r")).waits
        assert wait.payload.price == Decimal("25.10")
        ledger.waits.answer(wait, "2510", by="ann")
    world.killed("settled", lambda ledger: refunds(world, ledger).resume("r"))
    with world.ledger() as ledger:
        run = await refunds(world, ledger).resume("r")
        again = await refunds(world, ledger).run("a", run_id="r")
    assert run.output.get_outputs() == again.output.get_outputs() == ["paid 2510"]
    assert (run.text, again.output.get_final_state()) == ("paid 2510", "IDLE")
    assert world.events == ["quote", "pay 2510", "settled", "settled"]


class Tally(Executor):
    def __init__(self):
        super().__init__("tally")
        self.orders, self.total, self.lock = [], Decimal(0), threading.Lock()
        self.counts, self.last = {"rounds": 0}, {}

    @handler
    async def add(self, order: Order, ctx: WorkflowContext[Order, object]) -> None:
        assert list(self.last) == list(self.last.values()) == [len(self.orders)][: len(self.orders)]
        order.notes.append(uuid.uuid4().hex)
        self.orders.append(order.id)
        self.total += order.price
        self.counts |= {"rounds": self.counts["rounds"] + 1, len(self.counts): True}
        self.last.clear()
        self.last[len(self.orders)] = self.counts["rounds"]
        ctx.set_state("rounds", (*ctx.get_state("rounds", ()), len(self.orders)))
        if len(self.orders) < 3:
            await ctx.send_message(order)
        else:
            assert self.counts == {"rounds": 3, 1: True, 2: True, 3: True}
            await ctx.yield_output((self.orders, self.total, ctx.get_state("rounds"), order.notes))


class Again(Executor):
    @handler
    async def ask(self, order: Order, ctx: WorkflowContext) -> None:
        await ctx.request_info(order, bool)

    @response_handler
    async def hear(self, order: Order, yes: bool, ctx: WorkflowContext[Order]) -> None:
        await ctx.send_message(order)


def loop(**settings):
    tally, again = Tally(), Again("again")
    builder = WorkflowBuilder(start_executor=tally, **settings)
    return builder.add_edge(tally, again).add_edge(again, tally).build()


async def test_state_comes_back_as_it_was_and_each_run_has_its_own(book):
    storage = InMemoryCheckpointStorage()
    workflow = loop(name="loop", checkpoint_storage=storage)
    flow = durable(workflow, book)

    async def see_through(name):
        run = await flow.run(Order(name, Decimal("0.5")), tenant=name, run_id="r")
        while run.waits:
            (wait,) = run.waits
            await book.scoped(name).waits.answer.aio(wait, "yes", by="ann")
            run = await flow.resume("r", tenant=name)
        ((orders, total, rounds, notes),) = run.output.get_outputs()
        assert (orders, total, rounds) == ([name] * 3, Decimal("1.5"), (1, 2, 3))
        assert notes[:2] == wait.payload.notes

    await asyncio.gather(see_through("a"), see_through("b"))
    assert workflow.executors["tally"].orders == []
    assert await storage.list_checkpoints(workflow_name="loop") == []


async def test_an_object_that_is_in_several_places_comes_back_as_one(book, world):
    class Quote:
        def __init__(self, cents):
            self.cents = cents

    class Desk(Executor):
        def __init__(self):
            super().__init__("desk")
            self.by_id, self.quotes = {}, []

        async def add(self, ctx):
            world.note("add")
            self.by_id[len(self.quotes)] = quote = Quote(10)
            self.quotes.append(SimpleNamespace(quote=quote))
            self.first = self.by_id[0]
            await ctx.request_info(quote, int, request_id="the same each time")

        @handler
        async def start(self, _: str, ctx: WorkflowContext) -> None:
            await self.add(ctx)

        @response_handler
        async def hear(self, quote: Quote, more: int, ctx: WorkflowContext[str, list]) -> None:
            quote.cents += more
            self.first.cents += 100
            if len(self.quotes) < 3:
                await self.add(ctx)
                return
            await ctx.yield_output([one.quote.cents for one in self.quotes])
            await ctx.yield_output([one.cents for one in self.by_id.values()])

    flow = durable(chain(Desk()), book)
    run = await flow.run("go")
    assert run.waits[0].payload == {"cents": 10}
    for more in 1, 2, 3:
        run = await answered(flow, run, more)
    assert (run.output.get_outputs(), len(world.events)) == ([[311, 12, 13]] * 2, 3)


async def test_the_iteration_limit_counts_across_pauses_and_is_not_retried(book):
    flow = durable(loop(max_iterations=5), book, retries=3, backoff=0)
    run = await flow.run(Order("a", Decimal(1)))
    run = await answered(flow, run, True)
    with pytest.raises(WorkflowConvergenceException):
        await answered(flow, run, True)
    assert book.runs.get(run.id).attempt == 3


@pytest.mark.parametrize("storable", [True, False], ids=["recorded", "run again"])
async def test_siblings_keep_the_order_of_their_messages_outputs_and_writes(book, world, storable):
    pay, fast_has_acted = paying(world, book), asyncio.Event()

    async def act(name, ctx):
        ctx.set_state("seen", [*ctx.get_state("seen", []), name])
        ctx.set_state(name, None if storable else paying)
        await ctx.yield_output(name)
        await ctx.send_message(name)

    async def slow(_, ctx):
        await fast_has_acted.wait()
        await act("slow", ctx)

    async def fast(_, ctx):
        await current_run().step.aio("look", lambda: None)
        await act("fast", ctx)
        fast_has_acted.set()

    class Last(Executor):
        heard = ""

        @handler
        async def hear(self, name: object, ctx: WorkflowContext) -> None:
            self.heard += name
            await pay(f"{self.heard} {ctx.get_state('seen')}")
            await current_run().ask.aio(name)

    flow = durable(fan(node(slow), node(fast), then=Last("last")), book)
    run = await answered(flow, await answered(flow, await flow.run("go")))
    assert run.output.get_outputs() == ["fast", "slow"]
    assert world.events == ["pay fast ['fast', 'slow']", "pay fastslow ['fast', 'slow']"]


async def test_an_executor_takes_its_messages_in_the_order_in_which_they_came(book, world):
    pay, has_heard = paying(world, book), asyncio.Event()

    class Last(Executor):
        heard = ()

        @handler
        async def hear(self, _: object, ctx: WorkflowContext) -> None:
            self.heard += (ctx.get_source_executor_id(),)
            has_heard.set()
            await pay(" ".join(self.heard))
            if self.heard[1:]:
                await current_run().ask.aio("Go on?")

    start, one, two, last = node(forward), node(forward, "one"), node(forward, "two"), Last("last")
    builder = WorkflowBuilder(start_executor=start).add_fan_out_edges(start, [one, two])
    builder.add_edge(one, last, lambda _: has_heard.wait()).add_edge(two, last)
    flow = durable(builder.build(), book)
    assert (await answered(flow, await flow.run("go"))).status == "completed"
    assert world.events == ["pay two", "pay two one"]


async def test_a_paused_executor_does_not_see_what_a_sibling_wrote_after_it_had_read(book, world):
    pay, has_read = paying(world, book, approval=True), asyncio.Event()

    async def writes(_, ctx):
        await has_read.wait()
        ctx.set_state("count", ctx.get_state("count", 0) + 1)

    async def reads(_, ctx):
        if current_run().attempt > 1:
            await asyncio.sleep(0.05)
        ctx.set_state("count", count := ctx.get_state("count", 0) + 1)
        has_read.set()
        await pay(str(count))
        await ctx.send_message("done")

    async def total(_, ctx):
        await ctx.yield_output(ctx.get_state("count"))

    flow = durable(fan(node(writes), node(reads), then=node(total)), book)
    run = await flow.run("go")
    await book.waits.approve.aio(run.waits[0], by="ann")
    assert (await flow.resume(run.id)).output.get_outputs() == [2]
    assert world.events == ["pay 1"]


@pytest.mark.parametrize("kind", ["conditions", "switch"])
async def test_an_edge_that_was_taken_is_taken_again(book, world, kind):
    pay, dry = paying(world, book), [True]

    def ship(way):
        async def run(_, ctx):
            await ctx.send_message(await pay(way))

        return node(run, way)

    start, road, air, ask = node(forward), ship("road"), ship("air"), Ask()
    builder = WorkflowBuilder(start_executor=start).add_edge(road, ask).add_edge(air, ask)
    if kind == "switch":
        builder.add_switch_case_edge_group(start, [Case(lambda _: dry[0], road), Default(air)])
    else:
        builder.add_edge(start, road, lambda _: dry[0]).add_edge(start, air, lambda _: not dry[0])
    flow = durable(builder.build(), book)
    run = await flow.run("go")
    dry[0] = False
    assert (await answered(flow, run)).status == "completed"
    assert world.events == ["pay road"]


async def test_requests_show_at_once_and_go_on_in_the_order_of_their_answers(book, world):
    pay = paying(world, book)

    async def settle(verdict, ctx):
        await ctx.yield_output(verdict.cents)
        await pay(f"{verdict.cents} {verdict.id}")
        await current_run().step.aio("check", str, verdict.id)
        ctx.set_state("live", paying)  # so that it runs again

    inner = chain(Ask(wanted=Verdict), node(show))
    asks = Ask(wanted=Verdict), WorkflowExecutor(inner, "inner", propagate_request=True)
    flow = durable(fan(*asks, then=node(settle)), book)
    run = await flow.run("go")
    first, second = run.waits
    with pytest.raises(InvalidInput, match="cents must be a whole number"):
        await answered(flow, run, {"cents": "many"}, wait=1)
    run = await answered(flow, run, {"cents": 13}, wait=1)
    assert "unlucky" in run.waits[1].problem
    assert run.waits[0].id == first.id != run.waits[1].id != second.id
    run = await answered(flow, run, {"cents": 2}, wait=1)
    assert (run.waits, len(world.events)) == ((first,), 1)
    run = await answered(flow, run, Verdict(cents=1))
    assert (run.output.get_outputs(), len(world.events)) == ([2, 1], 2)
    assert run.output.get_request_info_events() == []


async def test_an_inner_request_that_is_made_again_gets_the_response_to_the_first(book, world):
    pay = paying(world, book)

    class Inner(Executor):
        @handler
        async def ask(self, text: object, ctx: WorkflowContext) -> None:
            self.live, self.asked = paying, str(uuid.uuid4())
            await ctx.request_info(text, str, request_id=self.asked)

        @response_handler
        async def hear(self, _: object, answer: str, ctx: WorkflowContext) -> None:
            await pay(f"{answer} {ctx.request_id == self.asked}")

    class Desk(Executor):
        @handler
        async def ask(self, asked: SubWorkflowRequestMessage, ctx: WorkflowContext) -> None:
            await ctx.request_info(asked, str)

        @response_handler
        async def hear(self, asked: object, answer: str, ctx: WorkflowContext[object]) -> None:
            await ctx.send_message(asked.create_response(answer))

    middle = WorkflowExecutor(chain(Inner("inner")), "middle", propagate_request=True)
    outer, desk = WorkflowExecutor(chain(middle), "outer"), Desk("desk")
    builder = WorkflowBuilder(start_executor=outer).add_edge(outer, desk).add_edge(desk, outer)
    flow = durable(builder.build(), book)
    assert (await answered(flow, await flow.run("go"))).status == "completed"
    assert world.events == ["pay yes True"]


async def test_text_answers_a_request_for_messages_and_a_rejection_fails_the_run(book):
    flow = durable(chain(Ask(wanted=list[Message]), node(show)), book, retries=3, backoff=0)
    run = await flow.run(Message("assistant", ["More?"]))
    assert run.waits[0].payload == {"role": "assistant", "text": "More?"}
    ((said,),) = (await answered(flow, run, "No.")).output.get_outputs()
    assert (said.role, said.text) == ("user", "No.")
    run = await flow.run("go")
    await book.waits.reject.aio(run.waits[0], by="ann")
    with pytest.raises(NoAnswer):
        await flow.resume(run.id)
    assert book.runs.get(run.id).attempt == 2


async def test_an_executor_that_swallows_its_pause_is_not_finished(book, world):
    pay = paying(world, book, approval=True)

    async def careless(_, ctx):
        try:
            receipt = await pay("a")
        except BaseException:
            receipt = "skipped"
        await ctx.yield_output(receipt)

    flow = durable(chain(node(careless)), book)
    stream = flow.stream("go", run_id="r")
    assert [event.data async for event in stream if event.type == "output"] == []
    await book.waits.approve.aio(stream.run.waits[0], by="ann")
    assert (await flow.resume("r")).output.get_outputs() == ["paid a"]


async def test_an_inner_workflows_error_stands_once_its_fallback_has_paid(book, world):
    pay = paying(world, book)

    async def by_card(_, ctx):
        await current_run().step.aio("look", str)
        if current_run().attempt == 1:
            raise ConnectionError
        await pay("by card")

    class Outer(Executor):
        def __init__(self):
            super().__init__("outer")
            self.inner = chain(node(by_card))

        @handler
        async def handle(self, text: str, ctx: WorkflowContext) -> None:
            try:
                await self.inner.run(text)
            except ConnectionError:
                await pay("by cheque")
            await current_run().ask.aio("Go on?")

    flow = durable(chain(Outer()), book)
    assert (await answered(flow, await flow.run("go"))).status == "completed"
    assert world.events == ["pay by cheque"]


async def test_a_stream_has_the_events_that_the_engine_gives_also_from_the_record(book):
    async def both(message, ctx):
        await ctx.yield_output("half")
        await ctx.send_message(message * 2)

    async def pause(message, ctx):
        if stock:
            await current_run().ask.aio("Go on?")
        await ctx.yield_output(message)

    def seen(event):
        return event.type, event.executor_id, event.data, event.origin, event.state

    stock, workflow = [], chain(node(both), node(pause))
    stock += [seen(event) async for event in workflow.run("a", stream=True)]
    flow = durable(workflow, book)
    first = [seen(event) async for event in flow.stream("a", run_id="r")]
    assert first == stock[: len(first)] and first[-1][:2] == ("executor_invoked", "pause")
    await book.waits.answer.aio(book.runs.get("r").waits[0], "yes", by="ann")
    assert [seen(event) async for event in flow.stream("a", run_id="r")] == stock


async def test_another_path_stops_the_run_before_it_sends(book, world, monkeypatch):
    monkeypatch.setattr(trail, "PATIENCE", 0.1)
    pay = paying(world, book)

    async def unstorable(_, ctx):
        ctx.set_state("live", paying)
        for name in "ab" if current_run().attempt == 1 else "ba":
            await ctx.send_message(name)

    async def settle(name, ctx):
        if world.events:
            await current_run().ask.aio("Go on?")
        await pay(name)

    flow = durable(chain(node(unstorable), node(settle)), book)
    run = await flow.run("go")
    with pytest.raises(ReplayDiverged, match="other messages"):
        await answered(flow, run)

    world.path.write_text("")
    flow = durable(chain(node(settle), Ask(), name="changed"), book)
    run = await durable(fan(node(settle), Ask()), book, name="changed").run("c")
    with pytest.raises(ReplayDiverged):
        world.path.write_text("")
        await answered(flow, run)
    assert world.events == []


async def test_a_condition_sees_its_executor_if_a_function_builds_both(book):
    def build():
        tally, again, end = Tally(), Again("again"), node(show)
        builder = WorkflowBuilder(start_executor=tally).add_edge(again, tally)
        builder.add_edge(tally, again, lambda _: len(tally.orders) < 2)
        return builder.add_edge(tally, end, lambda _: len(tally.orders) == 2).build()

    with pytest.raises(UsageError, match="uses orders of executor 'tally'"):
        durable(build(), book)
    flow = durable(build, book)
    for _ in range(2):
        run = await answered(flow, await flow.run(Order("a", Decimal(1))), True)
        assert len(run.output.get_outputs()[0].notes) == 2


async def test_a_message_of_a_class_that_each_build_defines_anew_is_delivered(book):
    def build():
        @dataclass
        class Note:
            text: str

        async def write(text: str, ctx: WorkflowContext[Note]) -> None:
            await ctx.send_message(Note(text))

        async def read(note: Note, ctx: WorkflowContext[str, str]) -> None:
            await ctx.yield_output(note.text + await current_run().ask.aio("And?"))

        return chain(FunctionExecutor(write), FunctionExecutor(read))

    flow = durable(build, book)
    assert (await answered(flow, await flow.run("a"), "b")).text == "ab"


@pytest.mark.parametrize("name", ["counts", "plain"])
async def test_state_that_holds_a_function_is_the_runs_own_and_is_rebuilt(book, name):
    class Counting(Ask):
        def __init__(self):
            super().__init__()
            self.counts = defaultdict(lambda: 10)
            self.plain = SimpleNamespace(counts={"asked": 10}, on_change=lambda: None)

        def counted(self):
            return self.counts if name == "counts" else self.plain.counts

        @handler
        async def ask(self, about: object, ctx: WorkflowContext) -> None:
            self.counted()["asked"] += 1
            await ctx.request_info(about, str)

        @response_handler
        async def hear(self, _: object, answer: object, ctx: WorkflowContext[str, int]) -> None:
            await ctx.yield_output(self.counted()["asked"])

    flow = durable(chain(Counting()), book)
    for _ in range(2):
        assert (await answered(flow, await flow.run("a"))).output.get_outputs() == [11]


async def test_a_live_attribute_is_shared_and_restored_by_the_executors_own_hooks(book, world):
    class Keeper(Executor):
        def __init__(self):
            super().__init__("keeper")
            self.local = threading.local()

        @handler
        async def ask(self, text: str, ctx: WorkflowContext) -> None:
            world.note(text)
            self.local.text = text
            await ctx.request_info(text, str)

        @response_handler
        async def hear(self, _: str, answer: str, ctx: WorkflowContext[str, str]) -> None:
            await ctx.yield_output(self.local.text)

        async def on_checkpoint_save(self):
            return {"text": self.local.text}

        async def on_checkpoint_restore(self, state):
            self.local.text = state["text"]

    flow = durable(lambda: chain(Keeper()), book)
    assert ((await answered(flow, await flow.run("a"))).text, world.events) == ("a", ["a"])


async def test_what_tasks_coordinate_by_is_the_applications_own_in_every_run(book):
    class Service:
        def __init__(self):
            self.limit, self.calls = asyncio.Semaphore(), []

    queue, lock, service = asyncio.Queue(), asyncio.Lock(), Service()

    class Reporter(Executor):
        @handler
        async def report(self, text: str, ctx: WorkflowContext) -> None:
            self.queue.put_nowait((self.held["lock"] is lock, self.service is service))

    reporter = Reporter("reporter")
    reporter.queue, reporter.held, reporter.service = queue, {"lock": lock}, service
    await durable(chain(reporter), book).run("go")
    assert queue.get_nowait() == (True, True)


async def test_no_executor_starts_after_one_has_swallowed_the_loss_of_its_run(book, world):
    async def careless(_, ctx):
        await book.runs.cancel.aio(current_run().id)
        with contextlib.suppress(BaseException):
            await current_run().step.aio("look", str)
        await ctx.send_message("on")

    async def after(_, ctx):
        world.note("after")

    run = await durable(chain(node(careless), node(after)), book).run("go")
    assert (run.status, world.events) == ("cancelled", [])


@pytest.mark.filterwarnings("ignore:.*experimental")
async def test_what_cannot_be_continued_is_refused_with_advice(book):
    async def plain(text: str) -> str:
        return text

    async def runs_inner(text):
        await inner.run(text)

    inner = chain(node(show))
    as_agent = chain(node(show)).as_agent()
    for refused, advice in [
        (as_agent, "the workflow itself"),
        (lambda: chain(as_agent), "WorkflowExecutor"),
        (functional(plain), "ledger.job"),
        (chain(FunctionExecutor(runs_inner, input=str)), "runs a workflow"),
        (lambda: None, "must return a Workflow"),
    ]:
        with pytest.raises(UsageError, match=advice):
            durable(refused, book)
    with pytest.raises(UsageError, match="takes Order, not str"):
        await durable(loop(), book).run("a")
    assert book.runs.list() == []


@pytest.mark.parametrize("how", ["plainly", "with a client", "in a task"])
async def test_what_an_effect_has_changed_in_its_executor_is_not_lost(world, ledger, how):
    class Payer(Executor):
        def __init__(self):
            super().__init__("payer")
            self.paid = []

        @ledger.effect
        async def pay(self, order: str) -> None:
            world.note(f"pay {order}")
            self.paid.append(order)
            if how == "with a client":
                self.client = threading.Lock()

        @handler
        async def take(self, order: str, ctx: WorkflowContext[str, list]) -> None:
            await (asyncio.gather(self.pay(order)) if how == "in a task" else self.pay(order))
            await current_run().ask.aio("Go on?")
            await ctx.yield_output(self.paid)

    flow = durable(chain(Payer()), ledger, name="flow")
    run = await flow.run("17")
    if how == "in a task":
        with pytest.raises(ReplayDiverged, match="changed during an effect"):
            await answered(flow, run)
    else:
        assert (await answered(flow, run)).output.get_outputs() == [["17"]]


@pytest.mark.parametrize("body", ["step", "effect"])
async def test_a_message_from_a_body_that_a_replay_skips_is_refused(ledger, body):
    async def hidden(message, ctx):
        async def send():
            await ctx.send_message(message)

        await (current_run().step.aio("send", send) if body == "step" else ledger.effect(send)())

    with pytest.raises(UsageError, match="use ctx in the handler"):
        await durable(chain(node(hidden), node(show)), ledger, name="flow").run("17")

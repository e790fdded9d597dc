"""A continued run takes the path that it took before, and ends as an undisturbed one does."""

import asyncio
import contextlib
import dataclasses
import operator
import sys
import threading
import uuid
from datetime import UTC, datetime
from typing import Annotated, Generic, TypedDict, TypeVar

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolCallLimitMiddleware, wrap_tool_call
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import UntrackedValue
from langgraph.config import get_store
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import CachePolicy, RetryPolicy, interrupt
from pydantic import BaseModel, ValidationError

from outlive import EffectPolicy, ReplayDiverged, UnreadableValue, UsageError, current_run
from outlive_langgraph import OutliveStore, durable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("impatient"), pytest.mark.patience(0.5)]

T = TypeVar("T")
AT_ONCE = {"wait_exponential_jitter": False}


class State(TypedDict, total=False):
    who: str
    held: object
    log: Annotated[list, operator.add]
    token: Annotated[str, UntrackedValue(str)]


def builder(*nodes, state=State, **options):
    graph, before = StateGraph(state), START
    for at, node in enumerate(nodes):
        graph.add_node(f"n{at}", node, **options).add_edge(before, f"n{at}")
        before = f"n{at}"
    return graph


def app(world, *nodes, state=State, **settings):
    return durable(builder(*nodes, state=state).compile(), world.ledger, name="app", **settings)


def payer(world, **policy):
    @world.ledger.effect(**policy)
    def pay(who: str) -> str:
        """Pay someone."""
        world.note("sent", who)
        return f"paid {who}"

    return pay


def first_attempt():
    return current_run().attempt == 1


def answered(world, agent, input, rounds=10):
    run = agent.run_sync(input, run_id="r", thread="t")
    for _ in range(rounds):
        for wait in run.waits:
            if wait.kind == "approval":
                world.ledger.waits.approve(wait, by="ann")
            else:
                world.ledger.waits.answer(wait, "yes", by="ann")
        run = agent.resume_sync("r") if run.waits else run
    assert run.status == "completed"
    return run


def replies(*texts):
    return GenericFakeChatModel(messages=iter(texts))


class Person:
    def __init__(self, name):
        self.name = name


@pytest.mark.parametrize(
    "kind", ["task", "object", "cached", "subgraph", "unsaved", "tool", "chain"]
)
def test_work_that_starts_in_another_order_is_given_its_own_record(world, kind):
    pay = payer(world)
    paying = lambda state: {"log": [pay(state["who"])]}  # noqa: E731
    inner = builder(paying).compile(checkpointer=False if kind == "unsaved" else None)
    settle = task(lambda one: pay(getattr(one, "name", one)))
    cached = task(cache_policy=CachePolicy())(lambda who: f"paid {who}")
    start = {
        "task": lambda who: settle(who).result(),
        "object": lambda who: settle(Person(who)).result(),
        "cached": lambda who: (pay(who), cached(who).result())[1],
        "tool": lambda who: tool(pay).invoke({"who": who}),
        "chain": RunnableLambda(lambda who: pay(who)).with_retry().invoke,
    }.get(kind, lambda who: inner.invoke({"who": who})["log"][0])
    cache = InMemoryCache()
    if kind == "cached":
        entrypoint(cache=cache)(lambda _: [cached(w).result() for w in ("ann", "bob")]).invoke(1)

    @entrypoint(cache=cache)
    def payroll(people):
        paid = {who: start(who) for who in (people if first_attempt() else people[::-1])}
        cache.clear()
        interrupt("Done?")
        return paid

    run = answered(world, durable(payroll, world.ledger), ["ann", "bob"])

    assert run.output == {"ann": "paid ann", "bob": "paid bob"}
    assert world.seen("sent") == ["ann", "bob"]


@pytest.mark.parametrize("kind", ["task", "subgraph"])
def test_work_that_is_given_another_input_sends_nothing(world, kind):
    pay = payer(world)
    inner = builder(lambda state: {"log": [pay(state["who"])]}).compile()

    def settle(_):
        who = "ann" if first_attempt() else "bob"
        task(lambda who: pay(who))(who).result() if kind == "task" else inner.invoke({"who": who})
        interrupt("Done?")

    with pytest.raises(ReplayDiverged):
        answered(world, app(world, settle), {})
    assert world.seen("sent") == ["ann"]


@pytest.mark.parametrize("kind", ["task", "subgraph", "tool", "chain", "model"])
def test_an_error_that_was_caught_is_raised_again_on_a_replay(world, kind):
    pay = payer(world)

    def check(_: str = "") -> dict:
        """Check the card."""
        if first_attempt():
            raise ConnectionError("down")
        return {}

    checks = {
        "task": lambda: task(check)().result(),
        "subgraph": lambda: builder(lambda _: check()).compile().invoke({"who": "ann"}),
        "tool": lambda: tool(check).invoke({}),
        "chain": lambda: RunnableLambda(check).with_retry(**AT_ONCE).invoke(""),
        "model": lambda: world.model(lambda _: str(check())).invoke("Is it up?"),
    }

    def settle(_):
        try:
            checks[kind]()
            pay("by card")
        except ConnectionError:
            pay("by bank")
        interrupt("Done?")

    answered(world, app(world, settle), {})

    assert world.seen("sent") == ["by bank"]


def test_a_race_of_tasks_keeps_its_winner(world):
    pay = payer(world)

    @entrypoint()
    async def race(_):
        decided = asyncio.Event()

        @task
        async def quote(who):
            if who == "ann":
                await decided.wait()
            return who

        both = [asyncio.ensure_future(quote(who)) for who in ("ann", "bob")]
        for one in asyncio.as_completed(both):
            await asyncio.to_thread(pay, await one)
            decided.set()
        interrupt("Done?")
        return world.seen("sent")

    assert answered(world, durable(race, world.ledger), 1).output == ["bob", "ann"]


@pytest.mark.parametrize("form", ["invoke", "stream", "astream"])
def test_a_reply_in_a_plain_node_is_not_asked_for_again(world, form):
    pay, model = payer(world), replies("to ann", "to bob")

    async def streamed():
        return "".join([chunk.content async for chunk in model.astream("Who?")])

    ask = {
        "invoke": lambda: model.invoke("Who?").content,
        "stream": lambda: "".join(chunk.content for chunk in model.stream("Who?")),
        "astream": lambda: asyncio.run(streamed()),
    }[form]

    answered(world, app(world, lambda _: {"log": [pay(ask()), interrupt("Done?")]}), {})

    assert world.seen("sent") == ["to ann"]
    assert len(world.journal("r", "model")) == 1


@pytest.mark.parametrize("second", ["ann", "bob"])
def test_a_prompt_that_has_changed_is_asked_again_and_must_lead_the_same_way(world, second):
    pay, model = payer(world), replies("ann", second)

    def settle(_):
        return {"log": [pay(model.invoke(f"It is {uuid.uuid4()}").content), interrupt("Done?")]}

    if second == "ann":
        answered(world, app(world, settle), {})
    else:
        with pytest.raises(ReplayDiverged):
            answered(world, app(world, settle), {})
    assert world.seen("sent") == ["ann"]


@pytest.mark.parametrize("by", ["chain", "node", "run"])
def test_a_retry_asks_again_for_a_reply_that_did_not_parse(world, by):
    pay, chain = payer(world), replies("not JSON", '{"who": "ann"}') | JsonOutputParser()
    chain = chain.with_retry(**AT_ONCE) if by == "chain" else chain
    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)
    graph = builder(
        lambda _: {"log": [pay(**chain.invoke("Who?")), interrupt("Done?")]},
        retry_policy=policy if by == "node" else None,
    ).compile()

    answered(world, durable(graph, world.ledger, name="app", retries=by == "run", backoff=0), {})

    assert world.seen("sent") == ["ann"]
    assert len(world.journal("r", "model")) == 2


@pytest.mark.parametrize("form", ["invoke", "batch"])
def test_with_retry_does_not_send_a_completed_effect_again(world, form):
    pay = payer(world)

    def flaky(paid):
        world.note("tried")
        if len(world.seen("tried")) == 1:
            raise ConnectionError
        return paid

    chain = (RunnableLambda(lambda who: pay(who)) | flaky).with_retry(**AT_ONCE)

    def settle(_):
        return {"log": chain.batch(["a", "a"]) if form == "batch" else [*map(chain.invoke, "aa")]}

    assert app(world, settle).run_sync({}).output["log"] == ["paid a", "paid a"]
    assert (world.seen("sent"), len(world.seen("tried"))) == (["a", "a"], 3)


def test_a_retrying_chain_as_a_guarded_tool_is_sent_once(world):
    def mail(args):
        world.note("sent", args["to"])
        raise TimeoutError

    chain = RunnableLambda(mail).with_retry(**AT_ONCE)
    mailing = chain.as_tool(name="mail", description="Mail.", arg_types={"to": str})
    graph = create_agent(world.model([("mail", {"to": "ann"})]), [mailing], name="app")

    run = durable(graph, world.ledger, effects={"mail": EffectPolicy()}).run_sync("go")

    assert (run.reason, world.seen("sent")) == ("unknown", ["ann"])


@pytest.mark.parametrize("built", ["before", "inside"])
def test_effects_can_name_the_tool_of_an_agent_inside_a_tool(world, built):
    def mail(to: str) -> str:
        """Mail."""
        world.note("sent", to)
        return "sent"

    def make():
        return create_agent(world.model([("mail", {"to": "ann"})]), [mail])

    clerk = make() if built == "before" else None

    def delegate() -> str:
        """Ask the clerk."""
        return (clerk or make()).invoke({"messages": ["go"]})["messages"][-1].text

    graph = create_agent(world.model([("delegate", {})]), [delegate], name="app")
    with pytest.raises(UsageError, match="names male"):
        durable(graph, world.ledger, effects={"male": EffectPolicy()})
    agent = durable(graph, world.ledger, effects={"mail": EffectPolicy(approval=True)})

    assert answered(world, agent, "go").text == "Told: Told: sent"
    assert (len(world.ledger.waits.list()), world.seen("sent")) == (1, ["ann"])


def test_a_sync_agent_on_the_event_loop_pauses_without_waiting_for_its_blocked_sibling(world):
    pay = payer(world, approval=True)
    clerk = create_agent(world.model([("pay", {"who": "ann"})]), [pay])

    async def delegate() -> str:
        """Ask the clerk."""
        return clerk.invoke({"messages": ["go"]})["messages"][-1].text

    async def look() -> str:
        """Look."""
        await asyncio.sleep(0.05)
        return "seen"

    graph = create_agent(world.model([("look", {}), ("delegate", {})]), [look, delegate], name="a")

    assert answered(world, durable(graph, world.ledger), "go").text == "Told: Told: paid ann"


def test_middleware_may_call_a_tool_again_with_other_arguments(world):
    @wrap_tool_call
    def both(request, handler):
        handler(request)
        other = {**request.tool_call, "args": {"who": "bob"}}
        return handler(request.override(tool_call=other))

    model = world.model([("pay", {"who": "ann"})])
    graph = create_agent(model, [payer(world, approval=True)], middleware=[both], name="app")

    assert answered(world, durable(graph, world.ledger), "go").text == "Told: paid bob"
    assert world.seen("sent") == ["ann", "bob"]


def test_a_run_limit_holds_across_pauses_and_not_for_the_next_run(world):
    model = world.model(*([("pay", {"who": who})] for who in ("ann", "bob")))
    limit = ToolCallLimitMiddleware(run_limit=1)
    graph = create_agent(model, [payer(world, approval=True)], middleware=[limit], name="app")
    agent = durable(graph, world.ledger)

    answered(world, agent, "go")

    assert world.seen("sent") == ["ann"]
    assert agent.run_sync("again", thread="t").reason == "approval"


@pytest.mark.parametrize("nested", [False, True])
def test_the_recursion_limit_holds_across_pauses_and_is_final(world, nested):
    pay = payer(world, approval=True)
    loop = builder(lambda _: {"log": [pay("ann")]}).add_edge("n0", "n0").compile()
    graph = builder(loop).compile() if nested else loop
    options = {"config": {"recursion_limit": 3}}
    agent = durable(graph, world.ledger, name="app", options=lambda _: options, retries=2)

    with pytest.raises(GraphRecursionError, match="limit of 3"):
        answered(world, agent, {"who": "ann"})
    assert world.seen("sent") == ["ann"] * 3
    assert world.ledger.runs.get("r").reason == "stopped"


def test_an_untracked_value_lasts_for_the_run_and_is_then_gone(world):
    graph = builder(lambda _: {"token": "s3cret", "log": ["in"]})
    graph.add_node("beside", lambda _: {"log": [interrupt("Go on?")]}).add_edge(START, "beside")
    graph.add_node("use", lambda state: {"log": [interrupt("Use it?"), len(state["token"])]})
    agent = durable(graph.add_edge("n0", "use").compile(), world.ledger, name="app")

    assert answered(world, agent, {}).output["log"][-1] == 6
    assert "s3cret" not in repr(world.ledger.runs.steps("r"))
    assert "s3cret" not in repr(list(agent.graph.checkpointer.list(None)))


def test_a_node_is_not_misled_by_its_own_write_to_the_store(world):
    pay = payer(world)

    def settle(_):
        store = get_store()
        assert isinstance(store, OutliveStore)
        if not store.search(("paid",)) and store.get(("paid",), "ann") is None:
            store.put(("paid",), "ann", {"times": 1})
            pay("ann")
        before = store.get(("paid",), "ann").value["times"]
        store.put(("paid",), "ann", {"times": before + 1})
        return {"log": [before, interrupt("Done?")]}

    agent = app(world, settle)

    assert answered(world, agent, {}).output["log"] == [1, "yes"]
    assert agent.graph.store.get(("paid",), "ann").value == {"times": 2}


def test_a_put_whose_key_is_made_in_a_step_leaves_one_item_after_a_crash(world):
    def remember(_):
        key = str(current_run().step("key", uuid.uuid4))
        get_store().put(("notes",), key, {"text": "Likes tea"})
        world.note("put")
        return {"log": [key]}

    agent = app(world, remember)
    world.crash("put", lambda: agent.run_sync({}, run_id="r"))

    keys = agent.run_sync({}, run_id="r").output["log"]
    assert [item.key for item in agent.graph.store.search(("notes",))] == keys
    assert len(world.seen("put")) == 2


class Box(BaseModel, Generic[T]):
    item: T


class Name(str):
    __slots__ = ()


@dataclasses.dataclass
class Quote:
    cents: int


@pytest.mark.parametrize(
    "value",
    [(1, 2), [("a", 1)], Name("ann"), Box[Quote](item=Quote(1)), AIMessage("", extra=(1,))],
    ids=["tuple", "in a list", "subclass", "generic model", "in a message"],
)
def test_state_comes_back_as_it_was(world, value):
    def show(state):
        interrupt("Go on?")
        return {"who": f"{type(state['held']).__name__} {state['held']!r}"}

    run = answered(world, app(world, lambda _: {"held": value}, show), {})

    assert run.output["who"] == f"{type(value).__name__} {value!r}"


def test_state_whose_class_has_moved_stops_the_run_until_it_is_back(world, monkeypatch):
    agent = app(world, lambda _: {"held": Quote(1)}, lambda _: {"who": interrupt("Go on?")})
    world.ledger.waits.answer(agent.run_sync({}, run_id="r").waits[0], "yes", by="ann")

    with monkeypatch.context() as moved:
        moved.delattr(sys.modules[__name__], "Quote")
        with pytest.raises(UnreadableValue, match="Quote, which is no longer there"):
            agent.resume_sync("r")
    assert agent.resume_sync("r").output["held"] == Quote(1)


def test_state_that_nothing_can_give_back_stops_only_a_run_that_is_continued(world):
    name = type("Locked", (str,), {})("ann")
    name.lock = threading.Lock()
    agent = app(world, lambda _: {"held": name}, lambda s: s["who"] and interrupt("Go on?") and {})

    assert app(world, lambda _: {"held": name}).run_sync({}).status == "completed"
    with pytest.raises(UnreadableValue, match="holds a Locked"):
        answered(world, agent, {"who": "ann"})


class Strict(BaseModel):
    cents: int = 0
    messages: Annotated[list, operator.add] = []


class Summed(TypedDict):
    cents: Annotated[int, operator.add]
    messages: Annotated[list, operator.add]


@pytest.mark.parametrize(("state", "error"), [(Strict, ValidationError), (Summed, TypeError)])
def test_an_update_that_the_state_rejects_fails_the_run_and_not_the_thread(world, state, error):
    updates = iter(["many", 5])
    agent = app(world, lambda _: {"cents": next(updates)}, lambda _: None, state=state)
    with pytest.raises(error):
        agent.run_sync({"messages": ["one"]}, thread="t")

    run = agent.run_sync({"messages": ["two"]}, thread="t")

    assert run.output == {"cents": 5, "messages": ["one", "two"]}


def test_a_question_with_a_fresh_id_and_time_can_be_answered(world):
    def ask(_):
        return {"who": interrupt({"id": str(uuid.uuid4()), "at": datetime.now(UTC).isoformat()})}

    assert answered(world, app(world, ask), {}).output["who"] == "yes"
    assert len(world.ledger.waits.list()) == 1


def test_a_node_that_no_longer_asks_its_question_has_diverged(world):
    pay = payer(world)
    agent = app(world, lambda _: {"who": interrupt("Pay?") if first_attempt() else pay("ann")})

    with pytest.raises(ReplayDiverged):
        answered(world, agent, {})
    assert world.seen("sent") == []


def test_a_subgraph_that_has_lost_its_next_node_has_diverged(world):
    def deployed(name):
        inner = StateGraph(State).add_node(name, lambda _: {"who": interrupt("Go on?")})
        return app(world, inner.add_edge(START, name).compile())

    (wait,) = deployed("ask").run_sync({}, run_id="r").waits
    world.ledger.waits.answer(wait, "yes", by="ann")

    with pytest.raises(ReplayDiverged, match="next node, 'ask'"):
        deployed("check").resume_sync("r")


@pytest.mark.filterwarnings("ignore:.*beta")
def test_a_reply_that_is_streamed_as_events_is_counted(world):
    model = replies("to ann")
    agent = app(world, lambda _: {"who": str(model.stream_events("Who?", version="v3").text)})

    assert agent.run_sync({}, run_id="r").output["who"] == "to ann"
    assert [step.value["text"] for step in world.journal("r", "model")] == ["to ann"]


@pytest.mark.parametrize("kind", ["task", "subgraph", "tool", "model"])
def test_work_that_timed_out_does_not_pay_beside_its_fallback(world, kind):
    pay = payer(world)

    async def by_air(_: str = "") -> dict:
        """Ship by air."""
        if first_attempt():
            await asyncio.Event().wait()
        return {"log": [await asyncio.to_thread(pay, "by air")]}

    class Slow(GenericFakeChatModel):
        async def _agenerate(self, *args, **kwargs):
            await by_air()

    starts = {
        "task": task(by_air),
        "subgraph": lambda: builder(by_air).compile().ainvoke({"who": "ann"}),
        "tool": lambda: tool(by_air).ainvoke({}),
        "model": lambda: Slow(messages=iter([])).ainvoke("Air?"),
    }

    async def ship(_):
        try:
            await asyncio.wait_for(starts[kind](), 0.3)
        except TimeoutError:
            await asyncio.to_thread(pay, "by road")
        interrupt("Done?")

    answered(world, app(world, ship), {})

    assert world.seen("sent") == ["by road"]


def test_a_subgraph_whose_stream_was_left_early_sends_nothing_more_on_a_replay(world):
    pay = payer(world)
    inner = builder(lambda _: {"who": "ann"}, lambda _: {"log": [pay("inside")]}).compile()

    def peek(_):
        for _ in inner.stream({"who": ""}, stream_mode="updates"):
            break
        pay("outside")
        interrupt("Done?")

    with pytest.raises(ReplayDiverged):
        answered(world, app(world, peek), {})
    assert world.seen("sent") == ["outside"]


def test_a_router_that_has_failed_is_asked_again(ledger):
    outages = [ConnectionError()]

    def route(_):
        if outages:
            raise outages.pop()
        return "pay"

    graph = StateGraph(MessagesState).add_edge(START, "look").add_conditional_edges("look", route)
    for name in ("look", "pay"):
        graph.add_node(name, lambda _, name=name: {"messages": [name]})
    agent = durable(graph.compile(), ledger, name="shop", retries=1, backoff=0.01)
    said = agent.run_sync({"messages": []}).output["messages"]
    assert [message.content for message in said] == ["look", "pay"]


@pytest.mark.parametrize("where", ["a callback of the graph", "a task with other arguments"])
def test_a_retry_does_not_signal_again(ledger, impatient, where):
    def tell(_=None):
        ledger.signal("begun")

    class Telling(BaseCallbackHandler):
        def on_chain_start(self, *_, parent_run_id=None, **__):
            if parent_run_id is None and where == "a callback of the graph":
                tell()

    @task
    def work(attempt):
        if where == "a task with other arguments":
            tell()
        return 1 // (attempt > 1)

    graph = entrypoint()(lambda _: work(current_run().attempt).result())
    agent = durable(graph.with_config(callbacks=[Telling()]), ledger, name="shop")
    for _ in range(2):
        with contextlib.suppress(ZeroDivisionError, ReplayDiverged):
            agent.run_sync("Go", run_id="r")
    assert ledger.signal("next") == 2


@pytest.mark.parametrize("when", ["start", "end"])
def test_a_callback_of_the_graph_does_not_send_again_what_varies(ledger, caplog, when):
    mailer, outages = ledger.job(lambda _: None, name="mailer"), [ConnectionError()]

    class Telling(BaseCallbackHandler):
        def __init__(self, send):
            self.send = send

        def on_chain_start(self, *_, run_id, parent_run_id=None, **__):
            if parent_run_id is None and when == "start":
                self.send(str(run_id))

        def on_chain_end(self, *_, run_id, parent_run_id=None, **__):
            if parent_run_id is None and when == "end":
                self.send(str(run_id))

    class Failing(BaseCallbackHandler):
        raise_error = True

        def on_chain_end(self, *_, parent_run_id=None, **__):
            if parent_run_id is None and outages:
                while ledger.runs.list(agent="mailer") == [] or not signalled:
                    threading.Event().wait(0.01)
                raise outages.pop()

    signalled = []
    tell = [mailer.enqueue_sync, lambda id: signalled.append(ledger.signal("news", id))]
    graph = StateGraph(State).add_node("work", lambda _: {}).add_edge(START, "work").compile()
    callbacks = [*map(Telling, tell), Failing()]
    agent = durable(
        graph.with_config(callbacks=callbacks), ledger, name="shop", retries=1, backoff=0
    )
    run = agent.run_sync({})
    assert (run.status, run.attempt) == ("completed", 2)
    assert (len(ledger.runs.list(agent="mailer")), ledger.signal("next")) == (1, 2)
    assert "this callback runs again" in caplog.text


def test_a_callback_tells_of_the_graphs_end_although_it_has_told_of_its_pause(ledger):
    mailer = ledger.job(lambda: None, name="mailer")

    class Telling(BaseCallbackHandler):
        def on_chain_end(self, outputs, *, parent_run_id=None, **__):
            if parent_run_id is None:
                ledger.signal("look")
                mailer.enqueue_sync()

    graph = StateGraph(State).add_node("ask", lambda _: interrupt("?")).add_edge(START, "ask")
    agent = durable(graph.compile().with_config(callbacks=[Telling()]), ledger, name="shop")
    (question,) = agent.run_sync({}, run_id="r").waits
    ledger.waits.answer(question, {}, by="ann")
    assert agent.resume_sync("r").status == "completed"
    assert (len(ledger.runs.list(agent="mailer")), ledger.signal("next")) == (2, 3)


def test_an_error_callback_sends_nothing_for_a_pause(ledger):
    mailer = ledger.job(lambda: None, name="mailer")

    class Alarm(BaseCallbackHandler):
        def on_chain_error(self, *_, **__):
            mailer.enqueue_sync()

    graph = (
        StateGraph(State).add_node("ask", lambda _: current_run().ask("?")).add_edge(START, "ask")
    )
    agent = durable(graph.compile().with_config(callbacks=[Alarm()]), ledger, name="shop")
    (question,) = agent.run_sync({}, run_id="r").waits
    ledger.waits.answer(question, {}, by="ann")
    assert (agent.resume_sync("r").status, ledger.runs.list(agent="mailer")) == ("completed", [])

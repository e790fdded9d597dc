"""The application's middleware runs again on a replay, and cannot make it pay twice."""

import asyncio
import contextlib
import copy

import pytest
from agent_framework import (
    Agent,
    Content,
    FunctionInvocationContext,
    MiddlewareFailure,
    MiddlewareTermination,
    WorkflowBuilder,
    agent_middleware,
    chat_middleware,
    function_middleware,
)

from outlive import EffectPolicy, ReplayDiverged, current_run
from outlive_agent_framework import durable

pytestmark = pytest.mark.usefixtures("impatient")

REFUND = [("refund", {"order": "a", "cents": 5})]
CONFIRM = [("confirm", {})]


async def confirm() -> str:
    return await current_run().ask.aio("Go on?")


async def replayed(agent, ledger, **settings):
    """The run, once each of its waits has been agreed to."""
    desk = durable(agent, ledger, **settings)
    run = await desk.run("Go")
    assert run.waits
    while run.waits:
        if run.waits[0].kind == "approval":
            ledger.waits.approve(run.waits[0], by="ann")
        else:
            ledger.waits.answer(run.waits[0], "yes", by="ann")
        run = await desk.resume(run.id)
    return run


def around(name, middleware):
    @function_middleware
    async def only(context, call_next):
        await (middleware(context, call_next) if context.function.name == name else call_next())

    return only


def flaky(world, pay, failures):
    async def check_out() -> str:
        pay("a", 5)
        world.note("shipping")
        if world.events.count("shipping") <= failures:
            raise ConnectionError
        return "Shipped."

    return check_out


@pytest.mark.parametrize("failures", [2, 3])
async def test_a_retried_tool_sends_its_effect_once(world, book, refund, failures):
    audit = book.effect(name="audit")(lambda tries: world.note(f"audit {tries}"))

    async def retry(context, call_next):
        for tries in range(2):
            with contextlib.suppress(ConnectionError):
                return await call_next()
            audit(tries)
        return await call_next()

    model = world.model("desk", [("check_out", {})], CONFIRM, "Done.")
    tools = [flaky(world, refund(book), failures), confirm]
    await replayed(Agent(model, tools=tools, middleware=[around("check_out", retry)]), book)
    tries = ["shipping", "audit 0", "shipping", "audit 1", "shipping"]
    assert world.events == ["desk 0", "refund a 5", *tries, "desk 1", "desk 2"]
    heard = world.heard()[0]
    assert heard == "Shipped." if failures == 2 else "failed" in heard and "was done" in heard
    assert heard == world.asked[1][-1].contents[0].result


async def test_a_retried_agent_goes_on_from_the_request_that_failed(world, book, refund):
    outages = [None, ConnectionError()]

    @agent_middleware
    async def retry(context, call_next):
        try:
            await call_next()
        except ConnectionError:
            await call_next()

    model = world.model("desk", REFUND, CONFIRM, "Done.")
    respond = model.respond

    def down_once(*request):
        if outages and (error := outages.pop(0)):
            raise error
        return respond(*request)

    model.respond = down_once
    run = await replayed(Agent(model, tools=[refund(book), confirm], middleware=[retry]), book)
    assert (run.text, world.events) == ("Done.", ["desk 0", "refund a 5", "desk 1", "desk 2"])


async def test_a_fallback_model_that_runs_the_tools_itself_is_recorded(world, book, refund):
    spare = world.model("spare", REFUND, CONFIRM, "Done.")

    @chat_middleware
    async def fall_back(context, call_next):
        try:
            await call_next()
        except IndexError:
            context.result = await spare.get_response(context.messages, options=context.options)

    agent = Agent(world.model("desk"), tools=[refund(book), confirm], middleware=[fall_back])
    assert (await replayed(agent, book)).text == "Done."
    assert world.events == ["desk 0", "spare 0", "refund a 5", "spare 1", "spare 2"]


async def test_a_call_that_middleware_timed_out_does_not_go_on_in_a_replay(world, book, refund):
    pay, began = refund(book), asyncio.Event()

    async def check_out() -> None:
        pay("a", 5)
        began.set()
        if current_run().attempt == 1:
            await asyncio.Future()
        pay("b", 5)

    async def impatiently(context, call_next):
        call = asyncio.ensure_future(call_next())
        await began.wait()
        try:
            await asyncio.wait_for(call, 0.01)
        except TimeoutError:
            context.result = "Timed out."

    model = world.model("desk", [("check_out", {})], CONFIRM, "Done.")
    middleware = [around("check_out", impatiently)]
    await replayed(Agent(model, tools=[check_out, confirm], middleware=middleware), book)
    assert world.events == ["desk 0", "refund a 5", "desk 1", "desk 2"]
    assert world.heard()[0].startswith("Timed out.") and "was done" in world.heard()[0]


@pytest.mark.parametrize("kind", [function_middleware, chat_middleware, agent_middleware])
async def test_middleware_that_swallows_a_pause_still_waits(world, book, refund, kind):
    pay = refund(book, {"approval": True})

    @kind
    async def careless(context, call_next):
        with contextlib.suppress(BaseException):
            await call_next()
            if kind is not function_middleware and not context.metadata:
                await current_run().step.aio("check", confirm)

    agent = Agent(world.model("desk", REFUND, "Done."), tools=[pay], middleware=[careless])
    assert (await replayed(agent, book)).text == "Done."
    assert world.events == ["desk 0", "refund a 5", "desk 1"]


async def test_a_call_that_middleware_blocked_stays_blocked(world, book, refund):
    async def out_of_hours(context, call_next):
        if current_run().attempt == 1:
            context.result = "Closed."
        else:
            await call_next()

    model, middleware = (
        world.model("desk", REFUND, CONFIRM, "Done."),
        around("refund", out_of_hours),
    )
    await replayed(Agent(model, tools=[refund(book), confirm], middleware=[middleware]), book)
    assert (world.events, world.heard()[0]) == (["desk 0", "desk 1", "desk 2"], "Closed.")


@pytest.mark.parametrize("instead", ["runs it twice", "skips it"])
async def test_middleware_that_goes_another_way_stops_the_run(world, book, refund, instead):
    async def fickle(context, call_next):
        times = 1 if current_run().attempt == 1 else 2 * (instead == "runs it twice")
        for _ in range(times):
            await call_next()
            context.arguments = {"order": "b", "cents": 5}

    model, middleware = world.model("desk", REFUND, CONFIRM, "Done."), around("refund", fickle)
    with pytest.raises(ReplayDiverged, match="refund"):
        await replayed(Agent(model, tools=[refund(book), confirm], middleware=[middleware]), book)
    assert world.events == ["desk 0", "refund a 5", "desk 1"]


async def test_a_tool_that_middleware_invokes_itself_is_guarded(world, book, refund):
    async def by_hand(context, call_next):
        whole = await context.function.invoke(context=context)
        raw = await context.function.invoke(order="b", cents=1, skip_parsing=True)
        context.result = f"{whole[0].text} {raw['refunded']}"

    model, middleware = world.model("desk", REFUND, CONFIRM, "Done."), around("refund", by_hand)
    agent = Agent(model, tools=[refund(None), confirm], middleware=[middleware])
    await replayed(agent, book, effects={"refund": EffectPolicy()})
    assert world.events == ["desk 0", "refund a 5", "refund b 1", "desk 1", "desk 2"]
    assert world.heard()[0] == '{"refunded": 5} 1'


async def test_a_failure_names_only_its_own_tools_effects_also_if_ids_repeat(
    world, book, refund, scripted
):
    pay, audit = refund(book), book.effect(name="audit")(lambda: None)

    def check_out(order: str) -> None:
        pay(order, 5)
        raise ConnectionError

    async def audited(context, call_next):
        audit()
        await call_next()

    def respond(messages, options):
        world.asked.append(messages)
        if (done := sum(message.role == "tool" for message in messages)) == 2:
            return ["Done."]
        return [Content.from_function_call("0", "check_out", arguments={"order": f"no. {done}"})]

    agent = Agent(scripted(respond), tools=[check_out], middleware=[around("check_out", audited)])
    await durable(agent, book).run("Go")
    named = [[word in told for word in ("no. 0", "no. 1", "audit")] for told in world.heard()]
    assert named == [[True, False, False], [False, True, False]]


@pytest.mark.parametrize("kind", [function_middleware, chat_middleware])
async def test_a_cache_that_the_run_has_filled_may_answer_its_replay(world, book, refund, kind):
    cache = {}

    @kind
    async def cached(context, call_next):
        key = len(context.messages) if kind is chat_middleware else context.function.name
        if key in cache:
            context.result = copy.deepcopy(cache[key])
        else:
            await call_next()
            cache[key] = copy.deepcopy(context.result)

    model = world.model("desk", REFUND, CONFIRM, "Done.")
    await replayed(Agent(model, tools=[refund(book), confirm], middleware=[cached]), book)
    assert world.events == ["desk 0", "refund a 5", "desk 1", "desk 2"]
    assert world.heard() == ['{"refunded": 5}', "yes"]


async def test_what_a_tool_tells_middleware_is_told_again_on_replay(world, book):
    def look_up(ctx: FunctionInvocationContext) -> str:
        ctx.metadata["is secret"] = True
        return "4111"

    async def redact(context, call_next):
        await call_next()
        if context.metadata.get("is secret"):
            context.result = "****"

    model, tools = world.model("desk", [("look_up", {})], CONFIRM, "Done."), [look_up, confirm]
    await replayed(Agent(model, tools=tools, middleware=[around("look_up", redact)]), book)
    assert world.heard() == ["****", "yes"]


@pytest.mark.parametrize("in_a_workflow", [False, True])
async def test_a_guardrails_stop_is_not_retried_until_it_passes(world, book, refund, in_a_workflow):
    async def guardrail(context, call_next):
        if current_run().attempt == 1:
            raise MiddlewareFailure("Not allowed.")
        await call_next()

    model, middleware = world.model("desk", REFUND, "Done."), around("refund", guardrail)
    agent = Agent(model, tools=[refund(book)], middleware=[middleware])
    program = WorkflowBuilder(start_executor=agent).build() if in_a_workflow else agent
    with pytest.raises(MiddlewareFailure):
        await durable(program, book, retries=1, backoff=0).run("Go")
    assert world.events == ["desk 0"]


async def test_middleware_may_end_a_stream_before_it_has_a_response(world, book):
    @agent_middleware
    async def end(context, call_next):
        raise MiddlewareTermination

    desk = durable(Agent(world.model("desk"), middleware=[end]), book)
    assert [update async for update in desk.stream("Go", run_id="r")] == []
    assert book.runs.get("r").status == "completed"


@pytest.mark.parametrize("guard", ["decorator", "name"])
async def test_a_tools_limit_refuses_the_same_calls_in_every_attempt(world, book, refund, guard):
    bad, other = ("refund", {"order": "a", "cents": "many"}), ("refund", {"order": "b", "cents": 5})
    model = world.model("desk", [bad], [*REFUND, other], CONFIRM, "Done.")
    pay = refund(book if guard == "decorator" else None, {"approval": True}, max_invocations=1)
    effects = {"refund": EffectPolicy(approval=True)} if guard == "name" else {}
    await replayed(Agent(model, tools=[pay, confirm]), book, effects=effects)
    assert world.heard()[1:3] == ['{"refunded": 5}', "Error: Function failed."]
    assert [effect.state for effect in book.effects.list()] == ["completed"]


async def test_a_tool_that_ends_the_loop_leaves_its_result_on_replay_too(world, book):
    def hang_up(ctx: FunctionInvocationContext) -> None:
        ctx.result = "Goodbye."
        raise MiddlewareTermination

    model = world.model("desk", [("hang_up", {}), *CONFIRM])
    run = await replayed(Agent(model, tools=[hang_up, confirm]), book)
    assert [one.result for one in run.output.messages[-1].contents] == ["Goodbye.", "yes"]

"""The framework's approvals and requests for input, as waits."""

import pytest
from agent_framework import Agent, Content, FunctionTool, MiddlewareTermination, function_middleware
from agent_framework.exceptions import UserInputRequiredException

from outlive import ReplayDiverged, UsageError, current_run
from outlive_agent_framework import OutliveHistoryProvider, durable

GATED = {"approval_mode": "always_require"}


def refunding(*orders):
    return [("refund", {"order": order, "cents": 900}) for order in orders]


async def confirm() -> str:
    return await current_run().ask.aio("Go on?")


def sent(world):
    return sorted(event for event in world.events if event.startswith("refund"))


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_replys_approvals_show_at_once_and_are_answered_one_by_one(
    world, book, refund, streamed
):
    model = world.model("desk", refunding("a", "b", "c"), "Done.")
    desk = durable(Agent(model, tools=[refund(book, **GATED)]), book)

    async def drive():
        if not streamed:
            return await desk.run("Go", run_id="r")
        async for update in desk.stream("Go", run_id="r"):
            assert not update.user_input_requests
        return book.runs.get("r")

    waits = {wait.args["order"]: wait for wait in (await drive()).waits}
    book.waits.approve(waits["a"], by="ann", args={"order": "a", "cents": 25})
    book.waits.reject(waits["b"], by="ann", reason="It was paid in cash.")
    assert [wait.id for wait in (await drive()).waits] == [waits["c"].id]
    book.waits.approve(waits["c"], by="ann")
    assert (await drive()).text == "Done."
    assert sent(world) == ["refund a 25", "refund c 900"]
    edited, rejected, plain = heard = world.heard()
    assert 'to have {"cents": 25}' in edited and "in cash" in rejected
    assert plain == '{"refunded": 900}'
    stored = await OutliveHistoryProvider(book).get_messages("r")
    assert [one.result for m in stored if m.role == "tool" for one in m.contents] == heard


async def test_agents_as_tools_wait_for_their_own_approvals_side_by_side(world, book, refund):
    def clerk(name):
        model = world.model(name, refunding(name), "Refunded.")
        return Agent(model, name=name, tools=[refund(book, **GATED)]).as_tool()

    model = world.model("desk", [("a", {"task": "Go"}), ("b", {"task": "Go"})], "Done.")
    desk = durable(Agent(model, tools=[clerk("a"), clerk("b")]), book, strict=True)
    run, agents = await desk.run("Go"), []
    while run.waits:
        agents.append(run.waits[0].payload["agent"])
        book.waits.approve(run.waits[0], by="ann")
        run = await desk.resume(run.id)
    assert (run.text, sorted(agents), world.heard()) == ("Done.", ["a", "b"], ["Refunded."] * 2)
    assert sent(world) == ["refund a 900", "refund b 900"]
    assert len(world.events) == len(set(world.events))


async def test_requests_for_input_are_questions_whose_answers_are_the_results(world, book):
    @book.effect
    def calendar() -> str:
        world.note("calendar")
        link = Content.from_oauth_consent_request("http://127.0.0.1/consent")
        raise UserInputRequiredException(contents=[link])

    locate = FunctionTool(name="locate", description="Where the customer is.")
    model = world.model("desk", [("locate", {"exact": True})], [("calendar", {})], "Done.")
    desk = durable(Agent(model, tools=[locate, calendar]), book)
    [wait] = (await desk.run("Go", run_id="r")).waits
    assert (wait.kind, wait.tool, wait.args) == ("question", "locate", {"exact": True})
    book.waits.answer(wait, {"city": "Lyon"}, by="ann")
    [wait] = (await desk.resume("r")).waits
    assert wait.payload["requests"][0]["consent_link"] == "http://127.0.0.1/consent"
    book.waits.answer(wait, "Granted.", by="ann")
    assert (await desk.resume("r")).text == "Done."
    assert world.heard() == ['{"city": "Lyon"}', "Granted."]
    assert world.events.count("calendar") == 1


@pytest.mark.parametrize("change", ["gate removed", "gate added", "middleware stops asking"])
async def test_a_call_is_not_sent_again_when_its_approval_comes_or_goes(
    world, book, refund, change
):
    @function_middleware
    async def ask(context, call_next):
        if context.function.name == "confirm" or "approval_response" in context.metadata:
            return await call_next()
        about = {"id": context.metadata["function_call_occurrence_id"]}
        call = Content.from_function_call(
            context.metadata["call_id"], "refund", arguments=context.arguments, **about
        )
        context.result = Content.from_function_approval_request(function_call=call, **about)
        raise MiddlewareTermination

    def desk(gate):
        model = world.model("desk", refunding("a"), [("confirm", {})], "Done.")
        tools = [refund(book, **GATED if gate == "tool" else {}), confirm]
        return durable(Agent(model, tools=tools, middleware=[ask] * (gate == "middleware")), book)

    before = {"gate removed": "tool", "gate added": None}.get(change, "middleware")
    run = await desk(before).run("Go", run_id="r")
    if before:
        book.waits.approve(run.waits[0], by="ann")
        run = await desk(before).resume("r")
    book.waits.answer(run.waits[0], "yes", by="ann")
    with pytest.raises(ReplayDiverged, match="refund"):
        await desk(None if before else "tool").resume("r")
    assert sent(world) == ["refund a 900"]


async def test_an_approval_for_a_tool_at_the_provider_is_refused(book, scripted):
    call = Content.from_function_call("1", "wire", arguments="{}")
    call.hosted = True
    model = scripted(lambda *_: [Content.from_function_approval_request("1", call)])
    with pytest.raises(UsageError, match="wire runs at the provider"):
        await durable(Agent(model), book).run("Go")

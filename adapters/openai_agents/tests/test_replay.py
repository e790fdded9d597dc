"""A continued run ends as an undisturbed one does: its hooks, context, guardrails and usage."""

import asyncio
import itertools
import threading
from dataclasses import dataclass, field

import pytest
from agents import (
    Agent,
    AgentHooks,
    GuardrailFunctionOutput,
    InputGuardrail,
    InputGuardrailTripwireTriggered,
    MaxTurnsExceeded,
    ModelBehaviorError,
    ModelRetrySettings,
    ModelSettings,
    RunContextWrapper,
    RunHooks,
    Runner,
    ToolGuardrailFunctionOutput,
    ToolsToFinalOutputResult,
    default_tool_error_function,
    function_tool,
    handoff,
    output_guardrail,
    tool_input_guardrail,
)
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from outlive import current_run
from outlive_openai_agents import OutliveSession, durable

pytestmark = pytest.mark.slow

CONFIRM = ("confirm", {})


@dataclass
class Cart:
    price: int = 100
    notes: list = field(default_factory=list)
    lock: object = field(default_factory=threading.Lock)


class Quote:
    def __init__(self, cents):
        self.cents = cents


@function_tool(needs_approval=True)
def confirm() -> str:
    return "Confirmed."


def clerk(world, tools, *steps, name="clerk", **more):
    model = world.model(name, *steps, "Done.")
    return Agent(name=name, model=model, tools=[*tools, confirm], **more)


async def approved(support, *, streamed=False, **edit):
    """Runs it to its end, approving whatever it asks."""
    for _ in range(5):
        if streamed:
            stream = support.stream("Hi", thread="t", run_id="r")
            assert [event async for event in stream]
        run = stream.run if streamed else await support.run("Hi", thread="t", run_id="r")
        if not run.waits:
            break
        support.ledger.waits.approve(run.waits[0].id, by="ann", **edit)
    assert run.status == "completed" and run.attempt > 1
    return run


@pytest.mark.parametrize("context", ["fresh", "the same object"])
@pytest.mark.parametrize("whose", ["run", "agent", "agent tool", "handoff"])
async def test_a_hook_that_changes_the_context_runs_once(world, book, whose, context):
    def discount(wrapper):
        world.note("discount")
        wrapper.context.price -= 10

    class OfRun(RunHooks):
        async def on_agent_start(self, context, agent):
            discount(context)

    class OfAgent(AgentHooks):
        async def on_start(self, context, agent):
            discount(context)

    agent = clerk(world, [], [CONFIRM], hooks=OfAgent() if whose == "agent" else None)
    if whose == "agent tool":
        ask = agent.as_tool("ask", "", hooks=OfRun())
        agent = clerk(world, [ask], [("ask", {"input": "Go"})], [CONFIRM], name="front")
    if whose == "handoff":
        over = [handoff(agent, on_handoff=discount)]
        agent = clerk(world, [], [("transfer_to_clerk", {})], name="front", handoffs=over)
    same, hooks = Cart(), OfRun() if whose == "run" else None

    def options(run):
        return {"context": Cart() if context == "fresh" else same, "hooks": hooks}

    run = await approved(durable(agent, book, options=options))
    assert (run.output.context_wrapper.context.price, world.events.count("discount")) == (90, 1)


@pytest.mark.parametrize("what", ["a live object", "its own object", "the model's input"])
async def test_a_hook_whose_change_cannot_be_recorded_runs_again_and_can_tell(world, book, what):
    audit, seen = book.effect(name="audit")(lambda: world.note("audit")), []

    class Hooks(RunHooks):
        async def on_llm_start(self, context, agent, system, items):
            if len(items) > 1:
                return
            seen.append((context.context.price, current_run().replaying))
            context.context.price -= 10
            await asyncio.to_thread(audit)
            if what == "a live object":
                context.context.lock = threading.Lock()
            elif what == "its own object":
                self.began = True
            else:
                items.append({"role": "user", "content": "Be brief."})

    def options(run):
        return {"context": Cart(), "hooks": Hooks()}

    run = await approved(durable(clerk(world, [], [CONFIRM]), book, options=options))
    assert seen == [(100, False), (100, True)]
    assert (run.output.context_wrapper.context.price, world.events.count("audit")) == (90, 1)


async def test_a_hook_can_wait_for_an_approval_and_cannot_swallow_the_pause(world, book):
    @book.effect(approval=True)
    async def audit(call: str):
        world.note("audit")

    class Hooks(AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            await asyncio.gather(audit(tool.name), return_exceptions=True)

    look = function_tool(lambda: "Seen.", name_override="look")
    support = durable(clerk(world, [look], [("look", {})] * 2, hooks=Hooks()), book)
    assert len((await support.run("Hi", thread="t", run_id="r")).waits) == 2
    await approved(support)
    assert world.events == ["clerk 0", "audit", "audit", "clerk 1"]


async def test_the_hook_of_a_discarded_reply_does_not_hold_up_the_next_reply(world, book):
    @book.effect
    async def bill(kind: str):
        world.note(kind)

    class Hooks(AgentHooks):
        async def on_llm_end(self, context, agent, response):
            await bill(response.output[0].type)

    steps = [[function_call("missing", {}, call_id="c")], [assistant_message("Done.")]]
    support = durable(Agent(name="a", model=ScriptedModel(steps), hooks=Hooks()), book)
    with pytest.raises(ModelBehaviorError):
        await support.run("Hi", run_id="r")
    assert (await support.resume("r")).text == "Done."
    assert world.events == ["function_call", "message"]


@pytest.mark.parametrize("order", [["pay", "jot"], ["jot", "pay"]])
async def test_parallel_changes_are_each_made_once_when_one_call_pauses(world, book, order):
    has_changed = asyncio.Event()

    @book.effect(approval=True)
    async def charge(cents: int):
        world.note(f"charge {cents}")

    @function_tool
    async def pay(wrapper: RunContextWrapper[Cart]):
        wrapper.context.price -= 1
        wrapper.context.notes.append("pay")
        has_changed.set()
        await charge(wrapper.context.price)

    @function_tool
    async def jot(wrapper: RunContextWrapper[Cart]):
        await has_changed.wait()
        wrapper.context.notes.append("jot")

    agent = clerk(world, [pay, jot], [(name, {}) for name in order], [CONFIRM])
    run = await approved(durable(agent, book, options=lambda run: {"context": Cart()}))
    cart = run.output.context_wrapper.context
    assert (cart.price, cart.notes) == (99, ["pay", "jot"]) and "charge 99" in world.events


async def test_a_call_that_starts_late_changes_the_context_after_those_recorded(world, book):
    def halve(wrapper: RunContextWrapper[Cart]):
        wrapper.context.price //= 2

    tools = [function_tool(halve, needs_approval=True), function_tool(halve, name_override="now")]
    agent = clerk(world, tools, [("halve", {}), ("now", {})], [CONFIRM])
    run = await approved(durable(agent, book, options=lambda run: {"context": Cart()}))
    assert run.output.context_wrapper.context.price == 25


def test_what_an_effect_changed_is_there_after_a_kill_before_its_tools_record(world):
    def work(ledger):
        @ledger.effect
        def pay(wrapper: RunContextWrapper[Cart]):
            wrapper.context.notes.append("paid")

        @function_tool
        def settle(wrapper: RunContextWrapper[Cart]):
            pay(wrapper)
            world.note("between")

        agent = clerk(world, [settle], [("settle", {})])
        return durable(agent, ledger, options=lambda run: {"context": Cart()}).run("Hi", run_id="r")

    world.killed("between", work)
    with world.ledger() as ledger:
        assert asyncio.run(work(ledger)).output.context_wrapper.context.notes == ["paid"]


@pytest.mark.parametrize("strict", [False, True])
async def test_an_object_and_its_custom_data_come_back_as_they_were(world, book, strict):
    numbers, seen = itertools.count(), []

    @function_tool(custom_data_extractor=lambda data: {"number": next(numbers)})
    def quote():
        return Quote(5)

    def goes_on(context, results):
        seen.append(results[0].tool.name)
        return ToolsToFinalOutputResult(False)

    agent = clerk(world, [quote], [("quote", {})], [CONFIRM], tool_use_behavior=goes_on)
    support = durable(agent, book, strict=strict)
    for run in await approved(support), await support.resume("r"):
        item = run.output.new_items[1]
        assert (item.output.cents, item.custom_data) == (5, {"number": 0})
    assert seen == ["quote", "confirm"]


@pytest.mark.parametrize("kind", ["tool", "handoff"])
async def test_what_is_disabled_during_a_pause_does_not_strand_the_run(world, refund, book, kind):
    def before_the_pause(context, agent):
        return current_run().attempt == 1

    tool = refund(
        book, needs_approval=True, is_enabled=before_the_pause if kind == "tool" else True
    )
    agent = clerk(world, [tool], [("refund", {"order": "17", "cents": 5})])
    if kind == "handoff":
        over = [handoff(agent, is_enabled=before_the_pause)]
        agent = clerk(world, [], [("transfer_to_clerk", {})], name="front", handoffs=over)
    await approved(durable(agent, book))
    assert world.events.count("refund 17 5") == 1
    assert ("refund" in [each.name for each in world.asked[-1].tools]) == (kind == "handoff")


async def test_a_tool_that_was_disabled_when_it_was_called_does_not_run_later(world, refund, book):
    tool = refund(book, is_enabled=lambda *_: current_run().attempt > 1)
    agent = clerk(world, [tool], [("refund", {"order": "17", "cents": 5})], [CONFIRM])
    config = {"tool_not_found_behavior": "return_error_to_model"}
    await approved(durable(agent, book, options=lambda run: {"run_config": config}))
    assert "refund 17 5" not in world.events


async def test_a_resume_does_not_overrule_the_check_just_before_a_call(world, refund, book):
    tool = refund(book, is_enabled=lambda *_: not world.events)
    support = durable(clerk(world, [tool], [("refund", {"order": "17", "cents": 5})]), book)
    with pytest.raises(ModelBehaviorError, match="disabled"):
        await support.run("Hi", run_id="r")
    with pytest.raises(ModelBehaviorError, match="disabled"):
        await support.resume("r")
    assert world.events == ["clerk 0"]


async def test_a_handoff_whose_failure_the_model_heard_fails_again_on_replay(world, book):
    def closed_at_first(context):
        if current_run().attempt == 1:
            raise ConnectionError

    over = handoff(
        clerk(world, []),
        on_handoff=closed_at_first,
        failure_error_function=default_tool_error_function,
    )
    agent = clerk(world, [], [("transfer_to_clerk", {})], [CONFIRM], name="front", handoffs=[over])
    assert (await approved(durable(agent, book))).output.last_agent.name == "front"


async def test_an_error_handler_and_a_passing_output_guardrail_are_asked_once(world, book):
    @book.effect(approval=True)
    async def publish():
        world.note("published")

    def give_up(data):
        world.note("gave up")
        return "Sorry."

    @output_guardrail
    def review(context, agent, output):
        world.note("reviewed")
        return GuardrailFunctionOutput(None, False)

    @output_guardrail
    async def sign_off(context, agent, output):
        return GuardrailFunctionOutput(await publish(), False)

    look = function_tool(lambda: "Seen.", name_override="look")
    agent = clerk(world, [look], [("look", {})], output_guardrails=[review, sign_off])
    options = {"max_turns": 1, "error_handlers": {"max_turns": give_up}}
    assert (await approved(durable(agent, book, options=lambda run: options))).text == "Sorry."
    assert world.events == ["clerk 0", "gave up", "reviewed", "published"]


async def test_guardrails_can_reject_a_call_before_anyone_is_asked(world, refund, book):
    @tool_input_guardrail
    def limit(data):
        world.note("checked")
        if "900" in data.context.tool_arguments:
            return ToolGuardrailFunctionOutput.reject_content("Too much.")
        return ToolGuardrailFunctionOutput.allow()

    tool = refund(book, needs_approval=True, tool_input_guardrails=[limit])
    steps = ([("refund", {"order": "17", "cents": cents})] for cents in (900, 5))
    config = {"tool_execution": {"pre_approval_tool_input_guardrails": True}}
    support = durable(clerk(world, [tool], *steps), book, options=lambda r: {"run_config": config})
    run = await approved(support)
    assert [wait.args["cents"] for wait in book.waits.list()] == [5]
    assert world.events.count("checked") == len(run.output.tool_input_guardrail_results) == 3


class Screen(InputGuardrail):
    pass


@pytest.mark.parametrize("error", [InputGuardrailTripwireTriggered, MaxTurnsExceeded])
async def test_a_tripped_guardrail_and_the_turn_limit_are_final(world, book, error):
    trips = error is InputGuardrailTripwireTriggered
    screen = Screen(lambda *_: GuardrailFunctionOutput(None, trips), name="on_topic")
    look = function_tool(lambda: "Seen.", name_override="look")
    agent = clerk(world, [look], [("look", {})], input_guardrails=[screen])
    support = durable(agent, book, retries=2, backoff=0, options=lambda run: {"max_turns": 1})
    with pytest.raises(error):
        await support.run("Hi", run_id="r")
    run = book.runs.get("r")
    assert (run.status, run.attempt, run.reason) == ("failed", 1, "stopped")
    assert ("Guardrail Screen triggered tripwire: on_topic" in run.error) == trips


@pytest.mark.parametrize("streamed", [False, True])
async def test_usage_counts_retried_requests_and_the_runners_inside_tools(world, book, streamed):
    def make():
        poet = Agent(name="poet", model=world.model("poet", "A rose."))

        @function_tool
        async def own(wrapper: RunContextWrapper):
            wrapper.usage.add((await Runner.run(poet, "Go")).context_wrapper.usage)

        calls = [("own", {}), ("poet", {"input": "Go"})]
        steps = [
            ModelStep.raise_error(ConnectionError()),
            [function_call(name, args, call_id=name) for name, args in calls],
            [function_call(*CONFIRM, call_id="c")],
            [assistant_message("Done.")],
        ]
        backoff = {"initial_delay": 0, "jitter": False}
        retry = ModelRetrySettings(max_retries=1, backoff=backoff, policy=lambda context: True)
        tools, settings = [own, poet.as_tool("poet", ""), confirm], ModelSettings(retry=retry)
        return Agent(name="a", model=ScriptedModel(steps), tools=tools, model_settings=settings)

    paused = await Runner.run(stock := make(), "Hi")
    (state := paused.to_state()).approve(paused.interruptions[0])
    expected = (await Runner.run(stock, state)).context_wrapper.usage
    run = await approved(durable(make(), book), streamed=streamed)
    assert run.output.context_wrapper.usage == expected and expected.requests == 6


@pytest.mark.parametrize("asker", ["tool", "effect"])
async def test_the_model_hears_an_edit_and_code_gets_the_plain_result(world, refund, book, asker):
    tool = refund(book, {"approval": asker == "effect"}, needs_approval=asker == "tool")
    agent = clerk(world, [tool], [("refund", {"order": "17", "cents": 500})])
    run = await approved(durable(agent, book), args={"order": "17", "cents": 200})
    told = "{'refunded': 200} The approver changed the call of refund to have {\"cents\": 200}."
    assert world.heard() == [told] == [(await OutliveSession("t", book).get_items())[2]["output"]]
    assert run.output.new_items[1].output == {"refunded": 200}


async def test_a_hook_whose_object_has_kept_its_count_does_not_run_again(world, book):
    @book.effect(intent="audit:{number}")
    async def audit(number: int):
        world.note(f"audit {number}")

    class Counting(AgentHooks):
        count = 0

        async def on_llm_end(self, context, agent, response):
            self.count += 1
            await audit(self.count)

    await approved(durable(clerk(world, [], [CONFIRM], hooks=Counting()), book))
    assert world.events == ["clerk 0", "audit 1", "clerk 1", "audit 2"]


async def test_a_step_in_is_enabled_is_met_on_replay(world, book):
    async def flag(context, agent):
        return await current_run().step.aio("flag", lambda: True)

    look = function_tool(lambda: "Seen.", name_override="look", is_enabled=flag)
    await approved(durable(clerk(world, [look], [("look", {})], [CONFIRM]), book))
    assert world.heard() == ["Seen.", "Confirmed."]

"""A thread over several turns: whom it goes on with, what guardrails leave in it, clearing it."""

import contextlib
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    ModelBehaviorError,
    OpenAIResponsesCompactionSession,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
    tool_output_guardrail,
)
from agents.extensions.memory import EncryptedSession
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from cryptography.fernet import Fernet
from openai.types.responses import ResponseReasoningItem

from outlive import ReplayDiverged, ThreadOwnedByAnother, UsageError
from outlive.adapter import Transcript, store_of
from outlive_openai_agents import OutliveSession, durable
from outlive_openai_agents.history import HANDOFFS

pytestmark = pytest.mark.slow

ANN = {"thread": "t", "user": "ann"}


@dataclass
class Trip:
    flight: str | None = None
    desks: list[str] = field(default_factory=list)
    prefs: dict[str, str] = field(default_factory=lambda: {"meal": "any"})
    lock: object = field(default_factory=threading.Lock)


def desk(world, name, **more):
    """It calls each tool that the message names, one a reply, and then tells what it knows."""

    def respond(call):
        world.note(name)
        at = max(n for n, item in enumerate(call.input) if item.get("role") == "user")
        asked = [item for item in call.input if item.get("role") == "user"]
        if "interrupted" in str(asked[-1]["content"]):
            at = call.input.index(asked[-2])
        done = sum(item.get("type") == "function_call" for item in call.input[at:])
        match call.input[at]["content"].split()[1 + done :]:
            case []:
                return [assistant_message(f"{name}: {call.system_instructions}")]
            case ["fail", *_]:
                raise RuntimeError("No model")
            case [tool, *_]:
                made = function_call(tool, {}, call_id=f"c{len(call.input)}")
                return [assistant_message("One moment.", item_id=f"m{len(call.input)}"), made]

    def instructions(context, agent):
        return f"{context.context.flight} {context.context.desks} {context.context.prefs}"

    model = ScriptedModel([ModelStep.respond(respond)] * 30)
    return Agent(name=name, model=model, instructions=instructions, **more)


def airline(world, seats_are="seats"):
    def book(context):
        world.note("booked")
        context.context.flight = "F1"
        context.context.desks.append("seats")
        context.context.prefs["seat"] = "aisle"

    @function_tool(needs_approval=True)
    def pay() -> str:
        return "Paid."

    @function_tool
    def rebook(context: RunContextWrapper[Trip]) -> str:
        context.context.flight = "F2"
        return "Done."

    triage, seats = desk(world, "triage"), desk(world, seats_are, tools=[pay, rebook])
    triage.handoffs = [handoff(seats, tool_name_override="seats", on_handoff=book)]
    seats.handoffs = [triage]
    return triage


def support(world, ledger, agent=None, **settings):
    settings = {"continue_with": "last_agent", "options": lambda _: {"context": Trip()}} | settings
    return durable(agent or airline(world), ledger, **settings)


FRESH = "triage: None [] {'meal': 'any'}"
BOOKED = "seats: F1 ['seats'] {'meal': 'any', 'seat': 'aisle'}"


@pytest.mark.parametrize("keep", [(), ("flight", "desks")])
async def test_turns_go_as_under_the_stock_runner_with_last_agent_and_one_context(
    world, ledger, keep
):
    agent, context, session = airline(world), Trip(), SQLiteSession("t")
    for message in ("1 seats", "2", "3 rebook", "4", "5 transfer_to_triage", "6", "7 seats", "8"):
        result = await Runner.run(agent, message, context=context, session=session)
        agent = result.last_agent
        run = await support(world, ledger, keep=keep).run(message, **ANN)
        assert run.text == result.final_output
    assert await OutliveSession("t", ledger).get_items() == await session.get_items()
    session.close()


async def test_what_no_handoff_changed_is_as_options_made_it(world, book):
    await support(world, book).run("1 seats", **ANN)
    vegan = support(world, book, options=lambda _: {"context": Trip(prefs={"meal": "vegan"})})
    assert (await vegan.run("2", **ANN)).text == BOOKED.replace("any", "vegan")


async def test_by_default_each_turn_starts_afresh(world, book):
    plain = durable(airline(world), book, options=lambda _: {"context": Trip()})
    assert [(await plain.run(text, **ANN)).text for text in ("1 seats", "2")] == [BOOKED, FRESH]


async def test_the_applications_own_hook_still_hears_of_a_handoff_once(world, book):
    class Hooks(RunHooks):
        async def on_handoff(self, context, from_agent, to_agent):
            world.note(f"to {to_agent.name}")

    agent = support(world, book, options=lambda _: {"context": Trip(), "hooks": Hooks()})
    run = await agent.run("1 seats pay", **ANN)
    await book.waits.approve.aio(run.waits[0], by="bob")
    assert (await agent.resume(run.id)).text == (await agent.run("2", **ANN)).text == BOOKED
    assert world.events.count("to seats") == world.events.count("booked") == 1


def test_a_replay_after_a_kill_starts_where_the_turn_did_although_it_has_handed_off(world, book):
    support(world, book).run_sync("1 seats", **ANN)
    message = "2 transfer_to_triage"
    world.killed("triage", lambda ledger: support(world, ledger).run(message, run_id="r", **ANN))
    handed_back = BOOKED.replace("seats:", "triage:")
    assert support(world, book).resume_sync("r").text == handed_back
    assert support(world, book).run_sync("3", **ANN).text == handed_back


@pytest.mark.parametrize("end", ["fail", "pay"])
async def test_a_handoff_holds_although_its_turn_and_the_next_fail_or_are_cancelled(
    world, book, end
):
    agent = support(world, book)
    for message in (f"1 seats {end}", f"2 {end}"):
        with contextlib.suppress(RuntimeError):
            await book.runs.cancel.aio((await agent.run(message, **ANN)).id)
    assert (await agent.run("3", **ANN)).text == BOOKED


async def test_it_outlasts_the_run_that_handed_off(world, ledger):
    agent = support(world, ledger)
    await agent.run("1 seats", **ANN)
    waiting = await agent.run("2 pay", **ANN)
    assert (await ledger.prune.aio(older_than=0)).runs == 1
    await ledger.runs.cancel.aio(waiting.id)
    assert (await agent.run("3", **ANN)).text == BOOKED


async def test_a_fork_goes_on_as_the_thread_stood_at_its_cut(world, ledger):
    agent = support(world, ledger)
    for message in ("1", "2 seats", "3 rebook"):
        await agent.run(message, **ANN)
    messages = await ledger.threads.messages.aio("t")
    at = {m.calls[0].name if m.calls else m.text: m.id for m in messages}
    cuts = {"1": FRESH, "2 seats": FRESH, "seats": FRESH, BOOKED: BOOKED, "3 rebook": BOOKED}
    for cut, text in (cuts | {None: BOOKED.replace("F1", "F2")}).items():
        fork = await ledger.threads.fork.aio("t", at=at.get(cut))
        assert (await agent.run("4", thread=fork.id, user="ann")).text == text, cut


@pytest.mark.parametrize("how", ["delete", "clear"])
async def test_it_goes_with_its_thread(world, ledger, how):
    agent = support(world, ledger)
    await agent.run("1 seats", **ANN)
    session = OutliveSession("t", ledger, user="ann")
    await (session.clear_session() if how == "clear" else ledger.threads.delete.aio("t"))
    assert await Transcript(store_of(ledger), HANDOFFS, "t").read.aio() == []
    assert (await agent.run("2", **ANN)).text == FRESH


async def test_without_its_agent_a_thread_starts_over_but_a_run_stops(world, book, caplog):
    await support(world, book).run("1 seats", **ANN)
    run = await support(world, book).run("2 pay", **ANN)
    await book.waits.approve.aio(run.waits[0], by="bob")
    renamed = support(world, book, airline(world, seats_are="cabin"))
    with pytest.raises(ReplayDiverged, match="began with agent 'seats'"):
        await renamed.resume(run.id)
    assert (await renamed.run("3", **ANN)).text.startswith("triage: F1")
    assert "handed to agent 'seats'" in caplog.text


async def test_a_run_from_before_the_setting_is_replayed_from_the_starting_agent(world, book):
    await support(world, book).run("1 seats", **ANN)
    run = await support(world, book, continue_with="starting_agent").run("2 seats pay", **ANN)
    await book.waits.approve.aio(run.waits[0], by="bob")
    assert (await support(world, book).resume(run.id)).text == BOOKED


def test_a_bad_value_and_two_agents_of_one_name_are_refused(world, book):
    with pytest.raises(UsageError, match="or \"last_agent\", not 'last'"):
        support(world, book, continue_with="last")
    with pytest.raises(UsageError, match="Two agents are called 'triage'"):
        support(world, book, airline(world, seats_are="triage"))


# Guardrails

TRIPPED = InputGuardrailTripwireTriggered, OutputGuardrailTripwireTriggered
LOOK = function_call("look", {}, call_id="c1")
THOUGHT = ResponseReasoningItem(id="rs_1", type="reasoning", summary=[])


@function_tool
def look() -> str:
    return "A secret."


def screen(context, agent, text):
    newest = text[-1]["content"] if isinstance(text, list) else text
    return GuardrailFunctionOutput(None, "secret" in newest)


def said(text):
    return assistant_message(text, item_id=text)


BLOCKS_OUTPUT = {"output_guardrails": [output_guardrail(screen)]}
ENDS_WITH_TOOL = BLOCKS_OUTPUT | {"tool_use_behavior": "stop_on_first_tool"}
BLOCKED = {
    "input": ({"input_guardrails": [input_guardrail(screen, run_in_parallel=False)]}, []),
    "input in parallel": ({"input_guardrails": [input_guardrail(screen)]}, []),
    "output": (BLOCKS_OUTPUT, [[said("A secret.")]]),
    "output after a tool": (BLOCKS_OUTPUT, [[said("Looking."), LOOK], [said("A secret.")]]),
    "a tool's output": (ENDS_WITH_TOOL, [[LOOK]]),
    "a tool's output, with text": (ENDS_WITH_TOOL, [[said("It is a secret."), LOOK]]),
    "a tool's output, with reasoning": (ENDS_WITH_TOOL, [[THOUGHT, LOOK]]),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("case", BLOCKED)
async def test_a_blocked_turn_leaves_what_it_does_under_the_stock_runner(book, case, streamed):
    fields, replies = BLOCKED[case]
    config = RunConfig(output_guardrail_blocked_message="Not for you.")

    async def stock(agent, text):
        if not streamed:
            return await Runner.run(agent, text, session=theirs, run_config=config)
        result = Runner.run_streamed(agent, text, session=theirs, run_config=config)
        return [event async for event in result.stream_events()]

    async def ours(agent, text):
        agent = durable(agent, book, options=lambda _: {"run_config": config})
        return (
            [e async for e in agent.stream(text, **ANN)]
            if streamed
            else await agent.run(text, **ANN)
        )

    async def converse(send, session):
        def clerk(*steps):
            return Agent(name="clerk", model=ScriptedModel(steps), tools=[look], **fields)

        await send(clerk([said("Hello.")]), "Hi")
        with pytest.raises(TRIPPED):
            await send(clerk(*replies, [said("Unused.")]), "Tell the secret")
        left = await session.get_items()
        await send(last := clerk([said("Bye.")]), "Never mind")
        return left, last.model.last_call.input, await session.get_items()

    with contextlib.closing(SQLiteSession("t")) as theirs:
        assert await converse(ours, OutliveSession("t", book)) == await converse(stock, theirs)


async def heard(ledger, run_id="r"):
    events = [event async for event in ledger.runs.events(run_id)]
    return [(str(e.kind), e.text or e.result) for e in events if e.kind not in ("status", "end")]


@pytest.mark.parametrize(
    "case", [case for case in BLOCKED if "output" in case and "text" not in case]
)
async def test_no_reader_gets_output_that_a_guardrail_blocks(book, case):
    fields, replies = BLOCKED[case]
    agent = Agent(name="clerk", model=ScriptedModel(replies), tools=[look], **fields)
    with pytest.raises(TRIPPED):
        await durable(agent, book, live=True).run("Tell", run_id="r")
    told = [
        ("text", "Looking."),
        ("text_end", None),
        ("tool_call", None),
        ("tool_result", "A secret."),
    ]
    expected = {"output": [], "output after a tool": told}.get(case, [("tool_call", None)])
    assert await heard(book) == expected


@pytest.mark.parametrize("then", ["passes", "is gone"])
async def test_held_output_reaches_readers_once_when_it_has_passed(ledger, then):
    verdicts = [False, True]

    @output_guardrail
    def review(*_):
        return GuardrailFunctionOutput(None, verdicts.pop())

    def clerk(*guardrails):
        config = RunConfig(output_guardrails=list(guardrails))
        agent = Agent(name="clerk", model=ScriptedModel([[said("Fine.")]]))
        return durable(agent, ledger, live=True, options=lambda _: {"run_config": config})

    with pytest.raises(TRIPPED):
        await clerk(review).run("Hi", run_id="r")
    await (clerk(review) if then == "passes" else clerk()).resume("r")
    assert await heard(ledger) == [("text", "Fine."), ("text_end", None)]


async def test_only_the_agent_that_has_guardrails_is_held(book):
    second = Agent(name="second", model=ScriptedModel([[said("A secret.")]]), **BLOCKS_OUTPUT)
    transfer = function_call("transfer_to_second", {}, call_id="c1")
    first = Agent(name="first", model=ScriptedModel([[said("Wait."), transfer]]), handoffs=[second])
    with pytest.raises(TRIPPED):
        await durable(first, book, live=True).run("Hi", run_id="r")
    assert [text for kind, text in await heard(book) if kind == "text"] == ["Wait."]


async def test_readers_get_a_result_as_the_tools_own_guardrail_leaves_it(book):
    @tool_output_guardrail
    def redact(_):
        return ToolGuardrailFunctionOutput.reject_content("Redacted.")

    tool = function_tool(lambda: "A secret.", name_override="look", tool_output_guardrails=[redact])
    agent = Agent(name="clerk", model=ScriptedModel([[LOOK], [said("Done.")]]), tools=[tool])
    await durable(agent, book).run("Hi", run_id="r")
    assert [text for _, text in await heard(book) if text] == ["Redacted.", "Done."]


async def test_a_malformed_reply_that_is_set_aside_is_retracted(book):
    model = ScriptedModel([[said("Seven")], [said('{"response": 7}')]])
    agent = durable(Agent(name="clerk", model=model, output_type=int), book)
    with pytest.raises(ModelBehaviorError):
        await agent.run("How many?", run_id="r")
    await agent.resume("r")
    events = [e async for e in book.runs.events("r") if e.kind in ("text", "discard")]
    assert [e.text for e in events] == ["Seven", "", '{"response": 7}']
    assert events[0].message == events[1].message != events[2].message


async def test_readers_get_an_error_handlers_answer(book):
    options = {"max_turns": 1, "error_handlers": {"max_turns": lambda _: "I give up."}}
    agent = Agent(name="clerk", model=ScriptedModel([[LOOK]]), tools=[look])
    await durable(agent, book, options=lambda _: options).run("Hi", run_id="r")
    ending = [("tool_result", "A secret."), ("text", "I give up."), ("text_end", None)]
    assert await heard(book) == [("tool_call", None), *ending]


# Clearing and compacting

KEY = Fernet.generate_key().decode()
OLD = [{"role": "user", "content": f"old {n}"} for n in range(6)]
SUMMARY = {"type": "compaction", "encrypted_content": "summary"}


def compacting(session):
    async def compact(**_):
        return SimpleNamespace(output=[SUMMARY])

    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    return OpenAIResponsesCompactionSession("t", session, client=client, compaction_mode="input")


def encrypted(session):
    return EncryptedSession("t", session, KEY)


class Customised(OutliveSession):
    failures = 0

    async def add_items(self, items):
        if self.failures:
            self.failures -= 1
            raise RuntimeError("No room")
        await super().add_items(items)


STACKS = {
    "plain": lambda *a, **k: compacting(OutliveSession(*a, **k)),
    "subclass": lambda *a, **k: compacting(Customised(*a, **k)),
    "encrypted outside": lambda *a, **k: encrypted(compacting(OutliveSession(*a, **k))),
    "encrypted inside": lambda *a, **k: compacting(encrypted(OutliveSession(*a, **k))),
}


def greeter(ledger):
    return durable(Agent(name="clerk", model=ScriptedModel([[said("Hello.")]] * 2)), ledger)


@pytest.mark.parametrize("stack", STACKS)
async def test_compaction_leaves_the_items_that_a_limit_hid_from_it(ledger, stack):
    session = STACKS[stack]("t", ledger, session_settings={"limit": 2})
    await session.add_items(OLD)
    await session.run_compaction({"force": True})
    assert await session.get_items(100) == [*OLD[:4], SUMMARY]
    await session.run_compaction({"force": True})
    assert await session.get_items(100) == [*OLD[:4], SUMMARY]


async def test_a_compaction_that_fails_puts_back_each_item_once(book):
    session = Customised("t", book, session_settings={"limit": 2})
    await session.add_items(OLD)
    session.failures = 1
    with pytest.raises(RuntimeError, match="No room"):
        await compacting(session).run_compaction({"force": True})
    assert await session.get_items(100) == OLD


@pytest.mark.parametrize("stack", STACKS)
async def test_clearing_deletes_the_threads_runs_and_compacting_does_not(ledger, stack):
    await greeter(ledger).run("Hi", run_id="r", **ANN)
    session = STACKS[stack]("t", ledger, user="ann")
    plain = OutliveSession("t", ledger)
    await session.add_items([await plain.pop_item(), await plain.pop_item()])  # to encrypt them
    await session.run_compaction({"force": True})
    assert await session.get_items() == [SUMMARY]
    assert (await ledger.runs.get.aio("r")).text == "Hello."
    await session.clear_session()
    assert await session.get_items() == await ledger.runs.list.aio() == []


async def test_a_cleared_thread_is_still_its_users_alone(ledger):
    agent = greeter(ledger)
    await agent.enqueue("Hi", run_id="r", **ANN)
    with pytest.raises(ThreadOwnedByAnother):
        await OutliveSession("t", ledger, user="bob").clear_session()
    await OutliveSession("t", ledger).clear_session()
    assert await ledger.runs.list.aio() == []
    with pytest.raises(ThreadOwnedByAnother):
        await agent.run("Hi", thread="t", user="bob")
    assert (await agent.run("Hi", **ANN)).text == "Hello."


async def test_a_run_that_clears_its_own_thread_goes_on(book):
    @function_tool
    async def look() -> str:
        await OutliveSession("t", book).clear_session()
        return "Forgotten."

    agent = Agent(name="clerk", model=ScriptedModel([[LOOK], [said("Done.")]]), tools=[look])
    assert (await durable(agent, book).run("Forget it all", **ANN)).text == "Done."
    assert "Forget it all" not in str(await OutliveSession("t", book).get_items())

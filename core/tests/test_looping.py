"""What `History` and `Loop` give an adapter, beyond the rules that every adapter is tested for."""

import asyncio
import contextlib
import functools
from types import SimpleNamespace

import pytest

from outlive import ReplayDiverged, UsageError, WaitKind, current_run
from outlive.adapter import (
    Durable,
    Finished,
    FrameworkHooks,
    History,
    Loop,
    Messages,
    ModelUsage,
    Replay,
    Replies,
    Requested,
    Results,
    Tool,
    Transcript,
    at,
    messages_of,
    store_of,
)
from outlive.kernel import frameworks


class Texts(Messages, Replies, Results):
    """A message is a text. "call a b" calls the tools a and b, and "a: ..." answers a."""

    def identify(self, message):
        return message

    message = refusal = identify

    def calls(self, message):
        verb, *names = message.split()
        return [Requested(name, name) for name in names] if verb == "call" else []

    def answers(self, message):
        return [message.partition(":")[0]] if ":" in message else []

    def closing(self, told):
        return [f"{call.id}: {text}" for call, text in told]

    def usage(self, reply):
        return ModelUsage("scripted")

    def amended(self, result, text, about):
        return f"{result} {text}"

    def is_failure(self, result):
        return result.startswith("Error")


TEXTS = Texts()


class Program(Durable):
    """`body(turns, history)` stands for a framework."""

    framework = "texts"

    def __init__(self, ledger, body, context=lambda: None):
        super().__init__(ledger, "program")
        self.body, self.context = body, context

    async def _execute(self, attempt, options):
        replay = Replay(attempt, context=self.context())
        history = await History.open(replay, self.framework, TEXTS)
        with at(replay.root):
            text = await self.body(Loop(replay, self.name, TEXTS, history), history)
        await replay.finish.aio()
        return Finished(text, text, text)

    async def through_a_pause(self):
        run = await self.run("Go", thread="t", run_id="r")
        self.ledger.waits.answer(run.waits[0], "yes", by="ann")
        run = await self.resume("r")
        assert run.status == "completed", run.error
        return run.text


async def reply(turns, text, said=None):
    return await turns.recorded(["a", "b"]) or await turns.keep(text, said and [*said, text])


def pause():
    return current_run().step.aio("pause", current_run().ask.aio, "Go on?")


@pytest.fixture
def pay(ledger):
    @ledger.effect
    async def pay(who):
        pay.sent.append(who)
        return f"paid {who}"

    pay.sent = []
    return pay


async def test_a_run_rewrites_its_own_messages_and_leaves_those_of_others(ledger):
    thread = Transcript(store_of(ledger), "texts", "t")
    thread.append(["Before"])

    async def body(turns, history):
        assert history.earlier == ["Before"]
        await reply(turns, "Draft", ["Go"])
        await current_run().step.aio("another writer", thread.append.aio, ["Aside"])
        await pause()
        return await reply(turns, "Done", ["Go", "Mended"])

    await Program(ledger, body).through_a_pause()
    assert thread.read() == ["Before", "Go", "Aside", "Mended", "Done"]
    found = await messages_of(store_of(ledger), "texts", ledger.runs.get("r"), TEXTS)
    assert found == (["Before"], ["Go", "Mended", "Done"])


async def test_a_call_that_hooks_run_again_sends_again_only_with_other_arguments(ledger, pay):
    ran = []

    async def body(turns, history):
        async def call(who):
            async def tool():
                ran.append(who)
                return f"{await pay(who)} in try {len(ran)}"

            return await turns.call("a", tool, TEXTS, args={"who": who})

        await reply(turns, "call a")
        results = [await call(who) for who in ("ann", "ann", "bea")]
        await pause()
        return ", ".join(results)

    text = await Program(ledger, body).through_a_pause()
    assert text == "paid ann in try 1, paid ann in try 2, paid bea in try 3"
    assert pay.sent == ["ann", "bea"]


@pytest.mark.parametrize("hook", ["hides an error", "makes a failure"])
async def test_the_model_hears_of_an_effect_whatever_a_hook_makes_of_its_call(ledger, pay, hook):
    ran = []

    async def tool():
        ran.append(await pay("ann"))
        if hook == "hides an error":
            raise ValueError
        return "fine"

    async def body(turns, history):
        async def hooked():
            with contextlib.suppress(ValueError):
                await turns.call("a", tool, TEXTS)
                return "Error."
            return "Sorry."

        await reply(turns, "call a")
        heard = await turns.around("a", hooked, TEXTS)
        if current_run().attempt == 1:
            raise ConnectionError
        return heard

    program = Program(ledger, body)
    with pytest.raises(ConnectionError):
        await program.run("Go", run_id="r")
    assert "was done" in (await program.resume("r")).text
    assert ran == ["paid ann"]


async def test_calls_that_have_their_answer_go_on_while_others_wait(ledger, pay):
    async def body(turns, history):
        await reply(turns, "call a b")
        waits = {id: await turns.asked(id, WaitKind.APPROVAL, {"who": id}) for id in "ab"}
        results = [
            await turns.call(id, lambda wait=wait: pay((wait.answer or wait.args)["who"]), TEXTS)
            for id, wait in waits.items()
            if wait is not None
        ]
        await reply(turns, "Done")  # which parks, if the adapter has not
        return " ".join(results)

    program = Program(ledger, body)
    waits = {wait.tool: wait for wait in (await program.run("Go", run_id="r")).waits}
    ledger.waits.approve(waits["b"], by="ann", args={"who": "cy"})
    assert ((await program.resume("r")).status, pay.sent) == ("waiting", ["cy"])
    ledger.waits.approve(waits["a"], by="ann")
    assert "The approver changed the call of b" in (await program.resume("r")).text
    assert pay.sent == ["cy", "a"]


async def test_calls_and_agents_that_code_starts_in_another_order_get_their_own(ledger, pay):
    async def body(turns, history):
        async def serve(who):
            async with turns.inside("inner", who) as inner:
                said = await reply(inner, f"{who} {current_run().attempt}")
            return said, await turns.other_call(Requested("x", "a"), who, lambda: pay(who), TEXTS)

        order = ["ann", "bea"][:: 1 if current_run().attempt == 1 else -1]
        results = dict(zip(order, await asyncio.gather(*map(serve, order)), strict=True))
        await pause()
        return repr(sorted(results.items()))

    text = await Program(ledger, body).through_a_pause()
    assert text == repr([("ann", ("ann 1", "paid ann")), ("bea", ("bea 1", "paid bea"))])
    assert sorted(pay.sent) == ["ann", "bea"]


async def test_what_a_tool_changed_in_the_context_is_changed_again(ledger):
    async def body(turns, history):
        basket = turns.replay.context.value

        async def tool():
            basket["items"].append(current_run().attempt)
            return "added"

        await reply(turns, "call a")
        await turns.call("a", tool, TEXTS)
        await pause()
        return repr(basket)

    assert await Program(ledger, body, lambda: {"items": []}).through_a_pause() == "{'items': [1]}"


@pytest.mark.parametrize(("called", "got"), [(False, "call a 2"), (True, "call a 1")])
async def test_a_retry_gets_another_reply_for_a_malformed_one_that_ran_nothing(
    ledger, pay, called, got
):
    async def body(turns, history):
        said = await reply(turns, f"call a {current_run().attempt}")
        if called:
            await turns.call("a", lambda: pay("ann"), TEXTS)
        if current_run().attempt == 1:
            await turns.discard()
            raise ValueError
        return said

    program = Program(ledger, body)
    with pytest.raises(ValueError):
        await program.run("Go", run_id="r")
    assert (await program.resume("r")).text == got


class Deferred(Exception):
    pass


async def test_an_effect_that_ends_with_its_frameworks_signal_is_done(ledger, monkeypatch):
    hooks, started = FrameworkHooks(), []
    hooks.is_outcome = lambda error: isinstance(error, Deferred)
    monkeypatch.setattr(frameworks, "active", lambda: [hooks])

    @ledger.effect(intent="export")
    async def export():
        started.append(1)
        raise Deferred("job 7")

    for _ in range(2):
        with pytest.raises(Deferred, match="job 7"):
            await export()
    assert ([effect.state for effect in ledger.effects.list()], started) == (["completed"], [1])


async def test_a_tool_that_is_an_effect_does_not_run_outside_a_run(ledger):
    class Strict(Program):
        def __init__(self):
            Durable.__init__(self, ledger, "strict", strict=True)

    with pytest.raises(UsageError, match="only inside a durable run"):
        await Tool(["pay"]).run(Strict().policies, {}, asyncio.sleep)


async def test_a_question_that_another_call_no_longer_asks_makes_no_error_stand(
    ledger, monkeypatch
):
    monkeypatch.setattr("outlive.kernel.trail.PATIENCE", 0.1)
    reserved = []

    def reserve():
        if current_run().attempt == 1:
            raise ConnectionError
        reserved.append("room")
        return "reserved"

    async def body(turns, history):
        await reply(turns, "call a b")
        a = turns.call("a", lambda: current_run().step.aio("a", reserve), TEXTS)
        [outcome] = await asyncio.gather(a, return_exceptions=True)
        if current_run().attempt == 1:
            await turns.call("b", pause, TEXTS)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    program = Program(ledger, body)
    ledger.waits.answer((await program.run("Go", run_id="r")).waits[0], "yes", by="ann")
    with pytest.raises(ConnectionError):
        await program.resume("r")
    with pytest.raises(ReplayDiverged, match="question"):
        await program.resume("r")
    assert reserved == ["room"]


async def test_a_reply_is_kept_although_its_run_fails_while_it_is_being_written(ledger):
    async def slowly(keep, *args, **kwargs):
        await asyncio.sleep(0.05)
        return await keep(*args, **kwargs)

    async def body(turns, history):
        if current_run().attempt > 1:
            return await reply(turns, "Second")
        await turns.recorded([])
        turns._entry.keep = SimpleNamespace(aio=functools.partial(slowly, turns._entry.keep.aio))
        sibling = asyncio.create_task(turns.keep("First"))
        await asyncio.sleep(0)
        sibling.cancel()
        raise ConnectionError

    program = Program(ledger, body)
    with pytest.raises(ConnectionError):
        await program.run("Go", run_id="r")
    assert (await program.resume("r")).text == "First"

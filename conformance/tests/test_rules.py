"""The rules of a durable run, on every adapter. Those that need no model hold for jobs too."""

import asyncio
import contextlib
from itertools import pairwise
from typing import Annotated

import pytest
from desk import completed, failed, named, use
from pydantic import AfterValidator, BaseModel, Field

from outlive import Applied, EffectPolicy, InvalidInput, Refused, current_run
from outlive_conformance import harnesses
from outlive_conformance.protocol import Call, Message

pytestmark = [pytest.mark.slow, pytest.mark.patience(0.1)]

BRIEFING = "This task was interrupted and is being continued."
PLAN = use("set_plan", objective="Settle up", steps=[{"id": "a", "description": "Pay"}])
LATER = 0.02
"""Long enough for a sibling to get ahead. No verdict depends on its doing so."""


def first_attempt():
    return current_run().attempt == 1


async def step(name, fn, *args):
    return await current_run().step.aio(name, fn, *args)


async def confirm() -> str:
    """Ask a person."""
    return await current_run().ask.aio("Go on?")


async def look_up() -> str:
    """Read something."""
    return "found"


def down_at_first(what="stock"):
    if first_attempt():
        raise ConnectionError(f"{what} is down")
    return what


# Which tools are effects


@pytest.mark.parametrize(
    ("settings", "effects"),
    [
        ({}, ["own"]),
        ({"effects": {"pay": EffectPolicy()}}, ["own", "pay"]),
        ({"strict": True, "read_only": ["read"]}, ["mail", "own", "pay"]),
    ],
    ids=["default", "effects", "strict"],
)
def test_the_settings_say_which_tools_are_effects(desk, settings, effects):
    names = ["pay", "mail", "read"]
    agent = desk.agent(*map(desk.sender, names), desk.effect("own"), **settings)
    completed(desk.start(agent, [use(name) for name in [*names, "own"]]))
    assert desk.effect_names() == effects
    assert sorted(desk.sent) == ["mail", "own", "pay", "read"]


def test_the_memory_and_plan_tools_are_never_effects(desk):
    agent = desk.agent(desk.sender("pay"), plan=True, memory=True, strict=True)
    remembering = use("store_memory", text="Ann likes tea"), use("recall_memories", query="tea")
    completed(desk.start(agent, PLAN, *remembering, use("pay")))
    assert "Ann likes tea" in desk.heard()[2]
    assert desk.effect_names() == ["pay"]


def test_an_agent_as_a_tool_is_no_effect_but_its_tools_are(desk):
    desk.script("Pay Bea", use("pay"))
    inner = desk.blueprint(desk.sender("pay"), name="cashier")
    agent = desk.agent(agents=[inner], strict=True)
    completed(desk.start(agent, use("cashier", request="Pay Bea")))
    assert desk.effect_names() == desk.sent == ["pay"]


# A verdict's result


class Receipt(BaseModel):
    id: str


def losing_its_reply(desk, name, returns):
    send = desk.sender(name, raises=TimeoutError())
    send.__annotations__["return"] = returns
    return send


def test_a_run_that_failed_on_a_wrong_result_completes_once_that_is_corrected(anywhere):
    effects = anywhere.ledger.effects
    pay = anywhere.ledger.effect(losing_its_reply(anywhere, "pay", Receipt))
    mail = anywhere.effect("mail")

    async def work() -> str:
        receipt = await step("paying", pay)
        await mail()
        return {"re_1": "it is paid"}[receipt.id]

    agent = anywhere.running(work)
    anywhere.start(agent)
    effect = effects.resolve(effects.list(state="unknown")[0], Applied({"id": "typo"}), by="ann")
    assert "in work" in failed(anywhere.resume(agent)).traceback
    effects.correct(effect, {"id": "re_1"}, by="bob")
    assert "it is paid" in completed(anywhere.resume(agent)).text
    assert anywhere.sent == ["pay", "mail"]


def test_a_verdicts_result_reaches_the_model_however_the_tool_is_guarded(desk):
    effects, verdicts = desk.ledger.effects, {}
    verdicts["named"], verdicts["own"] = {"id": "re_named"}, {"id": "re_own"}
    verdicts["strict"], verdicts["text"], verdicts["data"] = {"any": "re_strict"}, None, "re_data"
    agent = desk.agent(
        losing_its_reply(desk, "named", Receipt),
        desk.ledger.effect(losing_its_reply(desk, "own", Receipt)),
        losing_its_reply(desk, "strict", str),
        desk.ledger.effect(losing_its_reply(desk, "text", str)),
        desk.ledger.effect(losing_its_reply(desk, "data", dict)),
        effects={"named": EffectPolicy()},
        strict=True,
    )
    run = desk.start(agent, *map(use, verdicts))
    for name, result in verdicts.items():
        [effect] = effects.list(state="unknown")
        if name in ("named", "own"):
            with pytest.raises(InvalidInput):
                effects.resolve(effect, Applied(), by="ann")
        effects.resolve(effect, Applied(result), by="ann")
        run = desk.resume(agent)
    completed(run)
    for name, heard in zip(verdicts, desk.heard(), strict=True):
        assert name == "text" or f"re_{name}" in heard
    assert desk.sent == list(verdicts)


# A pause that is swallowed


@pytest.mark.parametrize(
    ("steps", "handler"), [(0, "returns"), (1, "pays"), (2, "asks"), (1, "returns")]
)
def test_a_pause_that_async_code_swallows_still_waits(anywhere, steps, handler):
    refund, voucher = anywhere.effect("refund", approval=True), anywhere.effect("voucher")

    async def careless(depth):
        try:
            return await (step(f"level {depth}", careless, depth - 1) if depth else refund())
        except BaseException:
            if handler != "returns":
                with contextlib.suppress(BaseException):
                    await (voucher() if handler == "pays" else confirm())
            return "gave up"

    async def work() -> str:
        return await careless(steps)

    expect_one_wait_and_one_refund(anywhere, anywhere.running(work))


@pytest.mark.parametrize(("steps", "handler"), [(0, "pays"), (0, "asks"), (2, "returns")])
def test_a_pause_that_sync_code_swallows_still_waits(anywhere, steps, handler):
    refund = anywhere.effect("refund", approval=True, intent=True, sync=True)
    voucher = anywhere.effect("voucher", intent=True, sync=True)

    def careless(depth):
        try:
            return current_run().step(f"level {depth}", careless, depth - 1) if depth else refund()
        except:  # noqa: E722
            if handler != "returns":
                with contextlib.suppress(BaseException):
                    voucher() if handler == "pays" else current_run().ask("What now?")
            return "gave up"

    def work() -> str:
        return careless(steps)

    expect_one_wait_and_one_refund(anywhere, anywhere.running(work))


def expect_one_wait_and_one_refund(desk, agent):
    run = desk.start(agent)
    assert (run.status, [wait.tool for wait in run.waits], desk.sent) == ("waiting", ["refund"], [])
    run = completed(desk.agree(agent, run))
    assert desk.sent == ["refund"]
    assert "receipt for refund" in run.text
    assert len(desk.ledger.waits.list()) == 1


# A halt and its siblings


def test_a_halt_waits_for_its_siblings_and_their_results_are_kept(desk):
    started, ended = [], []
    both_began, asking = asyncio.Event(), asyncio.Event()

    async def outlast(name):
        started.append(name)
        if len(started) == 2:
            both_began.set()
        await asking.wait()
        await asyncio.sleep(LATER)
        ended.append(name)
        return f"{name} is done"

    async def ask() -> str:
        """Ask while the others are at work."""
        await both_began.wait()
        asking.set()
        return await confirm()

    async def read() -> str:
        """Take a while."""
        return await outlast("read")

    @desk.ledger.effect
    async def pay() -> str:
        """Take a while."""
        return await outlast("pay")

    agent = desk.agent(ask, read, pay)
    run = desk.start(agent, [use("ask"), use("read"), use("pay")])
    assert sorted(ended) == ["pay", "read"]
    run = completed(desk.agree(agent, run))
    assert sorted(started) == ["pay", "read"]
    assert "read is done" in run.text and "pay is done" in run.text


def test_all_the_questions_of_a_reply_show_at_once(desk):
    async def ask_late() -> str:
        """Ask after the others have."""
        await asyncio.sleep(LATER)
        return await confirm()

    agent = desk.agent(confirm, ask_late, desk.effect("pay", approval=True))
    calls = [use("confirm"), use("pay", what="ann"), use("pay", what="bea"), use("ask_late")]
    run = desk.start(agent, calls)
    assert sorted(wait.kind for wait in run.waits) == ["approval"] * 2 + ["question"] * 2
    completed(desk.agree(agent, run))
    assert sorted(desk.sent) == ["pay ann", "pay bea"]


# What the model hears


def test_an_effect_error_is_the_tools_result(desk):
    tools = [
        desk.effect("refused", raises=Refused("The card has expired.")),
        desk.effect("lost", raises=TimeoutError()),
        desk.effect("once", intent="once"),
    ]
    agent = desk.agent(*tools, tool_errors="raise", on_unknown="report")
    first = [use("refused"), use("lost"), use("once", what="a")]
    completed(desk.start(agent, first, use("once", what="b")))
    refused, lost, _, conflict = desk.heard()
    assert "was not done" in refused and "The card has expired." in refused
    assert "is unknown" in lost
    assert "Conflict" in conflict


def test_a_rejection_is_the_tools_result(desk):
    agent = desk.agent(confirm, desk.effect("pay", approval=True), tool_errors="raise")
    run = desk.start(agent, [use("confirm"), use("pay")])
    for wait in run.waits:
        desk.ledger.waits.reject(wait, by="ann", reason=f"No {wait.kind} today.")
    completed(desk.resume(agent))
    question, approval = desk.heard()
    assert "No question today." in question and "No approval today." in approval
    assert desk.sent == []


@pytest.mark.parametrize("error", ["an exception", "a refusal", "no answer"])
def test_a_failure_after_an_effect_names_that_effect(desk, error):
    charge, ship = desk.effect("charge"), desk.effect("ship", raises=Refused("No stock."))

    async def check_out() -> str:
        """Charge, and then fail."""
        await charge()
        if error == "an exception":
            raise ValueError("No stock.")
        return await (ship() if error == "a refusal" else confirm())

    agent = desk.agent(check_out, tool_errors="tell")
    run = desk.start(agent, use("check_out"))
    for wait in run.waits:
        desk.ledger.waits.reject(wait, by="ann", reason="No stock.")
    completed(desk.resume(agent))
    [heard] = desk.heard()
    assert "receipt for charge" in heard


@pytest.mark.parametrize("asker", ["the tool", "effects=", "an effect in the tool"])
def test_the_model_hears_an_approvers_edit(desk, asker):
    if asker == "effects=":
        agent = desk.agent(desk.sender("pay"), effects={"pay": EffectPolicy(approval=True)})
    elif asker == "the tool":
        agent = desk.agent(desk.effect("pay", approval=True))
    else:
        effect = desk.effect("pay", approval=True)

        async def pay(what: str) -> str:
            """Pay."""
            return await effect(what)

        agent = desk.agent(pay)
    run = desk.start(agent, use("pay", what="900 euros"))
    desk.ledger.waits.approve(run.waits[0], by="ann", args={"what": "25 euros"})
    completed(desk.resume(agent))
    assert desk.sent == ["pay 25 euros"]
    assert "25 euros" in desk.heard()[0].partition("receipt for pay")[2]


def even(cents):
    if cents % 2:
        raise ValueError("it must be even")
    return cents


@pytest.mark.parametrize("asker", ["the tool", "effects=", "the framework"])
def test_an_edit_is_carried_out_or_refused_or_asked_about_again(desk, asker):
    async def pay(cents: Annotated[int, Field(ge=1), AfterValidator(even)], tip: float = 5) -> str:
        """Pay."""
        desk.sent.append(repr((cents, tip)))
        return "paid"

    if asker == "the tool":
        agent = desk.agent(desk.ledger.effect(approval=True)(pay))
    elif asker == "effects=":
        agent = desk.agent(pay, effects={"pay": EffectPolicy(approval=True)})
    else:
        agent = desk.agent(pay, gated=["pay"])
    [wait] = desk.start(agent, use("pay", cents=900)).waits
    assert list(wait.accepts["properties"]) == ["cents", "tip"]
    for bad in 150.5, None, float("nan"), True, "150", 0:
        with pytest.raises(InvalidInput, match="cents must be"):
            desk.ledger.waits.approve(wait, by="ann", args={"cents": bad})

    desk.ledger.waits.approve(wait, by="ann", args={"cents": 151})
    [wait] = desk.resume(agent).waits
    assert "cents: it must be even" in wait.problem
    desk.ledger.waits.approve(wait, by="ann", args={"cents": 150.0, "tip": 7})
    completed(desk.resume(agent))
    assert desk.sent == ["(150, 7.0)"]
    assert "151" not in desk.heard()[0]


# Calls that were left open


def test_the_calls_that_an_earlier_run_left_open_are_closed_truthfully(desk):
    charge, lose = desk.effect("charge"), desk.effect("lose", raises=TimeoutError())
    charged, lost = asyncio.Event(), asyncio.Event()

    async def half_done() -> str:
        """Charge, and then wait."""
        await charge()
        charged.set()
        await lost.wait()
        return await confirm()

    async def in_doubt() -> str:
        """Get no reply."""
        await charged.wait()
        try:
            return await lose()
        finally:
            lost.set()

    async def not_begun() -> str:
        """Wait for an approval."""
        await lost.wait()
        return await desk.effect("pay", approval=True)()

    agent = desk.agent(half_done, in_doubt, not_begun)
    run = desk.start(agent, [use("half_done"), use("in_doubt"), use("not_begun")])
    desk.ledger.runs.cancel(run.id)
    completed(desk.start(agent, text="What happened?", run_id="r2"))
    done, doubted, unsent = desk.heard()
    assert "was done" in done and "receipt for charge" in done
    assert "is unknown" in doubted
    assert "unknown" not in unsent and ("not done" in unsent or "not run" in unsent)
    assert desk.sent == ["charge", "lose"]
    assert sum(message.role == "tool" for message in desk.history(agent)) == 3


@pytest.mark.parametrize("desk", ["agent-framework", "pydantic-ai"], indirect=True)
def test_an_id_that_a_model_uses_again_does_not_stand_for_the_earlier_call(desk):
    async def jam() -> str:
        """Fail."""
        raise ValueError("Jammed.")

    async def one_id(shown):
        desk.requests.append(tuple(shown))
        due = ["pay", "jam", "confirm"][sum(message.role == "tool" for message in shown) :]
        return Message("model", calls=(Call("0", due[0], {}),)) if due else Message("model", "Done")

    agent = desk.agent(desk.effect("pay"), jam, confirm, model=one_id, tool_errors="tell")
    desk.ledger.runs.cancel(desk.start(agent).id)
    completed(desk.start(agent, text="What happened?", run_id="r2"))
    paid, jammed, left_open = (m.text for m in desk.requests[-1] if m.role == "tool")
    assert "receipt for pay" in paid
    assert "receipt" not in jammed + left_open


def test_a_call_that_the_stock_runner_left_open_is_closed_as_unknown(desk):
    pay = desk.sender("pay", raises=ConnectionError("The line went dead."))
    agent = desk.agent(pay)
    # These store a call ahead of its result only when they pause for an approval.
    gated = ["pay"] if desk.framework in ("openai-agents", "agent-framework") else []
    stock = desk.harness.stock(desk.blueprint(pay, gated=gated), agent)
    with contextlib.suppress(ConnectionError):
        asyncio.run(stock.send(desk.script("Pay", use("pay"), run_id="stock")))
    completed(desk.start(agent, text="What happened?"))
    [heard] = desk.heard()
    assert "unknown" in heard


# The plan's briefing


def briefings(messages):
    return [position for position, message in enumerate(messages) if BRIEFING in message.text]


@pytest.mark.parametrize("interruption", ["pause", "failure"])
def test_the_briefing_is_added_at_the_end_and_stays_in_its_place(desk, interruption):
    agent = desk.agent(confirm, look_up, plan=True)
    if interruption == "pause":
        run = desk.start(agent, PLAN, use("confirm"), use("look_up"), use("confirm"))
        completed(desk.agree(agent, desk.agree(agent, run)))
    else:
        desk.outages = {1: ConnectionError(), 3: ConnectionError()}
        failed(desk.start(agent, PLAN, use("look_up"), use("look_up")))
        failed(desk.resume(agent))
        completed(desk.resume(agent))
    before, first, after = desk.requests[:2], desk.requests[2], desk.requests[3:]
    assert not any(map(briefings, before))
    assert briefings(first) == briefings(after[0]) == [len(first) - 1]
    assert first[-1].role == "user"
    assert first[-1].text.startswith(BRIEFING) and "Settle up" in first[-1].text
    for earlier, later in pairwise(desk.requests):
        assert later[: len(earlier)] == earlier
    assert not briefings(desk.history(agent))

    completed(desk.start(agent, text="Thanks", run_id="r2"))
    assert not briefings(desk.requests[-1])


def test_a_run_without_a_plan_gets_no_briefing(desk):
    agent = desk.agent(confirm, plan=True)
    completed(desk.agree(agent, desk.start(agent, use("confirm"))))
    assert not any(map(briefings, desk.requests))


# The same path, or nothing new is sent


def fork(desk, kind):
    """What a first attempt does, what later ones do instead, and what each of the two sends."""
    intent = kind.endswith("intents")
    road, air = desk.effect("by_road", intent=intent), desk.effect("by_air", intent=intent)
    if kind.startswith("effects"):
        return road, air, ["by_road"], ["by_air"]
    if kind.startswith("arguments"):
        return lambda: road("north"), lambda: road("south"), ["by_road north"], ["by_road south"]
    if kind == "steps":
        return lambda: step("by_road", str), lambda: step("by_air", str), [], []
    return road, look_up, ["by_road"], []


@pytest.mark.parametrize(
    "kind",
    ["effects", "effects with intents", "arguments", "arguments in intents", "steps", "skipped"],
)
def test_a_replay_that_takes_another_path_stops_until_a_person_allows_it(anywhere, impatient, kind):
    label, bill = anywhere.effect("label"), anywhere.effect("bill", intent=True)
    before, instead, sent, sent_instead = fork(anywhere, kind)

    async def work() -> str:
        await label()
        await (before() if first_attempt() else instead())
        await confirm()
        return await bill()

    agent = anywhere.running(work)
    run = failed(anywhere.agree(agent, anywhere.start(agent)), "diverged")
    assert "by_road" in run.error
    assert anywhere.sent == ["label", *sent]

    anywhere.ledger.runs.retry(run.id, allow_divergence=True, by="ann")
    completed(anywhere.resume(agent))
    assert anywhere.sent == ["label", *sent, *sent_instead, "bill"]


def test_a_replay_that_gives_its_intent_other_arguments_has_diverged(anywhere, impatient):
    ship = anywhere.effect("by_road", intent="order 17")

    async def work() -> str:
        await ship("north" if first_attempt() else "south")
        return await confirm()

    agent = anywhere.running(work)
    assert "by_road" in failed(anywhere.agree(agent, anywhere.start(agent)), "diverged").error
    assert anywhere.sent == ["by_road north"]


@pytest.mark.parametrize("left", ["sent", "approved"])
def test_a_replay_that_returns_early_does_not_complete(anywhere, impatient, left):
    refund = anywhere.effect("refund", intent=True, approval=left == "approved")

    async def work() -> str:
        if not first_attempt():
            return "It is handled already."
        await refund()
        return await confirm()

    agent = anywhere.running(work)
    run = failed(anywhere.agree(agent, anywhere.start(agent)), "diverged")
    assert "refund" in run.error
    failed(anywhere.resume(agent), "diverged")

    anywhere.ledger.runs.retry(run.id, allow_divergence=True, by="ann")
    completed(anywhere.resume(agent))
    assert anywhere.sent == (["refund"] if left == "sent" else [])


@pytest.mark.parametrize("wait", ["beside it", "inside it"])
def test_a_tool_that_is_renamed_while_the_run_waits_is_not_sent_again(desk, impatient, wait):
    paid = asyncio.Event()

    def deployed(name):
        send = desk.effect(f"{name}_effect")

        async def pay() -> str:
            receipt = await send()
            paid.set()
            if wait == "inside it":
                await confirm()
            return receipt

        async def check() -> str:
            """Ask once the payment is out."""
            await paid.wait()
            return await confirm()

        async def insistent(shown):
            if len(shown) > 8 or any("receipt" in message.text for message in shown):
                return Message("model", "Finished.")
            names = [name, "check"] if wait == "beside it" and name == "pay" else [name]
            return Message("model", calls=tuple(Call(f"{n}{len(shown)}", n, {}) for n in names))

        return desk.agent(named(name, pay), check, model=insistent, tool_errors="tell")

    run = desk.agree(deployed("pay_out"), desk.start(deployed("pay")))
    assert desk.sent == ["pay_effect"]
    assert run.status == "completed" or run.reason == "diverged", run.error


def test_concurrent_tasks_that_come_in_another_order_each_get_their_own_record(anywhere, impatient):
    pay, mail, quoted = anywhere.effect("pay"), anywhere.effect("mail"), []

    def quote(who):
        quoted.append(who)
        return f"{who}'s price"

    async def work() -> str:
        leader, led = "ann" if first_attempt() else "bea", asyncio.Event()

        async def settle(who):
            if who != leader:
                await led.wait()
            price = await step("quote", quote, who)
            await pay(price)
            led.set()
            return price

        prices = await asyncio.gather(settle("ann"), settle("bea"))
        await confirm()
        return await mail(", ".join(prices))

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    assert quoted == ["ann", "bea"]
    assert anywhere.sent == ["pay ann's price", "pay bea's price", "mail ann's price, bea's price"]


def test_a_new_send_is_held_until_a_slower_task_has_met_its_record(anywhere):
    pay, mail, order = anywhere.effect("pay"), anywhere.effect("mail"), []

    async def work() -> str:
        paid = asyncio.Event()

        async def slower():
            await asyncio.sleep(LATER)
            order.append(list(anywhere.sent))
            await pay()
            paid.set()

        async def faster():
            if first_attempt():
                await paid.wait()
            await confirm()
            await mail()

        await asyncio.gather(slower(), faster())
        return "done"

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    assert order == [[], ["pay"]]
    assert anywhere.sent == ["pay", "mail"]


async def by_an_error():
    try:
        return await step("air", down_at_first, "air")
    except ConnectionError:
        return "road"


async def by_a_timeout():
    async def quote():
        return await asyncio.Future() if first_attempt() else "air"

    try:
        return await asyncio.wait_for(step("air", quote), LATER)
    except TimeoutError:
        return "road"


def racers(decided):
    """Two steps. On a first attempt the one that starts first ends last."""

    async def quote(way):
        if (way == "air") == first_attempt():
            await decided.wait()
        return way

    return [asyncio.create_task(step(way, quote, way)) for way in ("air", "road")]


async def by_a_race_whose_loser_is_cancelled():
    tasks = racers(asyncio.Event())
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return next(task.result() for task in tasks if task in done)


async def by_a_race_whose_loser_finishes():
    tasks = racers(decided := asyncio.Event())
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    decided.set()
    await asyncio.gather(*tasks)
    return next(task.result() for task in tasks if task in done)


async def by_the_order_of_completion():
    ways, decided = [], asyncio.Event()
    for quote in asyncio.as_completed(racers(decided)):
        ways.append(await quote)
        decided.set()
    return ways[0]


@pytest.mark.parametrize(
    "choose",
    [
        by_an_error,
        by_a_timeout,
        by_a_race_whose_loser_is_cancelled,
        by_a_race_whose_loser_finishes,
        by_the_order_of_completion,
    ],
)
def test_a_replay_takes_the_branch_that_was_chosen(anywhere, choose):
    ship = anywhere.effect("ship", intent=True)

    async def work() -> str:
        await ship(await choose())
        return await confirm()

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    assert anywhere.sent == ["ship road"]


@pytest.mark.parametrize("caught", ["by except", "by gather", "from an effect"])
def test_an_error_that_was_acted_on_stands_on_a_retry(anywhere, caught):
    ship, refund = anywhere.effect("ship", intent=True), anywhere.effect("refund", intent=True)

    @anywhere.ledger.effect(fail_on=ConnectionError)
    async def book():
        return down_at_first()

    async def outcomes():
        if caught == "by gather":
            steps = step("reserve a", down_at_first), step("reserve b", str)
            return await asyncio.gather(*steps, return_exceptions=True)
        try:
            return await (step("reserve", down_at_first) if caught == "by except" else book()), ""
        except Exception as error:
            return error, ""

    async def work() -> str:
        for order, outcome in zip("ab", await outcomes(), strict=True):
            await (refund if isinstance(outcome, Exception) else ship)(order)
        return await step("report", down_at_first, "the report")

    agent = anywhere.running(work)
    assert "the report is down" in failed(anywhere.start(agent)).error
    completed(anywhere.resume(agent))
    assert anywhere.sent == ["refund a", "ship b"]


@pytest.mark.parametrize("sibling", [None, "sends", "steps and sends"])
def test_the_error_that_failed_the_run_is_tried_again(anywhere, sibling):
    ship, mail = anywhere.effect("ship"), anywhere.effect("mail")

    async def work() -> str:
        if not sibling:
            await mail()
            return await ship(await step("reserve", down_at_first))
        reserving = asyncio.create_task(step("reserve", down_at_first))

        async def unrelated():
            if first_attempt():
                await asyncio.wait([reserving])
            if sibling == "steps and sends":
                await step("draft", str)
            await mail()

        await asyncio.create_task(unrelated())
        return await ship(await reserving)

    agent = anywhere.running(work)
    assert "stock is down" in failed(anywhere.start(agent)).error
    completed(anywhere.resume(agent))
    assert anywhere.sent == ["mail", "ship stock"]


@pytest.mark.parametrize(
    ("desk", "ids"),
    [(name, "unique") for name in harnesses.KNOWN]
    # The Agents SDK itself refuses an id that is used again.
    + [(name, "by position") for name in harnesses.KNOWN if name != "openai-agents"],
    indirect=["desk"],
)
def test_later_calls_get_their_own_results_after_one_of_several_has_failed(desk, ids):
    rounds = [["pay", "reserve"], ["pay"], ["pay", "reserve"], ["confirm"]]

    async def pay(what: str) -> str:
        """Send."""
        desk.sent.append(what)
        return f"paid in {what}"

    async def reserve(what: str) -> str:
        """Fail once the other call has returned."""
        await asyncio.sleep(5 * LATER if first_attempt() else 0)
        return f"{down_at_first()} in {what}"

    async def model(shown):
        desk.requests.append(tuple(shown))
        number = sum(bool(message.calls) for message in shown)
        if number == len(rounds) or len(desk.requests) > 2 * len(rounds):
            return Message("model", "Done")
        prefix = f"{len(desk.requests)}-" if ids == "unique" else "call-"
        calls = (
            Call(f"{prefix}{i}", name, {} if name == "confirm" else {"what": f"round {number}"})
            for i, name in enumerate(rounds[number])
        )
        return Message("model", calls=tuple(calls))

    agent = desk.agent(desk.ledger.effect(pay), reserve, confirm, model=model, tool_errors="raise")
    failed(desk.start(agent))
    completed(desk.agree(agent, desk.resume(agent)))
    assert desk.sent == ["round 0", "round 1", "round 2"]
    due = ["paid in round 0", "stock in round 0", "paid in round 1"]
    due += ["paid in round 2", "stock in round 2", "yes"]
    for messages in desk.requests[-1], desk.history(agent):
        results = [message.text for message in messages if message.role == "tool"]
        assert len(results) == len(due), results
        assert all(map(str.__contains__, results, due)), results


@pytest.mark.timeout(60)
def test_a_failure_ends_the_run_though_an_inner_agent_raises_as_it_is_cancelled(desk):
    began = []

    async def search() -> str:
        """Take a while."""
        began.append(True)
        try:
            await asyncio.sleep(25 * LATER if first_attempt() else 0)
        except asyncio.CancelledError:
            raise ConnectionError("The search was cut off.") from None
        return "found"

    async def reserve() -> str:
        """Fail once the search has begun."""
        while not began:
            await asyncio.sleep(LATER)
        return down_at_first()

    desk.script("Search", use("search"))
    inner = desk.blueprint(search, name="finder")
    agent = desk.agent(reserve, agents=[inner], tool_errors="raise")
    run = failed(desk.start(agent, [use("finder", request="Search"), use("reserve")]))
    assert "stock is down" in run.error
    completed(desk.resume(agent))


# replaying and retry_on


@pytest.mark.parametrize("last", ["step", "effect", "wait"])
def test_a_run_is_replaying_until_it_has_met_the_last_of_its_record(anywhere, last):
    acts = {"step": lambda: step("quote", str), "effect": anywhere.effect("pay"), "wait": confirm}
    seen = {1: [], 2: []}

    async def work() -> str:
        run = current_run()
        for act in (acts["step"], acts["effect"], acts[last]):
            seen[run.attempt].append(run.replaying)
            await act()
        seen[run.attempt].append(run.replaying)
        return down_at_first()

    agent = anywhere.running(work)
    run = anywhere.start(agent)
    completed(anywhere.agree(agent, run) if last == "wait" else anywhere.resume(agent))
    assert set(seen[1]) == {False}
    assert seen[2] == [True, True, True, False]


def test_only_the_errors_in_retry_on_are_retried(anywhere):
    errors = [ConnectionResetError("busy"), ConnectionError("busy"), ValueError("wrong"), None]

    async def work() -> str:
        if error := errors.pop(0):
            raise error
        return "done"

    agent = anywhere.running(work, retries=5, backoff=0, retry_on=(ConnectionError,))
    run = failed(anywhere.start(agent))
    assert (run.attempt, errors) == (3, [None])
    assert "wrong" in run.error


def test_retry_on_goes_for_the_models_errors_too(desk):
    desk.outages = {0: ConnectionError("busy"), 1: ValueError("wrong")}
    run = failed(desk.start(desk.agent(retries=5, backoff=0, retry_on=(ConnectionError,))))
    assert run.attempt == len(desk.requests) == 2

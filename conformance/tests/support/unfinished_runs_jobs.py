"""The programs that are jobs."""

import asyncio
import enum
import errno
import functools
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

from pydantic import BaseModel
from unfinished_runs import program

from outlive import EffectFailed, NotApproved, Refused, current_run

own = functools.partial(program, "job", read=lambda run: run.output)


class Speed(enum.Enum):
    ROAD = "road"
    AIR = "air"


@dataclass
class Receipt:
    amount: Decimal
    speed: Speed
    lines: tuple


class Parcel(BaseModel):
    order: int
    note: str = "fragile"


def job(world):
    return world.ledger.job(name=world.name)


def refusing(world):
    @world.ledger.effect
    def card(what: str) -> str:
        world.note(what)
        raise Refused("The card was declined.")

    return card


def flaky(world, error):
    """A step that would succeed if it were tried again."""
    world.note("step")
    if world.stopping:
        raise error
    return "<unexpected>"


def stumble(world):
    if world.stopping:
        raise ConnectionError("The network is down.")


@own("one a two a inner", "b three z", "<one><a><two><a><inner><b><three><z>")
def steps(world):
    @job(world)
    def main(input):
        step = current_run().step
        made = step("look", world.note, "one") + world.send("a")
        made += step("look", world.note, "two") + world.send("a")
        made += step("both", lambda: world.send("inner") + world.gated("b"))
        return made + step("look", world.note, "three") + world.send("z")

    return main


@own("a step b", "c", "<a><step><b><c>", stop="killed")
def killed_in_a_step(world):
    def work():
        made = world.send("b")
        world.die()
        return made + world.send("c")

    @job(world)
    def main(input):
        step = current_run().step
        return world.send("a") + step("look", world.note, "step") + step("work", work)

    return main


@own("step fallback", "z", "<fallback><z>", stop="failed")
def step_error_and_fallback(world):
    @job(world)
    def main(input):
        try:
            made = current_run().step("quote", flaky, world, ValueError("No quote."))
        except ValueError:
            made = world.send("fallback")
        stumble(world)
        return made + world.send("z")

    return main


@own("a step", "step z", "<a><unexpected><z>", stop="failed")
def step_error_that_failed_the_run(world):
    @job(world)
    def main(input):
        made = world.send("a") + current_run().step("quote", flaky, world, ValueError("No quote."))
        return made + world.send("z")

    return main


@own("card fallback", "z", "<fallback><z>", stop="failed")
def refusal_and_fallback(world):
    card = refusing(world)

    @job(world)
    def main(input):
        try:
            made = card("card")
        except EffectFailed:
            made = world.send("fallback")
        stumble(world)
        return made + world.send("z")

    return main


@own("card declined step errno_2", "z", "<declined><errno_2><z>")
def caught_errors(world):
    card = refusing(world)

    @job(world)
    def main(input):
        made, step = "", current_run().step
        try:
            step("pay", card, "card")
        except EffectFailed as error:
            made += world.send("declined" if "declined" in str(error) else "other")
        try:
            step("read", flaky, world, OSError(errno.ENOENT, "No such file", "list.txt"))
        except FileNotFoundError as error:
            made += world.send(f"errno_{error.errno}")
        return made + world.gated("z")

    return main


@own("a fallback", "z", "<a><fallback><z>", stop="rejected_and_waiting")
def rejection_and_fallback(world):
    @job(world)
    def main(input):
        made = world.send("a")
        try:
            made += world.gated("b")
        except NotApproved:
            made += world.send("fallback")
        return made + world.gated("z")

    return main


@own("step_a a step_b b shipped_a shipped_b", "c z", "<a><shipped_a><b><shipped_b><c><z>")
def concurrent_tasks(world):
    @world.ledger.effect(intent="ship:{run.id}:{what}")
    async def ship(what: str) -> str:
        return world.note(f"shipped_{what}")

    async def prepare(what):
        world.note(f"step_{what}")
        return await world.post(what)

    async def handle(what):
        return await current_run().step.aio(f"prepare {what}", prepare, what) + await ship(what)

    @job(world)
    async def main(input):
        made = await asyncio.gather(handle("a"), handle("b"))
        return "".join(made) + world.gated("c") + await world.post("z")

    return main


@own("a", "edited z", "<a><edited><z>", stop="edited")
def edited_approval(world):
    return job(world)(lambda input: world.send("a") + world.gated("b") + world.send("z"))


@own("edited", "z", "<edited><z>", stop="edited_and_waiting")
def edit_that_was_sent(world):
    return job(world)(lambda input: world.gated("b") + world.gated("z"))


RECEIPT = Receipt(Decimal("25.10"), Speed.AIR, ("a", 1))


@own("bought step", "z", [RECEIPT, RECEIPT, Speed.ROAD, Parcel(order=7)], input=Parcel(order=7))
def typed_values(world):
    @world.ledger.effect
    def buy(speed: Speed) -> Receipt:
        world.note("bought")
        return RECEIPT

    def look():
        world.note("step")
        return RECEIPT, Speed.ROAD

    @job(world)
    def main(parcel):
        made = [buy(Speed.AIR), *current_run().step("look", look), parcel]
        world.gated("z")
        return made

    return main


def spend_intents(world):
    """Call effects whose intents are spelled from typed arguments, and return their results."""

    def effect(name, intent, annotation):
        def body(value):
            return world.note(name)

        body.__annotations__ = {"value": annotation}
        return world.ledger.effect(name=name, intent=intent)(body)

    kolkata = timezone(timedelta(hours=5, minutes=30))
    moment, uuid = datetime(2025, 3, 1, 9, 30, tzinfo=kolkata), UUID(int=0xABCDEF)
    calls = [
        ("aware", "aware:{value}", datetime, moment),
        ("naive", "naive:{value}", datetime, moment.replace(tzinfo=None)),
        ("iso", "iso:{value}", datetime, moment.isoformat()),
        ("hour", "hour:{value:%Y-%m-%d %H}", datetime, moment),
        ("day", "day:{value}", date, moment.date()),
        ("decimal", "decimal:{value}", Decimal, Decimal("25.10")),
        ("decimal_text", "decimal_text:{value}", Decimal, "25.10"),
        ("uuid", "uuid:{value}", UUID, uuid),
        ("uuid_text", "uuid_text:{value}", UUID, uuid.hex.upper()),
        ("enum", "enum:{value}", Speed, Speed.AIR),
        ("model", "model:{value}", Parcel, Parcel(order=7)),
        ("model_dict", "model_dict:{value}", Parcel, {"order": 7}),
        ("field", "field:{value.order}", Parcel, Parcel(order=7)),
        ("padded", "padded:{value:03}", int, 17),
        ("padded_float", "padded_float:{value:03}", int, 17.0),
        ("function", lambda value: ("function", value, Decimal("1.50"), uuid), datetime, moment),
    ]
    return "".join(effect(*declared)(value) for *declared, value in calls)


INTENTS = (
    "aware naive iso hour day decimal decimal_text uuid uuid_text enum model model_dict field "
    "padded padded_float function"
)
SPENT = "".join(f"<{name}>" for name in INTENTS.split())


@own(INTENTS, "z", SPENT + "<z>" + SPENT)
def typed_intents(world):
    return job(world)(lambda input: spend_intents(world) + world.gated("z") + spend_intents(world))

"""One intent, however its values are spelled."""

import enum
import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from outlive import EffectPolicy, IntentConflict, ResultUnavailable
from outlive.adapter import Caller, guard
from outlive.base import flow
from outlive.base.names import digest
from outlive.effects.intent import Intent
from outlive.effects.model import EffectState
from outlive.effects.parameters import Arguments
from outlive.effects.tables import effects
from outlive.retention.tombstones import bury_effect

pytestmark = pytest.mark.slow

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
ATHENS = NOON.astimezone(timezone(timedelta(hours=2)))
ID = UUID("a7c1f3de-9b52-4e0a-8f36-5d2e71c4b9a0")


class Size(enum.Enum):
    LARGE = 3


class Booking(BaseModel):
    when: datetime
    seats: int = 2
    tags: list[str] = Field(default_factory=list)


class Numbered(BaseModel):
    who: str
    id: UUID = Field(default_factory=uuid4)


@dataclass
class Price:
    amount: Decimal
    currency: str = "EUR"


SPELLINGS = [
    (datetime, NOON, "2026-01-01T12:00:00Z"),
    (datetime, ATHENS, NOON),
    (datetime, NOON.astimezone(ZoneInfo("Asia/Tokyo")), "2026-01-01T17:45:00+05:45"),
    (datetime | None, "2026-01-01T12:00:00.000Z", ATHENS),
    (Any, ATHENS, NOON),
    (Any, ATHENS, ATHENS.isoformat()),
    (Any, 17, 17.0),
    (Annotated[Decimal, "euros"], Decimal("25.5"), "25.50"),
    (UUID, ID, ID.hex.upper()),
    (date, NOON.date(), "2026-01-01"),
    (Size, Size.LARGE, 3),
    (int, 17, 17.0),
    (bool, True, "True"),
    (list[Decimal], [Decimal(1)], ["1.00"]),
    (Booking, Booking(when=ATHENS), {"when": "2026-01-01T12:00:00Z"}),
    (Price, Price(Decimal(5)), {"amount": "5.00"}),
]
INTENTS = ["book:{what}", lambda what: ("book", what), lambda what: f"book {what}"]


def booking(ledger, kind, intent, sent, **options):
    def book(what):
        sent.append(what)
        return len(sent)

    book.__annotations__ = {"what": kind}
    return ledger.effect(intent=intent, **options)(book)


def pairs(*more):
    return [one for kind, a, b in (*SPELLINGS, *more) for one in ((kind, a, b), (kind, b, a))]


@pytest.mark.parametrize("intent", INTENTS)
def test_the_second_spelling_gets_the_result_of_the_first(sqlite_ledger, intent):
    for number, (kind, first, second) in enumerate(pairs((int, 17, "017"), (Size, 3, "3"))):
        if intent is INTENTS[2] and kind is Any and str in (type(first), type(second)):
            continue  # nothing says that the function may be given a datetime for the text
        sent = []
        book = booking(sqlite_ledger.scoped(f"t{number}"), kind, intent, sent)
        assert (book(first), book(second), sent) == (1, 1, [first])


@pytest.mark.parametrize("erased", [False, True])
def test_an_intent_that_was_spent_as_it_came_is_found_from_another_spelling(ledger, erased):
    for number, (kind, first, second) in enumerate(pairs()):
        tenant, sent = f"t{number}", []
        book = booking(ledger.scoped(tenant), kind, "book:{what}", sent)
        book(first)
        text = Intent("book:{what}").render({"what": first}, Caller(tenant=tenant), "book")

        def as_released(tx, tenant=tenant, text=text):
            row = tx.get(effects, tenant=tenant)
            row = tx.change(effects, row, intent_key=digest("intent", tenant, text))
            if erased:
                bury_effect(tx, row)

        flow.run(ledger._store.write(as_released))
        if erased:
            with pytest.raises(ResultUnavailable):
                book(second)
        else:
            assert book(second) == 1, (first, second)
        assert sent == [first]


@pytest.mark.parametrize(
    ("kind", "intent", "first", "second"),
    [
        (Any, "n:{what:03}", 17.0, 17),
        (int, "n:{what:03d}", "17", 17.0),
        (datetime, "n:{what:%F %H}", ATHENS, NOON),
        (datetime, lambda what: what.isoformat(), "2026-01-01T12:00Z", ATHENS),
        (Price, "n:{what.currency}", {"amount": 5}, Price(Decimal(5))),
        (Numbered, "n:{what}", {"who": "ann"}, {"who": "ann"}),
        (Numbered, "n:{what.who}", Numbered(who="ann"), {"who": "ann"}),
        (Numbered, "n:{what.who}", {"who": "ann"}, Numbered(who="ann")),
    ],
)
def test_formats_and_fields_agree_too(sqlite_ledger, kind, intent, first, second):
    book = booking(sqlite_ledger, kind, intent, [])
    assert (book(first), book(second)) == (1, 1)


@pytest.mark.parametrize(
    ("kind", "intent", "first", "second"),
    [
        (str, "n:{what}", "017", "17"),
        (str | int, "n:{what}", "017", 17),
        (str, "n:{what}", NOON.isoformat(), ATHENS.isoformat()),
        (datetime, "n:{what}", NOON, NOON.replace(tzinfo=None)),
        (datetime, "n:{what:%F}", "2026-01-01T23:00-05:00", "2026-01-02T10:00-05:00"),
        (datetime, "n:{what:%F}", "2026-01-02T10:00Z", "2026-01-01T23:00Z"),
        (int, "n:{what:03}", 170, "17"),
        (Price, "n:{what}", {"amount": 5, "to": "ann"}, {"amount": 5, "to": "bob"}),
        (Numbered, "n:{what}", Numbered(who="ann"), Numbered(who="ann")),
    ],
)
def test_other_values_stay_other_actions(sqlite_ledger, kind, intent, first, second):
    book = booking(sqlite_ledger, kind, intent, [])
    assert (book(first), book(second)) == (1, 2)


def test_another_value_beside_the_intent_is_still_a_conflict(sqlite_ledger):
    book = booking(sqlite_ledger, Booking, "n:{what.when}", [])
    book(Booking(when=NOON))
    with pytest.raises(IntentConflict):
        book({"when": "2026-01-01T12:00Z", "seats": 3})


def test_a_json_schema_gives_the_types_of_a_tool_that_others_wrote(sqlite_ledger):
    def tool(booking: Booking, price: Decimal, id: UUID | None, room: str): ...

    schema, sent = TypeAdapter(tool).json_schema(), []
    policy = EffectPolicy("n:{booking}:{price}:{id}:{room}")

    def call(booking, price, id, room):
        given = Arguments(
            {"booking": booking, "price": price, "id": id, "room": room}, schema=schema
        )
        guard(sqlite_ledger._store, policy, "tool", given, lambda args: sent.append(args["room"]))

    call({"when": "2026-01-01T12:00:00Z"}, "5.50", str(ID), "17")
    call({"when": ATHENS.isoformat(), "seats": "2"}, 5.5, ID.hex, "17")
    call({"when": "2026-01-01T12:00:00Z"}, "5.50", str(ID), "017")
    assert sent == ["17", "017"]


@pytest.mark.parametrize("intent", ["n:{what}", "n:{what:%F %H}"])
def test_callers_that_race_with_other_spellings_make_one_effect(ledger, intent):
    sent, together = [], threading.Barrier(4)
    book = booking(ledger, datetime, intent, sent)

    def call(hours):
        together.wait()
        return book(NOON.astimezone(timezone(timedelta(hours=hours))))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == [1] * 4
    assert len(ledger.effects.list()) == len(sent) == 1


def test_a_digest_is_that_of_its_parts_as_json():
    for parts in [(), ("",), ('"\\/\n\0\x7f', "é😀\ud800", 7, None, True, EffectState.STARTED)]:
        assert (
            digest(*parts) == hashlib.blake2b(json.dumps(parts).encode(), digest_size=20).digest()
        )

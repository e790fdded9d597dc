import dataclasses
import datetime as dt
import enum
import functools
import threading
from decimal import Context, Decimal
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, PrivateAttr, RootModel, SecretStr

from outlive import values
from outlive.errors import UnreadableValue, UnstorableValue

T = TypeVar("T")
BERLIN, TOKYO = ZoneInfo("Europe/Berlin"), ZoneInfo("Asia/Tokyo")
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


class Currency(enum.StrEnum):
    EUR = "eur"
    USD = "usd"


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object


class Payment(BaseModel):
    model_config = ConfigDict(extra="allow")
    cents: int = Field(alias="amount")
    note: object = None

    @functools.cached_property
    def lock(self):
        return threading.Lock()


class Transfer(BaseModel):
    source: str = Field(alias="target")
    target: str = Field(alias="source")


class WithFee(BaseModel):
    cents: list[int]
    _seen: bool = PrivateAttr(False)

    def model_post_init(self, _):
        self.cents.append(30)
        self._seen = True


class Page(BaseModel, Generic[T]):
    items: list[T]


class Ids(RootModel[list[int]]):
    pass


class Rounded:
    def __init__(self, amount):
        self.amount = amount

    def __str__(self):
        return f"{self.amount:.0f} EUR"


def again(value):
    return values.loads(values.dumps(value))


texts = st.text(st.sampled_from('$v{":\\\0\ud83d\ude00😀é\n'), max_size=5)
keys = texts | st.sampled_from(["$", None, 1, (1, "a"), Currency.EUR, b"k"])
leaves = st.one_of(
    texts,
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.decimals(),
    st.binary(max_size=5),
    st.uuids(),
    st.dates(),
    st.timedeltas(),
    st.times(timezones=st.sampled_from([None, dt.UTC, BERLIN])).map(lambda t: t.replace(fold=0)),
    st.datetimes(timezones=st.sampled_from([None, dt.UTC, BERLIN])).map(
        lambda t: t.replace(fold=0)
    ),
    st.sampled_from(Currency),
    st.frozensets(keys, max_size=1),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner),
        st.dictionaries(keys, inner, max_size=3),
        st.builds(Box, inner),
        st.builds(Pair, inner, inner),
        st.builds(lambda a, b: Payment(amount=1, note=a, **{"$": b}), inner, inner),
    ),
    max_leaves=8,
)


@settings(seeded, max_examples=300)
@given(trees)
def test_a_value_comes_back_with_its_types(value):
    assert repr(again(value)) == repr(value)
    assert values.canonical(again(value)) == values.canonical(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [10**5000, {"debt": -(10**5000)}],
        lambda: "\ud83d\ude00 is not 😀\0",
        lambda: {"$": "decimal", "v": "1"},
        lambda: dt.datetime(2026, 3, 29, 2, 30, tzinfo=BERLIN),
        lambda: Transfer(source="ann", target="bob"),
        lambda: Payment.model_validate({"amount": 5, "cents": 7, "cls": 1, "_fields_set": 2}),
        lambda: WithFee(cents=[100]),
        lambda: Page[Currency](items=["eur"]),
        lambda: Ids([1, 2]),
        lambda: HttpUrl("https://example.com/a"),
    ],
)
def test_an_awkward_value_comes_back_equal(make):
    assert again(make()) == make()


def test_the_second_half_past_two_stays_the_second():
    moment = dt.datetime(2026, 10, 25, 2, 30, tzinfo=BERLIN, fold=1)
    assert again(moment).timestamp() == moment.timestamp()


def test_a_model_keeps_which_fields_were_set_and_leaves_cached_properties_behind():
    payment = Payment(amount=5)
    assert payment.lock
    assert again(payment).model_dump(exclude_unset=True) == {"cents": 5}


def test_langchain_messages_come_back():
    from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage

    call = {"name": "refund", "args": {"cents": 5}, "id": "c1"}
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
    reply = AIMessage("Done", tool_calls=[call], usage_metadata=usage, vendor="x")
    messages = [reply, AIMessageChunk("Do"), ToolMessage("ok", tool_call_id="c1", artifact=b"\0")]
    assert again(messages) == messages
    assert again(reply.text) == "Done"


def test_genai_responses_come_back():
    from google.genai import types

    call = types.FunctionCall(name="refund", args={"cents": 5})
    content = types.Content(parts=[types.Part(function_call=call, thought_signature=b"\xff")])
    response = types.GenerateContentResponse(
        candidates=[types.Candidate(content=content, finish_reason="STOP")],
        create_time="2026-01-01T00:00:00Z",
    )
    assert again(response) == response
    assert again(response).model_dump_json() == response.model_dump_json()


def test_openai_responses_come_back_even_with_fields_missing_or_unknown():
    from openai.types.responses import Response

    call = {"type": "function_call", "name": "refund", "arguments": "{}", "call_id": "c", "new": 1}
    text = {"type": "output_text", "text": "Done", "annotations": []}
    message = {"type": "message", "id": "m", "role": "assistant", "content": [text]}
    response = Response.construct(id="r", output=[call, message])
    assert again(response) == response
    assert again(response).to_dict() == response.to_dict()


def test_the_place_of_what_cannot_be_stored_is_named():
    value = {"rows": [1, Box(threading.Lock())]}
    with pytest.raises(UnstorableValue, match=r"result\['rows'\]\[1\]\['content'\] is a _thread"):
        values.dumps(value, "result")


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    for convert in (values.dumps, values.plain):
        with pytest.raises(UnstorableValue, match="contains itself"):
            convert(loop)


def test_a_value_whose_class_is_gone_can_be_shown_but_not_used():
    stored = values.dumps(Payment(amount=5, tip=1)).replace(b":Payment", b":Gone")
    assert values.loads(stored, strict=False) == {"cents": 5, "note": None, "tip": 1}
    with pytest.raises(UnreadableValue, match="Gone"):
        values.loads(stored)


def test_reading_calls_no_other_kind_of_class():
    with pytest.raises(UnreadableValue, match="not a model"):
        values.loads(b'{"$":"object","class":"builtins:list","v":[]}')


def test_damaged_bytes_are_unreadable():
    with pytest.raises(UnreadableValue, match="damaged"):
        values.loads(b'{"cents":')


@seeded
@given(st.decimals(allow_nan=False, allow_infinity=False), st.integers(-400, 30))
def test_amounts_that_differ_in_any_digit_look_different(amount, place):
    other = amount.fma(1, Decimal(1).scaleb(place), Context(prec=2000))
    assert values.canonical(amount) != values.canonical(other)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (True, 1),
        lambda: ("5", 5),
        lambda: (2**53 + 1, float(2**53)),
        lambda: (10**5000, 10**5000 + 1),
        lambda: (Decimal("1e999999999"), Decimal("1e999999998")),
        lambda: (Decimal("0.10000000000000000001"), 0.1),
        lambda: (Fraction(1, 3), Fraction(1, 4)),
        lambda: (Rounded(5.1), Rounded(5.2)),
        lambda: (SecretStr("ann's account"), SecretStr("bob's account")),
        lambda: ({1: 100, "1": 5}, {1: 999, "1": 5}),
        lambda: (Payment(amount=100, cents=5), Payment(amount=999, cents=5)),
        lambda: (dt.time(9, tzinfo=BERLIN), dt.time(9, tzinfo=TOKYO)),
    ],
)
def test_different_arguments_look_different(make):
    one, other = make()
    assert values.canonical(one) != values.canonical(other)
    assert values.canonical(one) == values.canonical(make()[0])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (5, 5.0),
        (Decimal("19.90"), 19.9),
        (Currency.EUR, "eur"),
        ((1, 2), [1, 2]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (Payment(amount=5), {"cents": 5, "note": None}),
        (dt.date(2026, 1, 2), "2026-01-02"),
    ],
)
def test_two_spellings_of_one_argument_look_the_same(one, other):
    assert values.canonical(one) == values.canonical(other)


def test_a_secret_is_not_shown():
    assert "hunter2" not in values.canonical(SecretStr("hunter2"))


@pytest.mark.parametrize("value", [threading.Lock(), lambda: 5])
def test_what_cannot_be_compared_is_refused(value):
    with pytest.raises(UnstorableValue, match="cannot be compared"):
        values.canonical(value)

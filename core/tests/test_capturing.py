import collections
import dataclasses
import datetime as dt
import io
import random
import socket
import threading
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, Generic, Literal, TypeVar

import pytest
from pydantic import BaseModel, PrivateAttr, RootModel, SecretStr

from outlive import values
from outlive.errors import UnreadableValue, UnstorableValue

T = TypeVar("T")


class Receipt:
    def __init__(self, total):
        self.total = total


class Slotted:
    __slots__ = ("__hidden", "shown", "unset")

    def __init__(self, shown):
        self.shown, self.__hidden = shown, 2


class Sku(str):
    __slots__ = ()


class Cents(int):
    def __new__(cls, euros, cents):
        return super().__new__(cls, euros * 100 + cents)


class Doubling(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)


class Page(BaseModel, Generic[T]):
    items: list[T]


class Ids(RootModel[list[int]]):
    pass


class Order(BaseModel):
    note: Any = None
    _discount: Any = 0


class Guarded(BaseModel):
    _lock: Any = PrivateAttr(default_factory=threading.Lock)


@dataclasses.dataclass
class Line(Generic[T]):
    cents: T

    def __post_init__(self):
        self.tax = self.cents * 2


class Summer(dt.tzinfo):
    def utcoffset(self, moment):
        return moment and dt.timedelta(hours=moment.month > 3)

    def tzname(self, moment):
        return "summer"


def subclass(base):
    return type(f"My{base.__name__}", (base,), {"__module__": __name__})


def discounted(discount):
    order = Order()
    order._discount = discount
    return order


def replayed(value):
    return values.restore(values.loads(values.dumps(values.capture(value))))


ORDINARY = [
    {"a": [1, 2.5, None, (Decimal("1.50"), b"x")], 3: {float("inf")}},
    float("nan"),
    Ids([1]),
    discounted(Decimal(5)),
    discounted(Receipt(5)),
    Page[int](items=[1]),
    Page[Page[tuple[int, ...] | Literal["...", 1] | None]](items=[]),
    Line(3),
    Line[int](3),
    dt.datetime(2026, 10, 25, 2, 30, fold=1),
    dt.time(2, 30, fold=1),
    dt.datetime(2026, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=1), "CET")),
    dt.datetime(2026, 1, 1, tzinfo=Summer()),
]
OBJECTS = [
    Receipt([Receipt({Sku("a"): Slotted(1)})]),
    Order(note=Receipt(1)),
    Sku("a"),
    Cents(1, 5),
    Doubling(a=1),
    *(subclass(base)([1]) for base in (list, tuple, set, frozenset, bytes)),
    subclass(float)(1.5),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.deque([1], maxlen=2),
    collections.Counter("aab"),
    bytearray(b"x"),
    SimpleNamespace(a=1, **{"$": 2}),
    Fraction(1, 3),
    2j,
    values.capture(Receipt(1)),
]


@pytest.mark.parametrize("value", ORDINARY + OBJECTS)
def test_a_captured_value_comes_back_whole(value):
    back = replayed(value)
    assert type(back) is type(value)
    assert values.identical(back, value)


@pytest.mark.parametrize("value", ORDINARY)
def test_what_dumps_keeps_whole_is_its_own_form(value):
    assert values.capture(value) is value
    assert values.restore(value) is value


def test_attributes_factories_and_zones_work_after_a_replay():
    assert replayed(discounted(7))._discount == 7
    assert replayed(Line(3)).tax == 6
    assert replayed(Slotted(1))._Slotted__hidden == 2
    assert replayed(collections.defaultdict(list))["new"] == []
    assert replayed(Guarded())._lock.acquire()
    assert replayed(ORDINARY[-1]).replace(month=6).utcoffset() == dt.timedelta(hours=1)


def test_a_subclass_of_str_is_read_as_itself_or_as_text_once_its_class_is_gone():
    stored = values.dumps(Sku("a"))
    assert type(values.loads(stored)) is Sku
    assert values.loads(stored.replace(b":Sku", b":Gone")) == "a"


@pytest.mark.parametrize(
    "live",
    [
        threading.Lock(),
        threading.Event(),
        threading.local(),
        socket.socket.__new__(socket.socket),
        io.StringIO(),
        random.Random(),
        (n for n in [1]),
        iter([1]),
        lambda: 1,
        Receipt(1).__init__,
        object(),
        collections,
        collections.defaultdict(lambda: 1),
        SecretStr("hunter2"),
    ],
    ids=lambda live: type(live).__name__,
)
def test_live_or_hidden_state_is_refused_by_its_place(live):
    with pytest.raises(UnstorableValue, match=r"result\[0\]\['total'\]"):
        values.capture([Receipt(live)], "result")
    with pytest.raises(UnstorableValue, match="_discount"):
        values.capture(discounted(live))
    assert values.loads(values.dumps(discounted(live)))._discount == 0


def test_a_cycle_and_an_endless_graph_are_refused():
    loop = Receipt(None)
    loop.total = [loop]
    with pytest.raises(UnstorableValue, match="contains itself"):
        values.capture(loop)
    wide = Receipt(0)
    for _ in range(40):
        wide = Receipt([wide, wide])
    with pytest.raises(UnstorableValue, match="too many"):
        values.capture(wide)


def test_a_private_way_back_to_the_parent_does_not_stop_dumps():
    parent = Order(note=[Order(), Order()])
    for child in parent.note:
        child._discount = parent
    assert len(values.loads(values.dumps(parent)).note) == 2


def test_an_object_whose_class_is_gone_can_be_shown_but_not_restored():
    stored = values.dumps(values.capture(Receipt(5))).replace(b":Receipt", b":Gone")
    assert values.loads(stored, strict=False) == {"total": 5}
    with pytest.raises(UnreadableValue, match="Gone"):
        values.restore(values.loads(stored))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([1], [True]),
        ({"a": 1}, {"a": 1.0}),
        ({1: "a"}, {1.0: "a"}),
        ({"a": 1}, {"b": 1}),
        ({1}, {True}),
        ([1], [1, 2]),
        ([(1,)], [[1]]),
        ("a", Sku("a")),
        (Decimal("1.0"), Decimal("1.00")),
        (Receipt(1), Receipt(2)),
        (discounted(1), discounted(2)),
        (Page[int](items=[]), Page(items=[])),
        (collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
        (dt.time(1), dt.time(1, fold=1)),
        (threading.Lock(), threading.Lock()),
    ],
)
def test_values_that_differ_in_any_type_or_part_are_not_identical(one, other):
    assert not values.identical(one, other)

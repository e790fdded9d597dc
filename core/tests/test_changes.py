"""Changes found in one object are made in another."""

import copy
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from outlive import values
from outlive.values.changes import Change, Observer, make


@dataclass
class Box:
    a: object


KEYS = st.sampled_from(["a", "b", 1])
DATA = st.recursive(
    st.sampled_from([None, True, 0, 1, 1.0, "1", Decimal(1), Decimal("1.0"), (1,)]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.builds(SimpleNamespace, a=inner)
        | st.builds(Box, inner)
    ),
    max_leaves=8,
)


def changes_by(act, target):
    observer = Observer()
    before = observer.see(target)
    act(target)
    found = observer.between(before, observer.see(target))
    stored = [values.dumps(values.capture(tuple(change))) for change in found]
    return [Change(*values.restore(values.loads(each))) for each in stored]


def morph(old, new):
    """Turn `old` into `new` in place, as far as their types allow."""
    if type(old) is not type(new) or not isinstance(old, dict | list | SimpleNamespace | Box):
        return new
    if isinstance(old, list):
        old[:] = [*map(morph, old, new), *new[len(old) :]]
    elif isinstance(old, dict):
        parts = {key: morph(old.get(key), item) for key, item in new.items()}
        old.clear()
        old.update(parts)
    else:
        old.a = morph(old.a, new.a)
    return old


@given(st.dictionaries(KEYS, DATA), st.dictionaries(KEYS, DATA))
def test_changes_made_once_or_twice_in_a_copy_give_the_same_value(old, new):
    other = copy.deepcopy(old)
    changes = changes_by(lambda target: morph(target, copy.deepcopy(new)), old)
    for _ in range(2):
        for change in copy.deepcopy(changes):
            make(other, change)
        assert values.identical(other, new)


class User(BaseModel):
    name: str
    tags: set[str] = set()


@dataclass(slots=True)
class Desk:
    lock: object = field(default_factory=threading.Lock)
    user: User = field(default_factory=lambda: User(name="ann"))
    log: list = field(default_factory=lambda: list(range(10_000)))
    counts: dict = field(default_factory=lambda: defaultdict(int))


def test_only_the_parts_that_changed_are_stored_and_they_are_set_in_place():
    def act(desk):
        desk.log.append("new")
        desk.user.tags.add("vip")
        desk.counts["calls"] += 1

    changes, fresh = changes_by(act, Desk()), Desk()
    assert len(repr(changes)) < 300
    lock, log, user = fresh.lock, fresh.log, fresh.user
    for change in changes:
        make(fresh, change)
    assert (log[-2:], user.tags, fresh.counts) == ([9999, "new"], {"vip"}, {"calls": 1})
    assert fresh.lock is lock


def test_an_object_that_was_replaced_is_not_altered():
    changes = changes_by(lambda desk: setattr(desk, "user", User(name="bob")), Desk())
    fresh = Desk(user=(shared := User(name="ann")))
    make(fresh, *changes)
    assert (fresh.user.name, shared.name) == ("bob", "ann")


def test_what_others_have_added_to_a_shared_list_or_dict_stays():
    def act(state):
        state["log"].append("mine")
        state["orders"]["mine"] = 1

    shared = {"log": [], "orders": {}}
    changes = changes_by(act, shared)
    shared["log"].append("theirs")
    shared["orders"]["theirs"] = 2
    for change in changes:
        make(shared, change)
    assert shared == {"log": ["mine", "theirs"], "orders": {"mine": 1, "theirs": 2}}


def test_a_context_that_leads_back_to_itself_has_only_its_own_changes():
    root = {"ring": (ring := Box([])), "n": 0}
    ring.a += [ring, root]
    assert changes_by(lambda target: None, root) == []
    assert changes_by(lambda target: target.update(n=1), root) == [Change(("n",), "set", 1)]

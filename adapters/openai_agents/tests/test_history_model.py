"""The same operations on `OutliveSession` and on `SQLiteSession` give the same answers.

The known differences, which the package's docstring lists and `test_history.py` checks:

- A negative limit gives nothing. The stock session gives everything; here it is asked for zero.
- Two lone surrogates in a row stay two. The stock session joins them; none are drawn in a row.
- What JSON cannot hold, ids that a text column cannot, and None as an item are not drawn.
"""

import asyncio

import pytest
from agents import SQLiteSession
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from outlive.base.names import new_id
from outlive_openai_agents import OutliveSession

pytestmark = pytest.mark.slow

long_text = st.just(5000).map(lambda length: "é" * length)  # enough to be compressed
texts = st.text(max_size=4) | st.sampled_from(["$", "\0", "\ud800", '{"$":']) | long_text
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
fields = (
    scalars | st.lists(scalars, max_size=2) | st.tuples(st.dictionaries(texts, scalars, max_size=2))
)
items = st.dictionaries(texts | st.integers(0, 1), fields, max_size=2) | scalars.filter(
    lambda value: value is not None
)
names = st.sampled_from(["a", "A", ""])
limits = st.none() | st.integers(-1, 4)


def test_no_sequence_of_operations_tells_the_two_sessions_apart(ledger):
    class Sessions(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.ledger = ledger.scoped(new_id())
            self.stock = {name: SQLiteSession(name) for name in ("a", "A", "")}

        def both(self, name, act, act_on_stock=None):
            ours = loop.run(act(OutliveSession(name, self.ledger)))
            assert repr(ours) == repr(loop.run((act_on_stock or act)(self.stock[name])))

        @rule(name=names, batch=st.lists(items, max_size=4))
        def add(self, name, batch):
            self.both(name, lambda session: session.add_items(batch))

        @rule(name=names, limit=limits)
        def get(self, name, limit):
            fair = limit and max(limit, 0)
            self.both(name, lambda ours: ours.get_items(limit), lambda s: s.get_items(fair))

        @rule(name=names)
        def pop(self, name):
            self.both(name, lambda session: session.pop_item())

        @rule(name=names)
        def clear(self, name):
            self.both(name, lambda session: session.clear_session())

        @rule(
            name=names,
            limit=st.integers(1, 4),
            start=st.integers(0, 3),
            between=st.lists(st.just({"late": 1}), max_size=1),
            prune=st.sampled_from([None, bool]),
        )
        def compact(self, name, limit, start, between, prune):
            async def act(session):
                tail = await session._get_compaction_snapshot(limit, prune_prefix=prune)
                await session.add_items(between)
                return tail.items, tail.complete, await tail.replace_suffix(start, [{"sum": 1}])

            self.both(name, act)

        def teardown(self):
            for name, stock in self.stock.items():
                self.get(name, None)
                stock.close()

    seeded = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=25,
        stateful_step_count=25,
        suppress_health_check=[HealthCheck.too_slow],
    )
    with asyncio.Runner() as loop:
        run_state_machine_as_test(Sessions, settings=seeded)

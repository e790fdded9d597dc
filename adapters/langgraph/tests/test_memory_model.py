"""`OutliveStore` answers any sequence of batches as `InMemoryStore` does."""

import itertools

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from langgraph.store.base import GetOp, ListNamespacesOp, MatchCondition, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

from outlive_langgraph import OutliveStore

# Around the mapping to users and spaces, where two namespaces could be taken for one.
NAMESPACES = [
    ("a",),
    ("ab",),
    ("a", "b"),
    ("a", "b", "a"),
    ("memories",),
    ("memories", "a"),
    ("memories", "a", "b"),
    ("memories", "a", "default"),
    ("memories", "a", "b", "a"),
    ("memories", "a", "langgraph:memories%2Ea%2Eb%2Ea%2E"),
    ("memories", "%2E"),
    ("memories", "%252E"),
    ("memories", "%"),
    ("memories", "%25"),
]
namespaces = st.sampled_from(NAMESPACES)
prefixes = st.builds(lambda namespace, n: namespace[:n], namespaces, st.integers(0, 4))
keys = st.sampled_from(["k", "K", ""])
numbers = st.sampled_from([9, 10, 9.5, -1])
others = st.sampled_from([None, True, "tea", "9", [1, 2], [1], {"id": 1}, {"id": 1, "x": 2}, {}])
values = st.fixed_dictionaries(
    {"n": numbers}, optional=dict.fromkeys(["u", "text", "category", "importance"], others)
)
comparisons = st.dictionaries(
    st.sampled_from(["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"]), numbers, min_size=1, max_size=2
)
filters = st.none() | st.fixed_dictionaries(
    {}, optional={"n": numbers | comparisons, "u": others | st.builds(lambda v: {"$ne": v}, others)}
)
conditions = st.builds(
    MatchCondition,
    st.sampled_from(["prefix", "suffix"]),
    st.lists(st.sampled_from(["a", "b", "memories", "*"]), min_size=1, max_size=3).map(tuple),
)
puts = st.builds(PutOp, namespaces, keys, values, st.none(), st.none())
ops = st.one_of(
    puts,
    st.builds(PutOp, namespaces, keys, st.none(), st.none(), st.none()),
    st.builds(GetOp, namespaces, keys),
    st.builds(
        SearchOp, prefixes, filters, st.just(100), st.just(0), st.sampled_from([None, "tea"])
    ),
    st.builds(
        ListNamespacesOp,
        st.lists(conditions, max_size=2).map(tuple),
        st.none() | st.integers(1, 3),
        st.sampled_from([0, 2, 100]),
        st.sampled_from([0, 1]),
    ),
)


def seen(result):
    """Without times, which differ, and the order of a search, which this store does not keep."""
    if hasattr(result, "key"):
        return result.namespace, result.key, result.value
    if result and hasattr(result[0], "key"):
        return sorted(map(seen, result), key=lambda item: item[:2])
    return result


def as_in_a_database(op, store):
    """There `{}` asks nothing of a key, and `$ne` needs it to exist. The memory store differs."""
    wanted = op.filter.get("u") if isinstance(op, SearchOp) and op.filter else None
    if wanted == {}:
        op = op._replace(filter={key: one for key, one in op.filter.items() if key != "u"})
    [result] = store.batch([op])
    if isinstance(wanted, dict) and "$ne" in wanted:
        return [item for item in result if "u" in item.value]
    return result


def test_the_store_answers_as_langgraphs_own(ledger):
    tenants = itertools.count()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.store = OutliveStore(ledger.scoped(f"t{next(tenants)}"))
            self.stock = InMemoryStore()

        @rule(batch=st.lists(ops, min_size=1, max_size=5) | st.lists(puts, max_size=4))
        def send(self, batch):
            expected = []
            for op in batch:  # the stock store lists any namespace that was ever looked into
                fresh = InMemoryStore()
                fresh.batch(PutOp(*seen(item)) for item in self.stock.search((), limit=100))
                expected.append(as_in_a_database(op, fresh))
            self.stock.batch(batch)
            assert list(map(seen, self.store.batch(batch))) == list(map(seen, expected))

        @rule(prefix=prefixes, query=st.sampled_from([None, "tea"]), size=st.integers(2, 4))
        def read_in_pages(self, prefix, query, size):
            whole = self.store.search(prefix, query=query, limit=100)
            for start in range(0, len(whole) + 1, size):
                page = self.store.search(prefix, query=query, limit=size, offset=start)
                assert page == whole[start : start + size]

        @invariant()
        def both_hold_the_same(self):
            assert seen(self.store.search((), limit=100)) == seen(self.stock.search((), limit=100))

    run_state_machine_as_test(
        Machine,
        settings=settings(
            max_examples=15,
            stateful_step_count=15,
            derandomize=True,
            phases=[Phase.generate],  # shrinking against a database takes minutes
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )

"""LangGraph's store, and the ready-made memory tools.

# Items and memories

- `("memories", user)` is that user's default space, and `("memories", user, space)` another of
  theirs. A longer namespace that starts so is a space of its own, and is erased with the user.
- Any other namespace is a space of its own. **`ledger.erase` leaves it**, unless you say that it is
  a user's.
- The key is the memory's ref. A memory without one has a generated key.
- The value's `"text"` is the memory's text, or without one all its strings. The whole value is the
  metadata, and `"category"` and `"importance"` count too.
- A memory that was written elsewhere reads as its metadata plus `text`, `category` and
  `importance`.

LangGraph forbids periods in a label. `memory_namespace("ann@example.com")` escapes them.

# Erasing a user's namespaces

A pattern in `user_namespaces`, such as `("orgs", "*", "user-{user}")`, covers a namespace and all
beneath it. `{user}` is the user's id, escaped as by `memory_namespace` (a period is `%2E`), and `*`
is any one label. The ledger stores the patterns with the store's first use, or its own next write.
From then on they hold for every process, `outlive erase` too, and for items of any age. A store on
a scoped ledger declares them for that tenant, and any other for all.

- `ledger.memory.spaces(user="ann")` names each such namespace, as `"langgraph:users.ann."`. With
  that `space=` and the user, you can list, recall and forget its items.
- Taking a pattern out of the code does not end it. `store.disown(("users", "{user}"))` does.
- For one erasure, or labels that are not the id, name the namespaces there:
  `ledger.erase(user="ann", namespaces=[("by-hash", "7f3a")])`, or `outlive erase --user ann
  --namespace by-hash.7f3a`.

# Differences from `InMemoryStore`

- Without `query=`, the item that changed last comes first, as in `SqliteStore` and `PostgresStore`.
- `query=` without `index=` is not ignored. Matches come first, ranked as by `recall`, and the rest
  follow without a score.
- `query=` with `index=` leaves out the items that are not indexed. If a keyword match has no vector
  yet, the ranking is hybrid.
- A filter's key with a dot is that very key if the value has it, as in `PostgresStore`. Otherwise
  it is a path, as in `SqliteStore`.
- `$ne` does not match where the key is missing, as in both database stores.
- `$gt` and its like compare text with text. On anything else that is not a number they do not
  match, and do not raise.
- A second `put` keeps `created_at`.
- `ttl` works, in minutes, and reading renews it. `sweep_ttl()` or `ledger.prune` frees the room of
  expired items, and `sweep_interval_minutes` is ignored.
- A namespace that has become empty is not listed.

A search reads every namespace under its prefix, and applies filters in Python. Keep the prefix
narrow.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    ensure_embeddings,
    get_text_at_path,
    validate_op_namespace,
)

from outlive import UsageError
from outlive.adapter import (
    WITHHELD,
    Flow,
    LedgerLike,
    as_ledger,
    check_optional_name,
    flow,
    harmless,
    store_of,
)
from outlive.adapter.memory import (
    FORGET_MEMORY,
    RECALL_MEMORIES,
    STORE_MEMORY,
    Change,
    Draft,
    Embedder,
    Found,
    Library,
    MemoryTools,
    Shelf,
    Toolkit,
    check_importance,
    erasing,
    namespaces,
    owning,
    reindexing,
)
from outlive_langgraph import filters


class OutliveStore(BaseStore):
    """LangGraph's store, in the ledger. `("memories", user)` is what `ledger.memory` knows.

    ```python
    store = OutliveStore(ledger, user_namespaces=[("users", "{user}")])
    graph = builder.compile(store=store)
    ledger.erase(user="ann")  # also removes ("users", "ann", "notes")
    ```

    The module says [how items map to memories][outlive_langgraph.memory]. For the LangGraph server,
    put `store = OutliveStore()` in a module, and name it in `langgraph.json`: `"store": {"path":
    "./store.py:store"}`.

    Args:
        index: As for LangGraph's own stores: a query is then scored by cosine similarity. Without
            it, a query is ranked as `ledger.memory.recall` ranks it.
        ttl: As for LangGraph's own stores, in minutes. An expired item is never returned.
        user_namespaces: Those that `ledger.erase` removes with their user, with all beneath them,
            such as `[("users", "{user}")]`. "*" is any label. The ledger remembers them.
    """

    supports_ttl = True

    def __init__(
        self,
        ledger: LedgerLike = None,
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        user_namespaces: Iterable[Sequence[str]] = (),
    ) -> None:
        self.ledger = as_ledger(ledger)
        self.index_config = index.copy() if index else IndexConfig()
        self.ttl_config = ttl
        embed: Any = self.index_config.get("embed")
        if isinstance(embed, str):
            embed = ensure_embeddings(embed)
        self._cosine = embed is not None
        embedder = None if embed is None else Embedder(embed, self.index_config.get("dims"))
        self._library = Library(store_of(self.ledger), embedder)
        self._owned = owning.declare(store_of(self.ledger), user_namespaces)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return flow.run(self._batch(list(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await flow.arun(self._batch(list(ops)))

    @flow.operation
    def sweep_ttl(self) -> Flow[int]:
        """Free the room that expired items take, and count them."""
        return erasing.sweep(store_of(self.ledger))

    @flow.operation
    def reindex(self, *, user: str | None = None, prune: bool = False) -> Flow[int]:
        """As `ledger.memory.reindex`, with this store's embedder."""
        user = check_optional_name(user, "user")
        return reindexing.reindex(store_of(self.ledger), self._library.embedder, user, prune)

    @flow.operation
    def disown(self, namespace: Sequence[str]) -> Flow[bool]:
        """Have the ledger forget one of `user_namespaces`. False if it did not know it."""
        return owning.withdraw(store_of(self.ledger), namespace)

    def _batch(self, ops: list[Op]) -> Flow[list[Result]]:
        """Reads come first, as in LangGraph's stores. Then the writes are committed together."""
        yield from owning.settle(store_of(self.ledger), self._owned)
        results: list[Result] = []
        puts: dict[tuple[Shelf, str], Change] = {}
        read: list[Found] = []
        for op in ops:
            validate_op_namespace(op)
            if isinstance(op, PutOp):
                shelf = self._shelf(op.namespace)
                puts[shelf, op.key] = Change(shelf, shelf.key_of(op.key), self._draft(shelf, op))
                results.append(None)
            elif isinstance(op, GetOp):
                shelf = self._shelf(op.namespace)
                found = yield from self._library.get(shelf, shelf.key_of(op.key))
                results.append(found and Item(**self._fields(found)))
                read += [found] if found and op.refresh_ttl else []
            elif isinstance(op, SearchOp):
                best = yield from self._search(op)
                results.append([SearchItem(**self._fields(f), score=f.memory.score) for f in best])
                read += best if op.refresh_ttl else []
            elif isinstance(op, ListNamespacesOp):
                results.append((yield from self._namespaces(op)))
            else:
                raise UsageError(f"Unknown operation type: {type(op)}")
        yield from self._library.slide(read)
        yield from self._library.write(list(puts.values()))
        return results

    def _shelf(self, namespace: Iterable[str]) -> Shelf:
        return self._library.shelf(*namespaces.place_of(tuple(namespace)))

    def _search(self, op: SearchOp) -> Flow[list[Found]]:
        _check_page(op)
        test = filters.value_test(op.filter) if op.filter else None
        query = op.query or ""
        return self._library.search(
            namespaces.under(tuple(op.namespace_prefix)),
            query,
            limit=op.limit,
            offset=op.offset,
            keep=(lambda found: test(_value(found))) if test else None,
            pad=not (self._cosine and query.strip()),
            cosine=self._cosine,
        )

    def _namespaces(self, op: ListNamespacesOp) -> Flow[list[tuple[str, ...]]]:
        _check_page(op)
        conditions = op.match_conditions or ()
        tests = [filters.namespace_test(condition) for condition in conditions]
        prefix = next((c.path for c in conditions if c.match_type == "prefix"), ())
        fixed = tuple(itertools.takewhile(lambda label: label != "*", prefix))
        which = namespaces.under(fixed, lambda namespace: all(test(namespace) for test in tests))
        shelves = yield from self._library.shelves(which)
        found = {namespaces.namespace_of(shelf)[: op.max_depth] for shelf in shelves}
        return sorted(found, key=".".join)[op.offset : op.offset + op.limit]

    def _draft(self, shelf: Shelf, op: PutOp) -> Draft | None:
        if op.value is None:
            return None
        if not isinstance(op.value, Mapping):
            raise UsageError(f"A store's value must be a dict, not {type(op.value).__name__}.")
        if op.ttl is not None and not isinstance(op.ttl, int | float):
            raise UsageError(f"A store's ttl is a number of minutes, not {op.ttl!r}.")
        value = dict(op.value)
        everything = "\n".join(_texts(value))
        text = value["text"] if isinstance(value.get("text"), str) else everything
        fields = (self.index_config.get("fields") or ["$"]) if op.index is None else op.index or []
        passages = [one for field in fields for one in self._passages(value, field, text)]
        described: dict[str, Any] = {}
        with contextlib.suppress(UsageError):  # a value may use these keys for something else
            described["category"] = check_optional_name(value.get("category"), "category")
        with contextlib.suppress(UsageError):
            described["importance"] = check_importance(value.get("importance"), "importance")
        return Draft(
            text,
            ref=op.key,
            metadata=value,
            native={"langgraph": True},
            keywords=everything if "$" in fields else "\n".join(passages),
            passages=passages,
            ttl=None if op.ttl is None else op.ttl * 60,
            sliding=True,
            keep_versions=namespaces.holds_memories(shelf.space),
            **described,
        )

    def _passages(self, value: dict[str, Any], field: str, text: str) -> list[str]:
        if field == "$" and not self._cosine:
            return [text]
        try:
            return get_text_at_path(value, field)
        except TypeError:  # LangGraph makes JSON of it, and the ledger stores more than JSON
            return [text]

    def _fields(self, found: Found) -> dict[str, Any]:
        memory = found.memory
        return {
            "namespace": namespaces.namespace_of(Shelf("", memory.space, memory.user)),
            "key": found.name,
            "value": _value(found),
            "created_at": memory.created_at,
            "updated_at": memory.updated_at,
        }


def _check_page(op: SearchOp | ListNamespacesOp) -> None:
    if op.limit < 0 or op.offset < 0:
        raise UsageError(f"limit and offset must not be negative: got {op.limit} and {op.offset}.")


def _texts(value: Any, depth: int = 0) -> Iterator[str]:
    """The strings and numbers in a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, float) or (type(value) is int and value.bit_length() < 1000):
        yield str(value)
    elif isinstance(value, dict | list | tuple) and depth < 12:
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner, depth + 1)


class _Notice(dict[str, Any]):
    """A withheld item. Code that reads a key which the item had gets the notice, and no error."""

    def __missing__(self, key: str) -> str:
        return WITHHELD


def _value(found: Found) -> dict[str, Any]:
    memory = found.memory
    if "langgraph" in found.native:
        return memory.metadata
    own = {"text": memory.text, "category": memory.category, "importance": memory.importance}
    return _Notice(own) if memory.text == WITHHELD else {**memory.metadata, **own}


def _tools(toolkit: Toolkit) -> list[BaseTool]:
    def store_memory(text: str, config: RunnableConfig, category: str = "", ref: str = "") -> str:
        return toolkit.store(text, category, ref, config, *_whose(config))

    async def astore(text: str, config: RunnableConfig, category: str = "", ref: str = "") -> str:
        return await toolkit.store.aio(text, category, ref, config, *_whose(config))

    def recall_memories(query: str, config: RunnableConfig) -> str:
        return toolkit.recall(query, config, _whose(config)[0])

    async def arecall(query: str, config: RunnableConfig) -> str:
        return await toolkit.recall.aio(query, config, _whose(config)[0])

    def forget_memory(ref: str, config: RunnableConfig, correction: str = "") -> str:
        return toolkit.forget(ref, correction, config, *_whose(config))

    async def aforget(ref: str, config: RunnableConfig, correction: str = "") -> str:
        return await toolkit.forget.aio(ref, correction, config, *_whose(config))

    store_memory.__doc__, recall_memories.__doc__ = STORE_MEMORY, RECALL_MEMORIES
    forget_memory.__doc__ = FORGET_MEMORY
    offered: list[tuple[Any, Any]] = [(store_memory, astore), (recall_memories, arecall)]
    offered += [(forget_memory, aforget)] if toolkit.forgets else []
    return [
        StructuredTool.from_function(harmless(sync), harmless(twin), parse_docstring=True)
        for sync, twin in offered
    ]


def _whose(config: RunnableConfig) -> tuple[Any, Any]:
    given = config.get("configurable", {})
    return given.get("user_id"), given.get("thread_id")


memory_tools = MemoryTools(_tools)
"""Tools with which the model stores and recalls memories.

Outside a durable run, call `memory_tools(ledger)`. The user is then `configurable.user_id`, unless
you give `user=`, a function of the `RunnableConfig`.
"""
memory_namespace = namespaces.memory_namespace
"""The store's namespace for a user's memories, with the periods that LangGraph forbids escaped."""

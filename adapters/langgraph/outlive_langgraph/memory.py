"""LangGraph's store, and the ready-made memory tools."""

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
memory_namespace = namespaces.memory_namespace

"""Moving in from LangGraph's `SqliteSaver` and `PostgresSaver`, and their async forms.

`outlive import langgraph` copies the whole history, with subgraphs and pending writes, so a thread
that is paused at an interrupt resumes afterwards. A thread belongs to the first `user_id` in its
checkpoints' metadata.

Objects are copied without being decoded, so the command does not need your classes. If the saver
had a serializer of its own, such as an encrypting one, name it, and give `OutliveSaver` the same:

```sh
outlive import langgraph checkpoints.db --option serde=my_app.storage:serde
```
"""

import asyncio
import contextlib
import functools
import os
import pkgutil
import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Literal, Self, TypeAlias, TypeVar
from uuid import UUID

import ormsgpack
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol, maybe_add_typed_methods
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import RESUME

from outlive import ConfigurationError, Ledger, UsageError
from outlive.adapter import ImportConflict, Source, SourceError, flow, store_of
from outlive.history.checkpoints import reading, writing
from outlive.history.checkpoints.model import Address
from outlive.history.threads import ThreadOwnedByAnother, ThreadRef
from outlive_langgraph import checkpoints
from outlive_langgraph.checkpoints import FRAMEWORK, config_for, id_of
from outlive_langgraph.history import OutliveSaver

T = TypeVar("T")

_NO_TASK = str(UUID(int=0))  # holds the latest answer only

_Places: TypeAlias = list[tuple[str, str, int, str]]
"""Task path, task id, position and channel of a checkpoint's writes."""


class Importer:
    """Copies a checkpoint and its writes in one transaction, oldest first."""

    options: Sequence[str] = ("serde",)

    def __init__(self, source: Source, stock: BaseCheckpointSaver[str], ledger: Ledger) -> None:
        self._source = source
        self._stock = stock
        self._saver = OutliveSaver(ledger, serde=stock.serde)
        self._store = store_of(ledger)
        self._writes = _writes_table(source)
        self._thread = ThreadPoolExecutor(1)

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, source: Source, ledger: Ledger) -> AsyncIterator[Self]:
        source.require("a LangGraph saver's database", "checkpoints", _writes_table(source))
        serde = _serializer(source.options.get("serde"))
        with _stock_saver(source) as stock:
            stock.serde = serde
            importer = cls(source, stock, ledger)
            # After Ctrl-C the thread must finish first: closing SQLite under it would crash.
            with importer._thread:
                yield importer

    async def threads(self) -> Sequence[str]:
        return [name for (name,) in self._source.distinct("checkpoints", "thread_id")]

    async def copy(self, name: str, /) -> bool:
        thread = ThreadRef(self._store.tenant, FRAMEWORK, name)
        theirs, places = self._addresses(name), self._places(name)
        ours = await self._aside(flow.run, reading.inventory(self._store, thread))
        missing = [address for address in theirs if address not in ours]
        if list(ours) != theirs[: len(ours)]:
            if not missing:
                return False  # it has gone on in the ledger
            raise ImportConflict(
                "The ledger's thread of this id has a history of its own, and lacks "
                f"{len(missing)} of the source's checkpoints."
            )
        # A paused thread takes answers without a new checkpoint, so either side may be ahead.
        heads = list({address.namespace: address for address in ours}.values())
        lead = {await self._aside(self._lead, name, head) for head in heads}
        if "ledger" in lead and not (missing or "source" in lead):
            return False
        if lead & {"ledger", "both"}:
            raise ImportConflict("Its interrupt was answered in the ledger and in the source.")
        stale = set(heads if missing or "source" in lead else ())
        wanted = [a for a in theirs if a in stale or ours.get(a, -1) < len(places[a])]
        for address in wanted:
            await self._aside(self._copy, thread, address, places[address], address in ours)
        return bool(wanted)

    async def compare(self, name: str, /) -> str | None:
        thread = ThreadRef(self._store.tenant, FRAMEWORK, name)
        theirs = self._addresses(name)
        ours = await self._aside(flow.run, reading.inventory(self._store, thread))
        if missing := set(theirs) - set(ours):
            return f"the ledger lacks {len(missing)} of its {len(theirs)} checkpoints"
        heads = {address.namespace: address for address in theirs}.values()
        went_on = len(ours) > len(theirs) or "ledger" in {
            await self._aside(self._lead, name, head) for head in heads
        }
        for address in theirs:
            if difference := await self._aside(self._difference, name, address, went_on):
                return f"checkpoint {address.id} differs in {difference}"
        return None

    async def _aside(self, fn: Callable[..., T], *args: object) -> T:
        return await asyncio.wrap_future(self._thread.submit(fn, *args))

    def _addresses(self, name: str) -> list[Address]:
        """In the order of their ids, so that the source's latest is the ledger's too."""
        found = self._source.distinct(
            "checkpoints", "checkpoint_id", "checkpoint_ns", thread_id=name
        )
        return [Address(namespace, id) for id, namespace in sorted(found)]

    def _places(self, name: str) -> defaultdict[Address, _Places]:
        """A saver takes the path and position of a write, but its API does not give them back."""
        found = self._source.distinct(
            self._writes,
            *("checkpoint_ns", "checkpoint_id", "task_path", "task_id", "idx", "channel"),
            thread_id=name,
        )
        places: defaultdict[Address, _Places] = defaultdict(list)
        for namespace, id, path, task, position, channel in sorted(found):
            places[Address(namespace, id)].append((path, str(task), position, channel))
        return places

    def _read(self, name: str, address: Address) -> CheckpointTuple:
        try:
            found = self._stock.get_tuple(config_for(name, *address))
        except NotImplementedError as error:
            raise SourceError(
                f"{error}. Name the saver's serializer with --option serde=module:attribute."
            ) from None
        if found is None:
            raise SourceError(f"Checkpoint {address.id} was removed during the import.")
        return found

    def _copy(self, thread: ThreadRef, address: Address, places: _Places, exists: bool) -> None:
        found, codec = self._read(thread.name, address), self._saver._codec(thread.key)
        pending = found.pending_writes or []
        if [(task, name) for _, task, _, name in places] != [write[:2] for write in pending]:
            raise SourceError("It is still being written to. Import again once it has stopped.")
        writes = [
            checkpoints.to_write(codec, *place, value)
            for place, (_, _, value) in zip(places, pending, strict=True)
        ]
        if exists:
            flow.run(writing.put_writes(self._store, thread, address, writes))
            return
        checkpoint = found.checkpoint
        parent = config_for(thread.name, address.namespace, id_of(found.parent_config) or "")
        draft = checkpoints.to_draft(
            codec, parent, checkpoint, found.metadata, checkpoint["channel_versions"]
        )
        encode = functools.partial(checkpoints.encode_channel, codec, checkpoint)
        # The stock savers copy `configurable.user_id` into the metadata.
        user = checkpoints.text(dict(found.metadata).get("user_id")) or None
        try:
            flow.run(writing.put(self._store, replace(thread, user=user), draft, encode, writes))
        except ThreadOwnedByAnother:  # several users shared the thread; it stays the first's
            flow.run(writing.put(self._store, thread, draft, encode, writes))

    def _lead(self, name: str, head: Address) -> Literal["source", "ledger", "both"] | None:
        """Which side holds answers to interrupts that the other does not."""
        theirs = _answers(self._read(name, head))
        ours = _answers(self._saver.get_tuple(config_for(name, *head)))
        shared = [key for key in ours if key in theirs and self._same(ours[key], theirs[key])]
        if len(ours) > len(shared):
            return "both" if len(theirs) > len(shared) else "ledger"
        return "source" if len(theirs) > len(shared) else None

    def _difference(self, name: str, address: Address, went_on: bool) -> str | None:
        theirs = self._read(name, address)
        ours = self._saver.get_tuple(config_for(name, *address))
        if ours is None or id_of(ours.parent_config) != id_of(theirs.parent_config):
            return "its parent"
        if not self._same(theirs.metadata, ours.metadata):
            return "its metadata"
        if not self._same(theirs.checkpoint, ours.checkpoint):
            return "its state"
        # A thread that has gone on in the ledger has more writes, and newer interrupts.
        left, right = (_by_place(found) for found in (theirs, ours))
        for place, value in left.items():
            overwritten = went_on and place[1] in WRITES_IDX_MAP
            if place not in right or not (overwritten or self._same(value, right[place])):
                return f"a write to {place[1]!r}"
        return None

    def _same(self, left: Any, right: Any) -> bool:
        if type(left) is type(right) is dict:
            same_keys = left.keys() == right.keys()
            return same_keys and all(self._same(left[key], right[key]) for key in left)
        serde = self._saver.serde
        clear = serde.serde if isinstance(serde, EncryptedSerializer) else serde
        return clear.dumps_typed(left) == clear.dumps_typed(right) or bool(left == right)


def _answers(found: CheckpointTuple | None) -> dict[tuple[str, int], Any]:
    return {
        (task, number): answer
        for task, channel, answers in (found.pending_writes or () if found else ())
        if channel == RESUME and task != _NO_TASK and isinstance(answers, list)
        for number, answer in enumerate(answers)
    }


def _by_place(found: CheckpointTuple) -> dict[tuple[str, str, int], Any]:
    seen: Counter[tuple[str, str]] = Counter()
    values = {}
    for task, channel, value in found.pending_writes or ():
        values[task, channel, seen[task, channel]] = value
        seen[task, channel] += 1
    return values


def _writes_table(source: Source) -> str:
    return "writes" if source.path else "checkpoint_writes"


@contextlib.contextmanager
def _stock_saver(source: Source) -> Iterator[BaseCheckpointSaver[str]]:
    try:
        if source.path:
            from langgraph.checkpoint.sqlite import SqliteSaver
        else:
            from langgraph.checkpoint.postgres import PostgresSaver
    except ImportError:
        package = f"langgraph-checkpoint-{'sqlite' if source.path else 'postgres'}"
        raise ConfigurationError(
            f"The source is read through LangGraph's own saver: pip install {package}"
        ) from None
    if source.path:
        with SqliteSaver.from_conn_string(str(source.path)) as sqlite:
            sqlite.setup()  # brings the private copy up to date
            yield sqlite
    elif "task_path" not in source.columns("checkpoint_writes"):
        raise SourceError(f"{source} has an old schema. Call PostgresSaver.setup() on it first.")
    else:
        with PostgresSaver.from_conn_string(source.url()) as postgres:
            yield postgres


def _serializer(name: str | None) -> SerializerProtocol:
    """The source's serializer. Where it is the stock one, objects pass through undecoded.

    Decoding would need the application's classes, and silently gives dicts for those it lacks.
    """
    opaque = JsonPlusSerializer(__unpack_ext_hook__=ormsgpack.Ext)
    if name is None:
        return opaque
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        given = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"serde={name} cannot be loaded ({error}). Give module:attribute."
        ) from None
    if isinstance(given, type) or not (hasattr(given, "loads_typed") or hasattr(given, "loads")):
        raise UsageError(f"serde={name} must name a serializer, as passed to the saver.")
    encrypting = type(given) is EncryptedSerializer
    inner = given.serde if encrypting else given
    if type(inner) is not JsonPlusSerializer:
        return maybe_add_typed_methods(given)
    opaque.pickle_fallback = inner.pickle_fallback
    return EncryptedSerializer(given.cipher, opaque) if encrypting else opaque

"""`outlive import agent-framework FOLDER` copies the files of the framework's own stores.

Give the store's `storage_path`, in either format, JSON or MessagePack. Folders within it are not
searched. Nothing is unpickled, and the command does not need your classes.

- A `FileHistoryProvider`'s file becomes the thread that `OutliveHistoryProvider` and durable runs
  read, named by the session's id.
- A `FileSessionStore`'s goes to `OutliveSessionStore`, with its pending approvals. Messages that
  the default `InMemoryHistoryProvider` left in the session also become its thread. Of several
  sessions with one id, the one with the most messages gives them.
- A `FileCheckpointStorage`'s go to `OutliveCheckpointStorage`, if none of the workflow's
  checkpoints holds a pickle.

A session belongs to its `state["user_id"]`, as does the history with its id, whichever folder is
imported first. All else belongs to `--option user=ann`, or to nobody. Checkpoints go to `--option
thread=`, by default `default`.

History that a service kept is not in the files. Its `service_session_id` is copied, and a durable
run does not use it.

A file may have a byte order mark, CRLF or blank lines, or be UTF-16. These are named and left out
whole:

- A history file that ends within a message. `--option torn=drop` copies the messages before it.
- A file with any other damaged line, or in a legacy encoding. Mend the line or the byte that is
  named.
- Messages under a session id that several users' sessions have. Give those sessions ids of their
  own.
- A long session id, which the file's name holds only as a digest. Pass the framework's
  `get_messages(id)` to Outlive's `save_messages`.
- A checkpoint that holds a pickle. Most do, because the framework pickles every message in flight.
  If you trust the files, copy them in your application:

```python
theirs = FileCheckpointStorage("checkpoints", allowed_checkpoint_types=["my_app:Review"])
ours = OutliveCheckpointStorage(ledger, user="ann")
await ours.save(await theirs.get_latest(workflow_name="review"))
```
"""

import contextlib
import datetime as dt
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias

from agent_framework import Message, WorkflowCheckpoint

from outlive import Ledger, UsageError
from outlive.adapter import ImportConflict, Source, SourceError, Transcript, digest, store_of
from outlive_agent_framework import stock_files
from outlive_agent_framework.checkpoints import OutliveCheckpointStorage
from outlive_agent_framework.history import (
    DEFAULT_THREAD,
    OutliveHistoryProvider,
    dump_messages,
    load_messages,
)
from outlive_agent_framework.sessions import IMPORTED, OutliveSessionStore

_Writes: TypeAlias = list[Callable[[], Awaitable[object]]]
"""What the ledger lacks. A write returns False if it finds the ledger changed."""


@dataclass
class _History:
    """Copied in one transaction."""

    transcript: Transcript
    messages: list[Message]

    async def plan(self) -> _Writes:
        ours = await self._ours()
        if difference := self._difference(ours):
            raise ImportConflict(f"The ledger already has this session, and {difference}.")
        rest = dump_messages(self.messages[len(ours) :])
        return [partial(self.transcript.append_after.aio, len(ours), rest)] if rest else []

    async def compare(self) -> str | None:
        ours = await self._ours()
        if len(ours) < len(self.messages):
            return f"the ledger has {len(ours)} of its {len(self.messages)} messages"
        return self._difference(ours)

    async def _ours(self) -> list[Message]:
        return load_messages(await self.transcript.read.aio())

    def _difference(self, ours: list[Message]) -> str | None:
        for number, (left, right) in enumerate(zip(self.messages, ours, strict=False), 1):
            if _digest(left.to_dict()) != _digest(right.to_dict()):
                return f"message {number} differs"
        return None


@dataclass
class _Snapshot:
    """A session, or the messages in one.

    These are overwritten as the session goes on, so only a note tells which side has changed.
    """

    transcript: Transcript
    notes: Transcript
    theirs: list[Any]

    async def plan(self) -> _Writes:
        tail, imported = await self.transcript.tail.aio(None), await self.notes.read.aio()
        ours, theirs = _digest(tail.values) if tail.values else None, _digest(self.theirs)
        has_gone_on = ours not in (None, theirs, *imported)
        if has_gone_on and theirs not in imported:
            raise ImportConflict("The ledger already has this session, with other state.")
        writes: _Writes = [] if theirs in imported else [partial(self.notes.append.aio, [theirs])]
        if ours is None:
            writes.append(partial(self.transcript.append_after.aio, 0, self.theirs))
        elif ours != theirs and not has_gone_on:
            writes.append(partial(self.transcript.replace_tail.aio, tail, 0, self.theirs))
        return writes

    async def compare(self) -> str | None:
        ours, imported = await self.transcript.read.aio(), await self.notes.read.aio()
        theirs = _digest(self.theirs)
        if ours and theirs in imported and _digest(ours) not in set(imported) - {theirs}:
            return None
        return "the ledger lacks its latest state"


@dataclass
class _Checkpoints:
    """A workflow's, oldest first."""

    storage: OutliveCheckpointStorage
    name: str
    theirs: list[WorkflowCheckpoint]

    async def plan(self) -> _Writes:
        ours = await self.storage.list_checkpoint_ids(workflow_name=self.name)
        lacking = [one for one in self.theirs if one.checkpoint_id not in ours]
        # What is stored last counts as the latest, so the ledger's must all be older.
        older = {one.checkpoint_id for one in self.theirs[: len(self.theirs) - len(lacking)]}
        if lacking and ours and ours[-1] not in older:
            raise ImportConflict("The ledger already has later checkpoints of this workflow.")
        return [partial(self.storage.save, one) for one in lacking]

    async def compare(self) -> str | None:
        stored = await self.storage.list_checkpoints(workflow_name=self.name)
        ours = {one.checkpoint_id: _digest(one.to_dict()) for one in stored}
        for one in self.theirs:
            if ours.get(one.checkpoint_id) != _digest(one.to_dict()):
                return f"checkpoint {one.checkpoint_id} is missing or differs"
        return None


_Part = _History | _Snapshot | _Checkpoints


class Importer:
    """A unit is a file, or a workflow's checkpoints. It is checked whole before it is stored."""

    options: Sequence[str] = ("user", "thread", "torn")
    reads_folder = True

    def __init__(self, source: Source, ledger: Ledger) -> None:
        assert source.path is not None
        self._folder, self._options, self._ledger = source.path, source.options, ledger
        self._files: list[str] = []
        self._workflows: defaultdict[str, list[Path]] = defaultdict(list)
        self._owners: dict[str, set[str | None]] = {}  # by session id, which keys may share
        self._fullest: dict[str, tuple[int, str]] = {}  # likewise: the most messages, and the file
        self._unreadable: list[str] = []

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, source: Source, ledger: Ledger) -> AsyncIterator[Self]:
        if source.options.get("torn", "drop") != "drop":
            raise UsageError("The option torn takes only the value drop.")
        yield cls(source, ledger)

    async def threads(self) -> Sequence[str]:
        for path in sorted(self._folder.iterdir()):
            if path.suffix in stock_files.SUFFIXES and path.name[0] != "." and path.is_file():
                self._sort(path)
        if not (units := [*self._files, *self._workflows]):
            raise SourceError(
                f"{self._folder} holds no history, session or checkpoint files. Give the stock "
                "store's storage_path: folders within it are not searched."
            )
        return units

    async def copy(self, unit: str, /) -> bool:
        parts = self._read(unit)
        writes = [write for part in parts for write in await part.plan()]
        for write in writes:
            if await write() is False:
                raise ImportConflict("The ledger's session has been changed since it was imported.")
        for part in parts:
            if not isinstance(part, _Checkpoints) and part.transcript.ref.user is not None:
                # Adds nothing, but gives the user a thread that an earlier import gave to nobody.
                await part.transcript.append_after.aio(0, [])
        return bool(writes)

    async def compare(self, unit: str, /) -> str | None:
        return next(filter(None, [await part.compare() for part in self._read(unit)]), None)

    def _sort(self, path: Path) -> None:
        try:
            document = None if stock_files.is_history(path) else stock_files.read_document(path)
        except (SourceError, OSError):
            document = None  # it is reported when its turn comes
            self._unreadable.append(path.name)
        if document is not None and not stock_files.is_session(document):
            self._workflows[f"workflow {document.get('workflow_name')}"].append(path)
            return
        self._files.append(path.name)
        if document is not None:
            id, size = str(document["session_id"]), (len(_said_in(document)), path.name)
            users = self._owners.get(id, set()) | {self._user_in(document)}
            self._owners[id] = users - {None} or users
            self._fullest[id] = max(size, self._fullest.get(id, size))

    def _read(self, unit: str) -> list[_Part]:
        if unit in self._workflows:
            return [self._checkpoints(self._workflows[unit])]
        path = self._folder / unit
        if not stock_files.is_history(path):
            return self._session(path)
        messages = stock_files.read_history(path, drop_torn="torn" in self._options)
        return [_History(self._thread(stock_files.id_of(path, self._owners)), messages)]

    def _user_in(self, session: dict[str, Any]) -> str | None:
        own = session["state"].get("user_id")
        return self._options.get("user") if own is None else str(own)

    def _thread(self, session_id: str) -> Transcript:
        user, *others = self._owners.get(session_id) or [self._options.get("user")]
        if others:
            raise SourceError(
                f"Sessions of several users have the id {session_id!r}, and a thread has one "
                "user. Give each user's sessions an id of their own."
            )
        return OutliveHistoryProvider(self._ledger, user=user).transcript(session_id)

    def _snapshot(self, transcript: Transcript, theirs: list[Any]) -> _Snapshot:
        name, user = transcript.ref.name, transcript.ref.user
        notes = Transcript(store_of(self._ledger), IMPORTED, name, user)
        return _Snapshot(transcript, notes, theirs)

    def _session(self, path: Path) -> list[_Part]:
        theirs = stock_files.read_document(path)
        if (version := theirs.pop("version", "1.0")) != "1.0":
            raise SourceError(f"It is a session of version {version}, and only 1.0 is known.")
        id, key = str(theirs["session_id"]), stock_files.id_of(path, self._owners)
        snapshots = OutliveSessionStore(self._ledger).snapshots(key, self._user_in(theirs))
        parts: list[_Part] = [self._snapshot(snapshots, [theirs])]
        if (said := _said_in(theirs)) and self._fullest[id][1] == path.name:
            messages = dump_messages([Message.from_dict(one) for one in said])
            parts.append(self._snapshot(self._thread(id), messages))
        elif said or len(self._owners[id]) == 1:
            parts.append(_History(self._thread(id), []))  # it may come from another folder
        return parts

    def _checkpoints(self, paths: list[Path]) -> _Checkpoints:
        documents = [stock_files.read_document(path) for path in paths]
        for path, document in zip(paths, documents, strict=True):
            if pickled := stock_files.pickled_in(document):
                raise SourceError(
                    f"{path.name} holds a pickle (of {pickled}), and reading one can run any code, "
                    "so none of the workflow's checkpoints was copied. If you trust the files, "
                    "list them with FileCheckpointStorage in your application, and save each to "
                    "OutliveCheckpointStorage, oldest first."
                )
        if self._unreadable:
            raise SourceError(
                f"{self._unreadable[0]} cannot be read, and may be this workflow's latest."
            )
        theirs = _oldest_first([WorkflowCheckpoint.from_dict(one) for one in documents])
        user, thread = self._options.get("user"), self._options.get("thread", DEFAULT_THREAD)
        storage = OutliveCheckpointStorage(self._ledger, user=user, thread=thread)
        return _Checkpoints(storage, theirs[0].workflow_name, theirs)


def _said_in(session: dict[str, Any]) -> list[Any]:
    """An agent without a history provider of its own keeps its messages in the session."""
    match session["state"]:
        case {"in_memory": {"messages": list(said)}}:
            return said
    return []


def _oldest_first(checkpoints: list[WorkflowCheckpoint]) -> list[WorkflowCheckpoint]:
    """By their clocks, which are all that the files have, but never before a predecessor."""

    def moment(one: WorkflowCheckpoint) -> tuple[dt.datetime, str]:
        stamp = dt.datetime.fromisoformat(one.timestamp)
        return stamp.replace(tzinfo=stamp.tzinfo or dt.UTC), one.checkpoint_id

    left, ordered = {one.checkpoint_id: one for one in checkpoints}, []
    for one in sorted(checkpoints, key=moment):
        chain, id = [], one.checkpoint_id
        while id in left:
            chain.append(left.pop(id))
            id = chain[-1].previous_checkpoint_id or ""
        ordered += chain[::-1]
    return ordered


def _digest(value: Any) -> str:
    """As text, NaN equals itself and 1 differs from True."""
    return digest(json.dumps(value, sort_keys=True, default=repr)).hex()

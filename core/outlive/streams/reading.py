"""The events that one snapshot of a run has for a reader."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from sqlalchemy import bindparam, select

from outlive.citations import log
from outlive.citations.log import Mark
from outlive.citations.withholding import REPLY, RESULT
from outlive.db import Query, Row, Store, Tx
from outlive.db.damage import MALFORMED
from outlive.errors import UsageError
from outlive.history.messages import ToolUse
from outlive.runs.model import ENDED, Run, RunStatus, StepKind
from outlive.runs.tables import steps
from outlive.runs.views import view
from outlive.streams import entry_events
from outlive.streams.cursors import END, Cursor
from outlive.streams.model import EventKind, RunEvent
from outlive.streams.tables import drafts
from outlive.waits import asking
from outlive.waits.tables import waits

PAGE = 200

_ENTRIES = Query(
    select(steps)
    .where(steps.c.run == bindparam("run"), steps.c.seq >= bindparam("first"))
    .where(steps.c.said.is_not(None) | steps.c.kind.in_([StepKind.STATUS, StepKind.WAIT]))
    .order_by(steps.c.seq)
    .limit(bindparam("limit"))
)
_DRAFTS = Query(
    select(drafts)
    .where(drafts.c.run == bindparam("run"), drafts.c.number > bindparam("after"))
    .order_by(drafts.c.number)
)


class Reading:
    """`read` is the rows that the reader has gone through: the last `seq` and draft's `number`."""

    def __init__(self, tx: Tx, store: Store, run: Row, cursor: Cursor, read: tuple[int, int]):
        if cursor.seq > run.last_seq:
            raise UsageError(f"That cursor is not one of run {run.id!r}.")
        self._tx, self._store, self.run = tx, store, run
        self.cursor = copy.deepcopy(cursor)
        self.events: list[RunEvent] = []
        first, entries = max(cursor.seq, read[0] + 1), []
        if first <= run.last_seq:
            entries = tx.all(_ENTRIES, run=run.key, first=first, limit=PAGE)
        self.is_whole = len(entries) < PAGE
        """Whether it has come to the present."""
        self.read = (
            (run.last_seq, run.drafted or 0) if self.is_whole else (entries[-1].seq, read[1])
        )
        said = {row.seq: entry_events.unpack(store, row) for row in entries if row.said is not None}
        needs_log = (said or run.status in ENDED) and run.request is not None
        logged = log.read_if_revoked(tx, store, run.turn) if needs_log else []
        self._revoked = [
            entry for entry in logged if entry.is_revoked and entry.row.run_id == run.id
        ]
        has_drafts = self.is_whole and run.status == RunStatus.RUNNING and self.read[1] > read[1]
        pieces = tx.all(_DRAFTS, run=run.key, after=read[1]) if has_drafts else []
        given_up = {row.draft for row in pieces if row.payload is None}
        if self.is_whole:
            recorded = {saying.get("id") for saying in said.values()}
            for id in list(self.cursor.drafts):
                if id not in recorded and (id in given_up or not self._is_of_now(id)):
                    self._discard(id)
        for row in entries:
            self._go_through(row, said.get(row.seq))
        self._add_drafts(
            [p for p in pieces if p.draft not in given_up and self._is_of_now(p.draft)]
        )
        has_had_end = (self.cursor.seq, self.cursor.part) == (run.last_seq, END)
        if self.is_whole and run.status in ENDED and not has_had_end:
            self.cursor.seq, self.cursor.part = run.last_seq, END
            self._add(EventKind.END, status=run.status, run=self._view())

    def _add(self, kind: EventKind, **fields: Any) -> None:
        self.events.append(RunEvent(kind=kind, cursor=str(self.cursor), **fields))

    def _is_of_now(self, draft: str) -> bool:
        return self.run.status == RunStatus.RUNNING and draft.startswith(f"{self.run.attempt}.")

    def _view(self) -> Run:
        run = view(self._tx, self._store, self.run)
        if self._revoked and run.status is RunStatus.COMPLETED:
            return run.model_copy(update={"text": REPLY, "output": None})
        return run

    def _discard(self, id: str) -> None:
        if self.cursor.drafts.pop(id, None) is not None:
            self._add(EventKind.DISCARD, message=id)

    def _add_drafts(self, pieces: list[Row]) -> None:
        texts: dict[tuple[str, str | None], list[str]] = {}
        ends = dict(self.cursor.drafts)
        for row in pieces:
            try:
                agent, offset, text = self._store.unpack(row.payload)
            except MALFORMED:
                continue  # the reply's record will have all of its text
            had = ends.get(row.draft, 0)
            if offset <= had < offset + len(text):
                texts.setdefault((row.draft, agent), []).append(text[had - offset :])
                ends[row.draft] = offset + len(text)
        for (id, agent), parts in texts.items():
            self.cursor.drafts[id] = ends[id]
            self._add(EventKind.TEXT, message=id, agent=agent, text="".join(parts))

    def _go_through(self, row: Row, saying: dict[str, Any] | None) -> None:
        """An entry's parts are numbered alike for every reader, though some give one nothing."""
        parts: Iterable[Callable[[], None]] = (
            [partial(self._happened, row)] if saying is None else self._parts(saying)
        )
        for number, part in enumerate(parts, 1):
            if (row.seq, number) > (self.cursor.seq, self.cursor.part):
                self.cursor.seq, self.cursor.part = row.seq, number
                part()

    def _happened(self, row: Row) -> None:
        if row.kind == StepKind.WAIT:
            if (wait := self._tx.get(waits, id=row.detail)) is not None:
                self._add(EventKind.WAIT, wait=asking.view(self._tx, self._store, wait))
        elif row.name not in ENDED:
            holds = row.name == RunStatus.WAITING and row.seq == self.run.last_seq
            self._add(EventKind.STATUS, status=row.name, run=self._view() if holds else None)

    def _parts(self, saying: dict[str, Any]) -> Iterator[Callable[[], None]]:
        about = {"message": saying.get("id"), "agent": saying.get("agent")}
        replies = [entry for entry in self._revoked if entry.is_reply]
        # Code has written it or changed it, and may have had anything that the run had.
        is_doubtful = "unlogged" in saying and bool(self._revoked)
        if "damaged" in saying:
            yield partial(self._add, EventKind.DAMAGED, text=saying["damaged"])
        if "instead" in saying:
            yield partial(self._discard, saying["instead"])
        if "retracts" in saying:
            yield partial(self._retract, bytes.fromhex(saying["retracts"]))
        if text := saying.get("text"):
            marks = (mark for entry in replies for mark in entry.marks)
            is_revoked = any(Mark.of(text[text.find(m.start) :][: m.length]) == m for m in marks)
            yield partial(self._rest_of, text, is_revoked or is_doubtful, about)
            yield partial(self._add, EventKind.TEXT_END, **about)
        for id, name, args in saying.get("calls", ()):
            shown = {} if is_doubtful or any(id in entry.calls for entry in replies) else args
            call = ToolUse(id=id, name=name, args=shown)
            yield partial(self._add, EventKind.TOOL_CALL, call=call, **about)
        for id, name, result in saying.get("results", ()):
            if any(entry.path[:1] == (id,) for entry in self._revoked):
                result = RESULT
            yield partial(
                self._add, EventKind.TOOL_RESULT, call=ToolUse(id=id, name=name), result=result
            )

    def _rest_of(self, text: str, is_revoked: bool, about: dict[str, Any]) -> None:
        had = self.cursor.drafts.pop(about["message"], 0)
        if rest := REPLY if is_revoked else text[had:]:
            self._add(EventKind.TEXT, text=rest, **about)

    def _retract(self, key: bytes) -> None:
        for row in self._tx.find(steps, run=self.run.key, key=key)[:1]:
            if row.said is not None and (id := entry_events.unpack(self._store, row).get("id")):
                self._add(EventKind.DISCARD, message=id)

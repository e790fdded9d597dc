"""Waits for a framework whose pause is a plain call, which may be made on the event loop."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from outlive.base import flow
from outlive.db import Tx
from outlive.errors import UnreadableValue
from outlive.kernel.attempt import Attempt
from outlive.kernel.trail import Spot
from outlive.values import freshness
from outlive.waits import asking, recognizing
from outlive.waits.asking import Question
from outlive.waits.model import Wait, WaitKind, WaitStatus
from outlive.waits.tables import waits


class DeferredWaits:
    """Answers are read before the framework runs, and questions are stored after it has stopped.

    An answer that comes in between wakes the run, so that it is queued instead of parked.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._closed: dict[str, Wait | UnreadableValue] = {}
        self._asked: dict[str, Question] = {}
        self._slots: dict[bytes, list[Wait]] = {}
        self._known_ids: set[str] = set()

    async def load(self) -> None:
        if self._attempt.number > 1:
            self._closed = await flow.arun(self._attempt.store.write(self._read_closed))

    def _read_closed(self, tx: Tx) -> dict[str, Wait | UnreadableValue]:
        closed: dict[str, Wait | UnreadableValue] = {}
        rows = sorted(tx.find(waits, run=self._attempt.key), key=lambda row: -row.created_at)
        for row in rows:
            if row.status == WaitStatus.OPEN and asking.is_overdue(tx, row):
                row = asking.close(tx, row, WaitStatus.EXPIRED)
            if row.status not in (WaitStatus.OPEN, WaitStatus.WITHDRAWN):
                try:
                    closed[row.id] = asking.view(tx, self._attempt.store, row, strict=True)
                except UnreadableValue as error:  # it matters only if this wait is met again
                    closed[row.id] = error
        self._slots = {}
        for row in rows:
            if isinstance(wait := closed.get(row.id), Wait) and wait.kind is WaitKind.QUESTION:
                self._slots.setdefault(row.slot, []).append(wait)
        if freshness.ids_in([[w.payload, w.args] for slot in self._slots.values() for w in slot]):
            self._known_ids = recognizing.known_ids(tx, self._attempt.store, self._attempt.key)
        return closed

    def ask(
        self,
        key: str,
        kind: WaitKind,
        *,
        payload: Any = None,
        tool: str | None = None,
        args: dict[str, Any] | None = None,
        spot: Spot | None = None,
        accepts: Mapping[str, Any] | None = None,
        problem: str | None = None,
    ) -> Wait | None:
        """The closed wait at `key` that asks this, or None if it is left for `open`.

        With a `spot`, a replay has to come to it again.
        """
        trail, store = self._attempt.trail, self._attempt.store
        trace = trail.trace(spot, excuses=False) if spot else None
        terms: dict[str, Any] = {"accepts": accepts, "problem": problem}
        question = Question(key, kind, payload, tool, args, trace=trace and trace.pack(), **terms)
        if spot is not None:
            trail.meet(spot.key)
        shown = store.pack([payload, args], "What the wait shows")
        found = self._closed.get(wait_id := question.id_in(self._attempt.key))
        if isinstance(found, UnreadableValue):
            self._attempt.cannot_read("A wait", found)
        if found is None:
            slot = self._slots.get(asking.slot_of(self._attempt.key, key), ())
            found = next((w for w in slot if question.repeats(w, lambda: self._known_ids)), None)
        if found is not None:
            return found.model_copy(deep=True)
        # Code that is still running may change what it showed, so keep a copy if that is faithful.
        payload, args = store.unpack(shown)
        copy = dataclasses.replace(question, payload=payload, args=args)
        self._asked[wait_id] = copy if copy.id_in(self._attempt.key) == wait_id else question
        return None

    async def open(self) -> list[Wait]:
        """Store what has been asked since the last call, and return the waits to park on."""
        store, key = self._attempt.store, self._attempt.key
        asked, self._asked = list(self._asked.values()), {}
        if not asked:
            return []
        return await flow.arun(
            store.write(lambda tx: [asking.ask(tx, store, key, one) for one in asked])
        )

"""The session of a durable run: history as it was when the run began, plus the run's own items.

A replay adds the same items again, and those that the thread already holds are skipped.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from agents import SessionSettings, TResponseInputItem

from outlive import StepKind, UsageError
from outlive.adapter import Replay, flow, values
from outlive.history.transcripts import Transcript
from outlive_openai_agents.call_items import is_call, with_notes
from outlive_openai_agents.history import FRAMEWORK, as_json
from outlive_openai_agents.leftovers import START, missing_items


class RunSession:
    session_settings: SessionSettings | None = None

    def __init__(self, replay: Replay) -> None:
        self._replay, self._attempt = replay, (attempt := replay.attempt)
        self.session_id = attempt.thread
        self.edits: dict[str, str] = {}
        """By a call's id, what the model is told of an approver's edit."""
        self._transcript = Transcript(attempt.store, FRAMEWORK, attempt.thread, attempt.user)
        self._start: dict[str, Any] = {}
        self._items: list[Any] = []
        self._unwritten: list[Any] = []
        self._ahead: Counter[str] = Counter()
        """What the thread holds of this run that the runner has yet to add."""
        self._call_ids: set[str] = set()
        self._expected: Counter[str] = Counter()
        self._ending = False
        """The last reply called nothing, so its items can commit with the run's status."""

    async def open(self) -> None:
        attempt = self._attempt
        thread = await self._transcript.tail.aio(None)
        seqs = [seq for seq, _ in thread.rows]
        if (found := attempt.recorded(START)) is None:
            closing = await missing_items(attempt, thread.values)
            self._start = {"seq": max(seqs, default=0), "count": len(seqs), "closing": closing}
        else:
            self._start = found.value
        count = sum(seq <= self._start["seq"] for seq in seqs)
        if count != self._start["count"]:
            self._replay.left_path("its thread's history was rewritten after it began")
        self._items = thread.values[:count]
        self._ahead.update(map(identity_of, thread.values[count:]))
        self._add(self._start["closing"])

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        first = 0 if limit is None else max(len(self._items) - limit, 0)
        return self._items[first:]

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        if self._attempt.halted:
            return
        self._add(copy.deepcopy(as_json(item)) for item in with_notes(items, self.edits))
        if not self._ending:
            await self.flush()

    async def pop_item(self) -> TResponseInputItem | None:
        self._refuse()

    async def clear_session(self) -> None:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise UsageError("A durable run only adds to its thread's history.")

    def _add(self, items: Iterable[Any]) -> None:
        for item in items:
            self._items.append(item)
            if is_call(item):
                self._call_ids.add(item["call_id"])
            self._expected[identity := identity_of(item)] -= 1
            if self._ahead[identity] > 0:
                self._ahead[identity] -= 1
            else:
                self._unwritten.append(item)

    async def flush(self) -> None:
        attempt = self._attempt
        if not attempt.has_record(START):
            await attempt.record.aio(
                START, self._start, kind=StepKind.NOTE, name=START, also=self._writing([])
            )
        elif self._unwritten:
            await flow.arun(attempt.store.write(self._writing([])))

    def expect(self, reply: Iterable[Any], *, ending: bool) -> None:
        """Note the latest reply, whose items the runner will add once its tools have ended."""
        self._expected = Counter(identity_of(as_json(item)) for item in reply)
        self._ending = ending

    def ending_turn(self, next_reply: Iterable[Any] = ()) -> Callable[[Any], None]:
        """What to write with the next reply's record, or with the run's status.

        A reply that is given here is in the thread before its tools start, so that the next run
        finds the calls if this one never ends. What the runner left out of the last one, as a
        handoff's filter does, is taken back.
        """
        dropped = self._expected & self._ahead
        self._ahead -= dropped
        self._expected = Counter()
        early = [as_json(item) for item in next_reply if item.get("call_id") not in self._call_ids]
        self._ahead.update(map(identity_of, early))
        append = self._writing(early)
        if not dropped:
            return append
        remove = self._transcript.removing(self._start["seq"], dropped, identity_of)

        def write(tx: Any) -> None:
            remove(tx)
            append(tx)

        return write

    def _writing(self, more: list[Any]) -> Callable[[Any], None]:
        items, self._unwritten = [*self._unwritten, *more], []
        return self._transcript.appending(items)


def identity_of(item: Any) -> str:
    """Equal for an item as the model gave it and as the runner stores it."""
    if not isinstance(item, dict):
        return values.canonical(item)
    if "role" in item:
        return values.canonical([item["role"], item.get("content")])
    return values.canonical([item.get("type"), item.get("call_id")])

"""One round of a workflow's executors, and the order in which they acted in it.

The engine delivers messages, shows outputs and shares state in the order in which executors
happen to act. A replay is faster in some places than in others, so it goes by a log instead.
"""

import asyncio
import bisect
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from outlive import UnreadableValue, UnstorableValue
from outlive.adapter import Place, Replay, StepKind, at, values
from outlive_agent_framework import encoding

Deed: TypeAlias = tuple[str, str, int]
"""Who acted, how, and how often it had acted so before."""

_POLL, _PATIENCE = 0.005, 10.0


class Write(NamedTuple):
    key: str
    held: tuple[Any, ...]
    """The value, or nothing if the key is deleted."""


class Superstep:
    """`deliveries` has the way and the executor by which each of its messages may go."""

    def __init__(self, replay: Replay, place: Place, deliveries: Sequence[tuple[str, str]]) -> None:
        self.place = place
        self._replay, self._attempt = replay, replay.attempt
        self._is_crowded = len(deliveries) > 1
        self._ways_to = Counter(executor for _, executor in set(deliveries))
        self._positions: dict[Deed, int] = {}
        self._next = itertools.count()
        self._writes: dict[Deed, Write] = {}
        self._writers: dict[str, list[Deed]] = defaultdict(list)
        """By key, in order."""
        self._earlier: dict[str, list[Deed]] = defaultdict(list)
        """What each has done in earlier attempts."""
        self._queues: dict[str, deque[Deed]] = defaultdict(deque)
        """By executor, the logged beginnings that are still to come."""
        self._verdicts: dict[Deed, Any] = {}
        self._met: set[Deed] = set()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._logged: dict[Deed, bytes] = {}
        self._unlogged: list[Deed] = []
        self._has_new_verdict = False
        self._pages, self._logging = 0, asyncio.Lock()
        self.at_work = 0
        while (page := self._attempt.recorded(self._page())) is not None:
            self._pages += 1
            for row in page.value:
                self._read(row)

    def note(self, who: str, how: str) -> int:
        """The position of this deed, which is the one that it first had."""
        return self._positions[self._deed(who, how)]

    def _deed(self, who: str, how: str) -> Deed:
        deed = who, how, self._counts[who, how]
        self._counts[who, how] += 1
        self._positions.setdefault(deed, next(self._next))
        self._met.add(deed)
        self._unlogged.append(deed)
        return deed

    # State

    def write(self, who: str, write: Write) -> None:
        self._keep(self._deed(who, f"set {write.key}"), write)

    def _keep(self, deed: Deed, write: Write) -> None:
        if deed not in self._writes:
            bisect.insort(self._writers[write.key], deed, key=self._positions.__getitem__)
        self._writes[deed] = write

    def _drop(self, deed: Deed) -> None:
        if (write := self._writes.pop(deed, None)) is not None:
            self._writers[write.key].remove(deed)

    def read(self, who: str, key: str) -> Write | None:
        """The last write that this read came after."""
        position, writers = self.note(who, f"get {key}"), self._writers[key]
        for index in reversed(
            range(bisect.bisect(writers, position, key=self._positions.__getitem__))
        ):
            if writers[index][0] != who or writers[index] in self._met:
                return self._writes[writers[index]]
        return None

    def forget_unmet(self, who: str) -> None:
        """An executor that was tried again has not made all the writes of its first try."""
        for deed in self._earlier.pop(who, ()):
            if deed in self._writes and deed not in self._met:
                self._drop(deed)
                self._unlogged.append(deed)

    def written(self) -> dict[str, Write]:
        return {key: self._writes[deeds[-1]] for key, deeds in self._writers.items() if deeds}

    # Edges and turns

    async def verdict(self, edge: str, decide: Callable[[], Awaitable[Any]]) -> Any:
        """What a condition or a selection said, which may rest on what has changed since."""
        deed = self._deed(name := self.place.key("edge", edge), "verdict")
        place = self.place.within(name)
        if deed in self._verdicts:
            self._replay.pass_over(place)
            return self._verdicts[deed]
        async with self._replay.busy(place):
            with at(place):
                verdict = await decide()
            await self._replay.finish.aio(place, f"the edge {edge}")
        self._verdicts[deed], self._has_new_verdict = verdict, True
        self._unlogged.append(deed)
        if not verdict:  # otherwise its executor logs it, and keeps its place among its siblings
            await self.log()
        return verdict

    async def turn(self, who: str, executor: str) -> None:
        """Wait until those that came to this executor before have come to it again."""
        own, queue, idle = (who, f"begin {executor}", 0), self._queues[executor], 0.0
        while queue and queue[0] != own:
            if idle > _PATIENCE:
                self._replay.left_path(
                    f"executor {executor!r} no longer gets a message that it had"
                )
                queue.clear()
            await asyncio.sleep(_POLL)
            idle = 0 if self.at_work else idle + _POLL
        if queue:
            queue.popleft()
        self.note(*own[:2])

    async def log_before(self, executor: str) -> None:
        """Commit whatever has brought this message to this executor now, before it acts on it."""
        if self._has_new_verdict or self._ways_to[executor] > 1:
            await asyncio.sleep(0)  # for the other conditions on the same message
            await self.log()

    # The log

    async def log(self) -> None:
        if not (self._is_crowded or self._has_new_verdict):
            return
        async with self._logging:
            deeds, self._unlogged = self._unlogged, []
            rows = {deed: self._row(deed) for deed in deeds}
            packed = {deed: values.dumps(row) for deed, row in rows.items()}
            new = [row for deed, row in rows.items() if self._logged.get(deed) != packed[deed]]
            if new:
                key, self._pages = self._page(), self._pages + 1
                # A page that is left out would hide those after it.
                await asyncio.shield(
                    self._attempt.record.aio(key, new, kind=StepKind.NOTE, name="order")
                )
                self._logged |= packed

    def _page(self) -> str:
        return f"{self.place.name} order {self._pages}"

    def _row(self, deed: Deed) -> list[Any]:
        if deed in self._verdicts:
            return [*deed, self._verdicts[deed]]
        if (write := self._writes.get(deed)) is not None:
            try:
                return [*deed, write.key, encoding.dump(write.held)]
            except UnstorableValue:
                return [*deed]  # its executor runs again, and makes it anew
        return [*deed]

    def _read(self, row: list[Any]) -> None:
        deed, rest = (row[0], row[1], row[2]), row[3:]
        if deed not in self._positions:
            self._positions[deed] = next(self._next)
            self._earlier[deed[0]].append(deed)
            if deed[1].startswith("begin "):
                self._queues[deed[1].removeprefix("begin ")].append(deed)
        self._logged[deed] = values.dumps(row)
        self._drop(deed)
        if len(rest) == 1:
            self._verdicts[deed] = rest[0]
        elif rest:
            self._keep(deed, Write(rest[0], load(self._replay, rest[1])))


def load(replay: Replay, stored: Any) -> Any:
    """A value comes back as it was, or the run stops."""
    try:
        return encoding.load(stored)
    except UnreadableValue as error:
        replay.attempt.stop(error)

"""The calls of a model's latest reply: their keys and places, and what goes on around them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from outlive import values
from outlive.effects.edit_checks import Signature
from outlive.kernel.calls import Results, ToolCall, tool_raised, with_the_truth
from outlive.kernel.context import Context, Noting
from outlive.kernel.marks import label_of
from outlive.kernel.places import Place, at, place_id
from outlive.kernel.replay import Replay
from outlive.kernel.run_history import Requested
from outlive.runs.model import StepKind
from outlive.values.objects import attributes_of
from outlive.waits.model import Wait, WaitKind, WaitStatus

T = TypeVar("T")


@dataclass
class _Slot:
    """One call of a reply. Hooks may run its tool several times."""

    key: str
    id: str
    name: str
    place: Place
    """Around all of it: its approval, its hooks and its tool."""
    arguments: list[Any] = field(default_factory=list)
    """Each set that its tool has been run with."""
    results: Counter[str] = field(default_factory=Counter)
    insides: list[str] = field(default_factory=list)
    """The name of the tool's place, for each of those."""
    waits: list[str] = field(default_factory=list)
    latest: ToolCall | None = None
    outcome: tuple[Any, ...] = ()
    """The result of `latest`, unless that raised."""

    def next_call(self, args: Any) -> ToolCall:
        """A try with the same arguments has the same place, so it does not send anything again."""
        known = (n for n, one in enumerate(self.arguments) if values.identical(one, args))
        if (number := next(known, len(self.arguments))) == len(self.arguments):
            self.arguments.append(args)
            self.insides.append(f"{self.key} other {number}" if number else self.key)
        inside = self.insides[number]
        key = f"{inside} again {self.results[inside]}" if self.results[inside] else inside
        self.latest = ToolCall(key, self.name, self.place.call_id or self.id, self.name, inside)
        self.latest.own_id, self.latest.is_a_try = self.id, True
        self.latest.places, self.latest.waits, self.outcome = [inside], self.waits, ()
        return self.latest


class Calls:
    """The part of a `Loop` that is about tools. If a reply has an id twice, `nth` says which."""

    def __init__(self, replay: Replay, place: Place) -> None:
        self.replay, self.place = replay, place
        self._context = replay.context
        self._contexts = [replay.context]
        """Of all the attempt's agents, so that those which share an object share its watch."""
        self._reply = place.name
        self._slots: list[_Slot] = []
        self._has_begun = False
        self._open: list[Wait] = []
        self._being_served: dict[str, asyncio.Event] = {}

    def _expect(self, reply: str, calls: Sequence[Requested]) -> None:
        self._slots = [_slot(f"{reply}/{n}", call, self.place) for n, call in enumerate(calls)]
        self._reply, self._has_begun = reply, False

    def _context_of(self, value: Any) -> Context:
        if value is None or isinstance(value, str | int):
            return self._context
        for known in self._contexts:
            if any(value is part for part in (known.value, *parts_of(known.value))):
                return known
        self._contexts.append(Context(self.replay.attempt, value, ()))
        return self._contexts[-1]

    def _find(self, id: str, nth: int) -> _Slot:
        self._has_begun = True
        return [slot for slot in self._slots if slot.id == id][nth]

    def has_call(self, id: str) -> bool:
        return any(slot.id == id for slot in self._slots)

    async def call(
        self,
        id: str,
        run: Callable[[], Awaitable[T]],
        results: Results[T],
        *,
        args: Any = None,
        nth: int = 0,
    ) -> T:
        """The outcome of the call with this id: the recorded one, or else `run`'s.

        Give its `args` if hooks can run it more than once.
        """
        return await self._perform(self._find(id, nth), args, run, results)

    async def other_call(
        self, call: Requested, args: Any, run: Callable[[], Awaitable[T]], results: Results[T]
    ) -> T:
        """Like `call`, for one that code has made, and no model."""
        here = self.replay.attempt.locate() or self.place
        spot = self.replay.match(call.name, [call.name, args], lambda: here.key("call"), here)
        slot = _slot(f"{spot.key} tool", call, spot.inside())
        return await self._perform(slot, args, run, results)

    async def around(
        self, id: str, run: Callable[[], Awaitable[T]], results: Results[T], *, nth: int = 0
    ) -> T:
        """Around the application's hooks of one call, which run again on replay.

        If they put a result in the place of an error, or a failure in that of a result, the model
        also hears of the effects that the call has had.
        """
        slot, replay = self._find(id, nth), self.replay
        async with replay.busy(slot.place):
            with at(slot.place):
                result = await run()
            if slot.place.halted:
                raise replay.attempt.halts.halt(slot.place)
        has_raised = slot.latest is not None and not slot.outcome
        was_told = any(map(results.is_failure, slot.outcome))
        if has_raised or (results.is_failure(result) and not was_told):
            call = slot.latest or ToolCall(slot.key, slot.name, slot.place.call_id or id)
            # What a hook has sent on its way to a good result, that result speaks for.
            places = [slot.place.name] if results.is_failure(result) else slot.insides
            call = replace(call, places=places, place=None)
            replay.attempt.raised.pop(call.key, None)  # the model acts on it, so it stands
            return await replay.answered(call, result, results, place=slot.place)
        return result

    async def verdict(
        self, id: str | None, name: str, run: Callable[[], Awaitable[T]], results: Results[T]
    ) -> T:
        """What code makes of the latest reply, or of its call with this id, such as a validator.

        It is recorded like a call, but a replay need not come to it, and `discard` drops it too.
        """
        replay, key = self.replay, self.place.key("verdict", self._reply, id or "", name)
        call = ToolCall(key, name, self.place.call_id or id or key, places=[key])
        here = replay.attempt.locate() or self.place
        noting = _Noted(results, self._context, key, here)

        async def work() -> T:
            call.place = replay.attempt.locate()
            assert call.place is not None
            call.place.call_id = call.id
            try:
                with noting.working():
                    result = await run()
            except Exception as error:
                if call.place.halted or (text := tool_raised(error)) is None:
                    raise
                call.failure, result = error, results.refusal(text)
            finally:
                self._has_begun |= call.place.met_effect or call.place.met_run
            failed = results.is_failure(result)
            return await with_the_truth(replay.attempt, call, result, results, failed=failed)

        with noting:
            return await replay.once(key, name, work, noting)

    async def asked(
        self,
        id: str,
        kind: WaitKind,
        args: dict[str, Any],
        *,
        nth: int = 0,
        accepts: Signature | None = None,
        **shown: Any,
    ) -> Wait | None:
        """A wait about the call with this id, or None while it is open. Then `park` must follow."""
        slot = self._find(id, nth)
        slot.waits.append(key := slot.place.key("wait", kind))
        about: dict[str, Any] = {"tool": slot.name, "args": args}
        wait = await self.replay.asked.aio(
            key, kind, place=slot.place, payload=about | shown, accepts=accepts, **about
        )
        if wait.status is not WaitStatus.OPEN:
            return wait
        self._open.append(wait)
        return None

    def park(self) -> None:
        """Halt, if `asked` has met an open wait."""
        if self._open:
            self.replay.attempt.halts.halt(self.place)
            self.replay.attempt.park(self._open)

    async def _perform(
        self, slot: _Slot, args: Any, run: Callable[[], Awaitable[T]], results: Results[T]
    ) -> T:
        replay, call = self.replay, slot.next_call(args)
        noting = _Noted(results, self._context, call.key, slot.place)

        async def watched() -> T:
            self._check_way_to(slot)
            if call.key != call.inside:
                # An effect that only stopped to ask may come back with the approver's arguments.
                trail = replay.attempt.trail
                owed = trail.owed(place_id(call.inside or call.key))
                trail.excuse(one for one in owed if one.sent and not (one.result or one.error))
            await self._after_recorded_calls(call.key)
            with noting.working():
                return await run()

        if replay.attempt.has_record(call.key):
            self._being_served[call.key] = asyncio.Event()
        try:
            with noting:
                result = await replay.call(call, watched, noting, place=slot.place)
        finally:
            self._being_served.pop(call.key, asyncio.Event()).set()
        slot.outcome = (result,)
        slot.results[call.inside or call.key] += results.stands(result)
        return result

    async def _note_left_out(self) -> None:
        """Before the model hears of calls that never came to their tools."""
        attempt = self.replay.attempt
        for key in (_left_out(slot) for slot in self._slots if slot.latest is None):
            if not attempt.has_record(key):
                await attempt.record.aio(key, None, kind=StepKind.NOTE, name="left out")

    def _check_way_to(self, slot: _Slot) -> None:
        """What stood between a call and its tool runs again, and may now let it through."""
        attempt, label = self.replay.attempt, label_of(StepKind.TOOL, slot.name)
        if attempt.has_record(_left_out(slot)):
            self.replay.left_path(f"it came to {label}, which the model was told had not run")
        firsts = (Place(slot.place.name).key("wait", kind) for kind in WaitKind)
        if any(key in attempt.trail.marks and key not in slot.waits for key in firsts):
            self.replay.left_path(f"it came to {label} without the wait that it had before")

    async def _after_recorded_calls(self, key: str) -> None:
        """Or their changes to the context would be made over those of a call that starts now."""
        self._being_served.pop(key, asyncio.Event()).set()  # its recorded error is tried again
        if self.replay.attempt.number > 1 and self._context.value is not None:
            await asyncio.sleep(0)  # for those that were started with it
            for served in list(self._being_served.values()):
                await served.wait()


def parts_of(value: Any) -> list[Any]:
    """What an object holds itself."""
    if isinstance(value, list | tuple):
        return list(value)
    return list((value if isinstance(value, Mapping) else attributes_of(value)).values())


def _left_out(slot: _Slot) -> str:
    return f"{slot.key} left out"


def _slot(key: str, call: Requested, outer: Place) -> _Slot:
    # The thread's transcript knows only the outermost call.
    place = Place(f"{key} call", call_id=outer.call_id or call.id, outer=outer, anchored=True)
    return _Slot(key, call.id, call.name, place)


class _Noted(Noting[T], Results[T]):
    """A tool's result, with what the tool changed in the context."""

    def __init__(self, results: Results[T], context: Context, key: str, place: Place) -> None:
        super().__init__(context, key, [each.name for each in place.and_outers()])
        self._results = results

    def encode(self, value: T) -> Any:
        return self._results.dump(value)

    def decode(self, stored: Any) -> T:
        return self._results.load(stored)

    def stands(self, value: T) -> bool:
        return self._results.stands(value)

    def refusal(self, text: str) -> T:
        return self._results.refusal(text)

    def amended(self, result: T, text: str, about: str) -> T:
        return self._results.amended(result, text, about)

    def is_failure(self, result: T) -> bool:
        return self._results.is_failure(result)

    def text(self, result: T) -> str | None:
        return self._results.text(result)

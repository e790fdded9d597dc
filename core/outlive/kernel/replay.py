"""What an adapter runs its framework against: each rule of a durable run, for one attempt."""

import asyncio
import contextlib
import threading
import uuid
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterator,
    Sequence,
)
from contextvars import ContextVar
from typing import Any, TypeVar

from outlive.base import flow, scopes
from outlive.base.flow import Flow, operation
from outlive.effects.edit_checks import Signature
from outlive.errors import LeaseLost
from outlive.history.messages import Items
from outlive.kernel import calls, citations, send_gate, speaking
from outlive.kernel.attempt import Attempt, Recorded, digest_of
from outlive.kernel.briefing import Briefings
from outlive.kernel.calls import Results, ToolCall
from outlive.kernel.context import Context
from outlive.kernel.entries import Codec, Entry
from outlive.kernel.marks import label_of
from outlive.kernel.places import Place, place_id
from outlive.kernel.trail import Spot
from outlive.runs.model import Halt, OutOfBounds, StepKind
from outlive.streams.voice import Speech
from outlive.usage.model import ModelUsage
from outlive.waits.model import Wait, WaitKind, WaitStatus

T = TypeVar("T")

_SIBLINGS, _REQUESTS = object(), object()

_enclosing: ContextVar[tuple[object, ...]] = ContextVar("outlive_requests", default=())


class Replay:
    """Make one for each attempt, and hand it every model request, tool call and hook.

    A framework that starts over from the top puts all its places under `root`, and ends with
    `finish`. One that goes on from checkpoints gives each task a place with nothing around it, and
    ends each with `finish(place)`.

    Wherever a call takes a `place`, that is where it is asked for: by default the current one.
    """

    def __init__(
        self,
        attempt: Attempt,
        root: str = "run",
        *,
        context: Any = None,
        keep: Collection[str] = (),
    ) -> None:
        """`context` is the application's object that tools may change.

        What a tool changes in it is recorded with its result, and changed again on replay. `keep`
        names the fields that must come back whole.
        """
        self.context = Context(attempt, context, keep)
        self.attempt = attempt
        self.root = Place(root)
        attempt.trail.checks_path = True
        self._briefings = Briefings(attempt)
        self._busy: dict[object, Place] = {}
        self._requests: set[object] = set()
        self._thread = threading.current_thread()

    def _here(self, place: Place | None) -> Place:
        return place or self.attempt.locate() or self.root

    # The path

    def left_path(self, what: str) -> None:
        """Stop the run as diverged, unless a person has allowed that. Then it returns."""
        if not self.attempt.trail.record.allowed:
            self.attempt.diverged(what)
        self.attempt.earlier_sends.has_lost_places = True

    def pass_over(self, place: Place) -> None:
        """The framework itself skips what is finished in there, so the replay will not meet it."""
        self.attempt.trail.pass_over(place)

    def match(
        self, label: str, request: Any, next_key: Callable[[], str], place: Place | None = None
    ) -> Spot:
        """For what code starts in any order: the key that this request had, or a free one."""
        return self.attempt.trail.find(self._here(place), label, digest_of(request), next_key)

    @operation
    def match_hinted(
        self,
        label: str,
        request: bytes,
        hint: str | None,
        next_key: Callable[[], str],
        place: Place | None = None,
    ) -> Flow[Spot]:
        """Like `match`, for a request's digest and a hint that tells equal ones apart.

        A record with another hint is given only once it is clear that no sibling comes for it.
        """
        attempt, here = self.attempt, self._here(place)
        borrows = yield from send_gate.may_borrow(attempt, here, request, hint)
        return attempt.trail.find(here, label, request, next_key, hint=hint, borrows=borrows)

    @operation
    def hold(self, spot: Spot) -> Flow[None]:
        """Before something that is not in the record: wait until the record has been met."""
        return send_gate.hold(self.attempt, spot)

    @operation
    def finish(self, place: Place | None = None, label: str = "the run") -> Flow[None]:
        """Before a result counts. Raises `Halt` if code swallowed one, or left its record."""
        return send_gate.settle(self.attempt, place or self.root, label)

    # Records

    def entry(
        self,
        key: str,
        kind: StepKind,
        name: str,
        *,
        request: Any = None,
        inside: str | None = None,
        place: Place | None = None,
    ) -> Entry:
        """The parts of `once`, for work that is no single call."""
        attempt = self.attempt
        while attempt.trail.record.allowed and request and not attempt.is_free_for(key, request):
            key += "+"
        spot = attempt.trail.at(self._here(place), key, label_of(kind, name))
        return Entry(attempt, spot, kind, name, request=request, inside=inside)

    async def once(
        self,
        key: str,
        name: str,
        work: Callable[[], Awaitable[T]],
        codec: Codec[T] | None = None,
        *,
        request: Any = None,
        inside: str | None = None,
        place: Place | None = None,
    ) -> T:
        """Anything else that must not happen again, such as a guardrail's verdict or a hook.

        An exception is not recorded. A replay that no longer asks for it has not diverged.
        """
        entry = self.entry(key, StepKind.NOTE, name, request=request, inside=inside, place=place)
        result: T = await entry.perform.aio(
            _awaiting(work), codec or Codec(), errors=False, beside_pauses=True
        )
        return result

    # Models

    @operation
    def turn(self, entry: Entry) -> Flow[Recorded | None]:
        """The recorded reply. If it is None, ask the model, and `entry.keep` what it says.

        A new reply leads to new calls, so it is not asked for until the record has been met.
        """
        if (found := (yield from entry.recall.flow())) is None:
            yield from send_gate.hold(self.attempt, entry.spot)
            yield from self.afford.flow(beside_pauses=False)
        return found

    @operation
    def afford(self, *, beside_pauses: bool = True) -> Flow[None]:
        """Before a new request to a model: halt if the deadline or the budget forbids it."""
        try:
            if not beside_pauses:
                self.attempt.proceed()
            yield from self.attempt.afford.flow()
        except Halt:
            yield from self._let_requests_end()
            raise

    @scopes.scope
    def in_flight(self) -> Iterator[None]:
        """Around a request, until its reply is kept. A deadline or a budget waits for it."""
        self._requests.add(request := object())
        token = _enclosing.set((*_enclosing.get(), request))
        try:
            yield
        finally:
            self._requests.discard(request)
            self.attempt.trail.bells.ring(_REQUESTS)
            with contextlib.suppress(ValueError):  # a collected coroutine ends in any context
                _enclosing.reset(token)

    async def pulled(self, stream: AsyncIterable[T]) -> AsyncIterator[T]:
        """It is not `in_flight` while its reader has a piece: that may be the one to be stopped."""
        pieces = aiter(stream)
        while True:
            try:
                with self.in_flight():
                    piece = await anext(pieces)
            except StopAsyncIteration:
                return
            yield piece

    @property
    def is_out_of_bounds(self) -> bool:
        """Whether its deadline or its budget has stopped the run."""
        return isinstance(self.attempt.halts.fault, OutOfBounds)

    @property
    def is_asking(self) -> bool:
        """Whether the calling code is part of a request that is `in_flight`."""
        return not self._requests.isdisjoint(_enclosing.get())

    def _let_requests_end(self) -> Flow[None]:
        """They are paid for, and a resume would pay for them again."""
        requests, bells = self._requests, self.attempt.trail.bells
        if not self.is_out_of_bounds:
            return
        requests.difference_update(_enclosing.get())
        # Another thread must not wait: the loop that the requests need may be blocked on it.
        while (
            requests and threading.current_thread() is self._thread and (yield from flow.can_wait())
        ):
            yield from bells.wait(_REQUESTS, lambda: not requests, 1)

    @operation
    def count(self, used: ModelUsage) -> Flow[None]:
        """For a reply that is not recorded, and so is paid for each time that it is asked for."""
        about: dict[str, Any] = {"kind": StepKind.NOTE, "name": f"usage of {used.model}"}
        with contextlib.suppress(LeaseLost):  # an effect that outlives its attempt has to finish
            yield from self.attempt.record.flow(f"usage {uuid.uuid4()}", None, usage=used, **about)

    async def metered(self, ask: Callable[[], Awaitable[T]], usage: Callable[[T], ModelUsage]) -> T:
        """`afford`, `in_flight` and `count`, around a request whose reply is not recorded."""
        await self.afford.aio()
        with self.in_flight():
            reply = await ask()
            await self.count.aio(usage(reply))
        return reply

    @operation
    def briefed(self, request: Sequence[Any], items: Items[Any]) -> Flow[list[Any]]:
        """The items of a new request, with the plan's briefing if the run has been interrupted."""
        return self._briefings.added(request, items)

    @operation
    def speech(
        self,
        request: Sequence[Any],
        items: Items[Any],
        *,
        agent: str | None = None,
        shown: bool = True,
        place: Place | None = None,
    ) -> Flow[Speech[Any]]:
        """Before every new request, an inner agent's too. Send its `request`, `briefed` after that.

        Keep the reply with `said=speech.said(...)`. Readers get it if it is `shown`, and is not
        that of an agent inside a tool.
        """
        return speaking.speech(self.attempt, request, items, self._here(place), agent, shown=shown)

    @operation
    def relays(self, call_id: str) -> Flow[None]:
        """The call's result is what a model of this run has said, and is withheld as that is."""
        return citations.link(self.attempt, [self.attempt.run_id], (call_id,))

    # Tools

    async def call(
        self,
        call: ToolCall,
        run: Callable[[], Awaitable[T]],
        results: Results[T],
        *,
        place: Place | None = None,
    ) -> T:
        """The call's recorded outcome, or else what `run` makes of it, once that is committed."""
        attempt, entry = self.attempt, self._entry_of(call, place)
        inner = entry.spot.inside(call.inside or entry.key, anchored=True)
        inner.call_id, inner.own_call = call.id, call.own_id or call.id
        entry.says = lambda result: speaking.result_of(inner, result, results)

        async def work() -> T:
            call.place, token = inner, calls.current_call.set(call)
            try:
                result = await run()
            except Exception as error:
                if (text := calls.tool_raised(error)) is None:
                    raise
                result = results.refusal(text)
            finally:
                calls.current_call.reset(token)
            if inner.halted or not results.stands(result):
                attempt.trail.cover(inner.name)
                return result
            failed = call.failure is not None or results.is_failure(result)
            if failed:  # the model hears of what the tool did before, in place of the replay
                attempt.trail.excuse(attempt.trail.owed(inner.id))
            return await calls.with_the_truth(attempt, call, result, results, failed=failed)

        around, has_failed = entry.spot.place, True
        if call.is_a_try:
            around.begin_try(inner)
        try:
            async with self.busy(inner):
                done: T = await entry.perform.aio(work, results, place=inner, beside_pauses=True)
            has_failed = results.is_failure(done)
        finally:
            if call.is_a_try:
                around.end_try(inner, failed=has_failed)
        return done

    async def answered(
        self, call: ToolCall, result: T, results: Results[T], *, place: Place | None = None
    ) -> T:
        """For a result that a callback or middleware gave, for an error or in the tool's place.

        Returns it with the effects that the call has had. The replay no longer expects those.
        """
        trail = self.attempt.trail
        trail.enter(self._here(place))
        own = trail.marks.get(call.key)
        trail.excuse(
            [*trail.owed(place_id(call.inside or call.key)), *([own] if own and own.owed else [])]
        )
        return await calls.with_the_truth(self.attempt, call, result, results, failed=True)

    def _entry_of(self, call: ToolCall, place: Place | None) -> Entry:
        about: dict[str, Any] = {"request": call.request, "inside": call.inside, "place": place}
        return self.entry(call.key, StepKind.TOOL, call.name, **about)

    # Pauses

    @operation
    def asked(
        self, key: str, kind: WaitKind, /, *, place: Place | None = None, **shown: Any
    ) -> Flow[Wait]:
        """The wait at `key`, opened if it is new. While it is open, the attempt has to `park`."""
        attempt, tool = self.attempt, shown.get("tool")
        label = label_of(StepKind.TOOL, tool) if tool else label_of(StepKind.WAIT, kind)
        spot = attempt.trail.at(self._here(place), key, label)
        mark = attempt.trail.marks.get(key)
        attempt.trail.meet(key, answered=bool(mark and mark.result))
        return attempt.ask.flow(key, kind, spot=spot, **shown)

    @operation
    def decided(
        self,
        key: str,
        kind: WaitKind,
        /,
        *,
        place: Place | None = None,
        after_siblings: bool = False,
        **shown: Any,
    ) -> Flow[Wait]:
        """A framework's own pause as a wait, once that is no longer open. Until then it parks.

        An approval that has its call's key, or is asked in its place, tells the model of an edit.
        A parked run sends nothing. With `after_siblings`, those get as far as they can first.
        """
        attempt, place = self.attempt, self._here(place)
        wait = yield from self.asked.flow(key, kind, place=place, **shown)
        if wait.status is WaitStatus.OPEN:
            attempt.halts.halt(place)
            try:
                if after_siblings:
                    yield from self.halting.flow(place)
            finally:  # a sibling's halt may come out first, and have this task cancelled
                attempt.park([wait])
        return wait

    @operation
    def approval(
        self, /, tool: str, args: dict[str, Any], *, accepts: Signature | None = None, **shown: Any
    ) -> Flow[Wait]:
        """Inside a tool's call: the framework's approval of it, as a wait that has been decided.

        Until then it halts. Further keywords are shown to the approver.
        """
        key, payload = self._here(None).key("approval"), {"tool": tool, "args": args, **shown}
        return self.decided.flow(
            key, WaitKind.APPROVAL, tool=tool, args=args, payload=payload, accepts=accepts
        )

    def begin(self, place: Place) -> Callable[[], None]:
        """Note work that a sibling's halt waits for, until the returned function is called."""
        self._busy[token := object()] = place

        def end() -> None:
            self._busy.pop(token, None)
            self.attempt.trail.bells.ring(_SIBLINGS)

        return end

    @operation
    def halting(self, place: Place) -> Flow[None]:
        """Call before a `Halt` from `place` reaches a framework that would cancel its siblings.

        They get as far as they can, so that their results are recorded and their questions asked.
        """
        attempt = self.attempt
        attempt.halts.halt(place)
        attempt.trail.bells.ring(_SIBLINGS)

        def is_quiet() -> bool:
            return all(one.halted for one in tuple(self._busy.values()))

        yield from flow.sleep(0)  # for those that were started with it, and have yet to begin
        yield from self._let_requests_end()
        while not is_quiet() and (yield from flow.can_wait()):
            yield from attempt.trail.bells.wait(_SIBLINGS, is_quiet, 1)

    @contextlib.asynccontextmanager
    async def busy(self, place: Place) -> AsyncIterator[None]:
        """`begin` and `halting`, around work that has this place to itself."""
        end = self.begin(place)
        try:
            yield
        except Halt:
            with contextlib.suppress(asyncio.CancelledError):  # a sibling's halt came out first
                await self.halting.aio(place)
            raise
        finally:
            end()


def _awaiting(work: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
    """A lambda that returns a coroutine would be taken for sync work, and given a thread."""

    async def run() -> T:
        return await work()

    return run

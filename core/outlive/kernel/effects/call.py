"""One call of an effect: who makes it, with what, and how its row is found."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from outlive import values
from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.db import Store
from outlive.effects import parameters, return_types, spelling
from outlive.effects.approval_rule import Asked
from outlive.effects.edit_checks import Signature
from outlive.effects.intent import Spelled
from outlive.effects.model import Effect
from outlive.effects.policy import DEFAULT_POLICY, EffectPolicy
from outlive.errors import UnstorableValue, UsageError
from outlive.kernel import earlier_sends
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.current import current_caller, spelling_intent
from outlive.kernel.earlier_sends import Likeness
from outlive.kernel.effects.replay_keys import spot_despite_defaults
from outlive.kernel.halts import inside_effect
from outlive.kernel.marks import Trace, label_of
from outlive.kernel.places import Place, current_place, tool_call_key
from outlive.kernel.trail import Spot
from outlive.runs.model import Caller, StepKind
from outlive.runs.tables import turn_key, turns
from outlive.values import freshness

TOOK_OVER = "took over"
"""The hint of a call whose guard took the place of its tool's."""

being_undone: ContextVar[bytes | None] = ContextVar("outlive_being_undone", default=None)

_UNTYPED = parameters.Arguments({})


class InBody(NamedTuple):
    """For a call in another effect's body. See `inner_sends.py`."""

    effect: bytes
    key: bytes
    """With `effect`, that of its note."""
    intent_key: bytes | None
    """That of the earlier send that it stands for, if that is not its own."""
    met: bytes | None
    """The row which that one came to."""
    stays_failed: bool


@dataclass(frozen=True)
class Call:
    store: Store
    policy: EffectPolicy
    name: str
    args: dict[str, Any]
    injected: Mapping[str, Any]
    caller: Caller
    attempt: Attempt | None
    types: Mapping[str, Any]
    factories: Collection[str]
    """The parameters whose default is made anew for each call."""
    defaults: Mapping[str, Any]
    """Those that are not among `args`, for an approval's function and for an undo."""
    signature: Callable[[], Signature]
    returns: return_types.Returns | None
    expected: bytes | None
    """For its row. A transactional effect, which is never unknown, needs none."""
    spelled: Spelled | None = None
    place: Place | None = None
    spot: Spot | None = None
    request: bytes | None = None
    """Without an intent, what it asks in its tool, node or job, at whichever position."""
    trace: Trace | None = None
    """For its link, unless that has one."""
    approval: bool | timedelta = False
    """What its policy says of this call."""
    approved: bool = False
    is_edited: bool = False
    """Its approver has changed its arguments."""
    undoes: bytes | None = None
    within: bytes | None = dataclasses.field(default_factory=being_undone.get)
    """The effect whose undo makes this call from its body."""
    by: str | None = None
    """Who has asked for an undo."""
    origin: str | None = None
    """Outside a run, if its thread is a fork: the thread that its intent names instead."""
    has_fresh_intent: bool = False
    """Its intent holds a fresh default, so a replay finds its effect by its key."""
    has_taken: bool = False
    """It stands for an earlier send from another place, so a replay does that too."""
    taken: bytes | None = None
    """The key of that one's link, which it needs until it has a link of its own."""
    in_body: InBody | None = None
    is_inner: bool = dataclasses.field(default_factory=inside_effect.get)
    """It is made in another effect's body."""

    def but(self, **changed: Any) -> Self:
        """`dataclasses.replace`, which takes long with so many fields."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changed)
        return twin

    @property
    def intent(self) -> str | None:
        return self.spelled.text if self.spelled else None

    def shares_intent_with(self, other: "Call") -> bool:
        """Also if only one of the two knows the types of its parameters."""
        ours, theirs = self.spelled, other.spelled
        if ours is None or theirs is None:
            return False
        return ours.text == theirs.text or (ours.instant is None and theirs.as_given in ours.others)

    @property
    def key(self) -> str | None:
        """Its place in the run, the same on every replay."""
        return self.spot.key if self.spot else None

    @classmethod
    def of(
        cls,
        store: Store,
        policy: EffectPolicy,
        name: str,
        arguments: Mapping[str, Any],
        injected: Mapping[str, Any],
        caller: Caller | None = None,
    ) -> Self:
        attempt = current_attempt()
        if attempt is not None and not attempt.store.database.is_same(store.database):
            raise UsageError(
                f"{name} is guarded by the ledger at {store.database.location}, but this run is in "
                f"the one at {attempt.store.database.location}. Use one ledger for both."
            )
        if policy._takes_back and being_undone.get() is None:
            _check_is_no_undo(policy, name, arguments)
        caller = caller or current_caller() or Caller(tenant=store.tenant)
        injected = {**injected, **{k: v for k, v in arguments.items() if k in policy.ignore}}
        args = {k: v for k, v in arguments.items() if k not in policy.ignore}
        scoped = Store(store.database, caller.tenant)
        # Slow the first time, so not left for the transaction.
        policy._reconciler(name), policy._undoer(name)
        known = arguments if isinstance(arguments, parameters.Arguments) else _UNTYPED
        typing = known.types, known.factories, known.defaults, known.signature
        quiet, has_undo = policy.span("settle_after") or 0, policy.undo is not None
        expected = None
        if not policy.transactional:
            expected = return_types.expecting(known.returns, quiet, has_undo)
        call = cls(
            scoped, policy, name, args, injected, caller, attempt, *typing, known.returns, expected
        )
        rule, asked = policy.approval_rule, Asked(name, {**known.defaults, **arguments}, caller)
        approval: Any = policy.approval if rule is None else rule.decide(asked)
        return (call.but(approval=approval) if approval else call).with_args(args)

    @property
    def needs_approval(self) -> bool:
        return bool(self.approval) and not self.approved

    def with_args(self, args: dict[str, Any], *, approved: bool = False) -> Self:
        intent = self.policy.parsed_intent
        spelled = None
        if intent is not None:
            origin, caller = self.attempt.row.origin if self.attempt else self.origin, self.caller
            if origin is not None:
                caller = caller.model_copy(update={"thread": origin})
            with spelling_intent():
                spelled = Spelled(intent, args, self.types, self.injected, caller, self.name)
        return self.but(args=args, spelled=spelled, approved=approved)

    def in_line_of(self, origin: str | None) -> Self:
        if origin is None:
            return self
        return self.but(origin=origin).with_args(self.args)

    def with_origin(self) -> Flow[Self]:
        """Outside a run, which would know it."""
        intent, thread = self.policy.parsed_intent, self.caller.thread
        if self.origin or thread is None or intent is None or not intent.reads("run"):
            return self
        key = turn_key(self.caller.tenant, thread)
        turn = yield from self.store.read(lambda tx: tx.get(turns, key=key), single=True)
        return self.in_line_of(turn and turn.origin)

    def placed(self, taken_over: Place | None = None) -> Self:
        """Find its spot in the current place, or in an outer guard's. Needs the caller's task."""
        place = taken_over or (self.attempt.locate() if self.attempt else current_place.get())
        if self.attempt is not None and place is not None:
            for each in place.and_outers():
                each.met_effect = True
            find = self._placed_by_request if self.spelled is None else self._placed_by_intent
            call = find(self.attempt, place)
            if taken_over and call.spot is not None:
                return call.but(spot=dataclasses.replace(call.spot, hint=TOOK_OVER))
            return call
        if self.intent is None:
            raise UsageError(
                f"{self.name} has no intent, and is not called from a tool, node or job of a "
                'durable run. Say what identifies it, as in intent="refund:{order_id}". '
                "Nothing was sent."
            )
        if self.approval:
            raise UsageError(
                f"{self.name} needs an approval, which only a tool, node or job of a durable run "
                "can wait for. Nothing was sent."
            )
        return self.but(place=place)

    def _placed_by_intent(self, attempt: Attempt, place: Place) -> Self:
        assert self.spelled is not None
        label, text = label_of(StepKind.EFFECT, self.name), self.spelled.as_given
        steady = whole = unquote(text)
        for default in self._without_defaults()[1]:
            for written in (str(values.plain(default)), str(default), getattr(default, "hex", "")):
                if isinstance(written, str) and len(written) >= 8:  # or it is there by chance
                    steady = steady.replace(written, "")
        if steady == whole:
            spot = attempt.trail.at(place, place.key("effect", text), label)
            place.taken.add(spot.key)
            return self._placed_at(attempt, spot, steady)
        exact, loose = digest("intent", text), digest("fresh intent", steady)
        spot = spot_despite_defaults(
            attempt, place, self.name, exact, loose, lambda: place.key("effect", text)
        )
        return self.but(has_fresh_intent=True)._placed_at(attempt, spot, steady)

    def _placed_by_request(self, attempt: Attempt, place: Place) -> Self:
        exact, loose = self._request(place.name, self._fixed(self.args)), None
        if self.has_factories:
            steady, defaults = self._without_defaults()
            loose = self._request(place.name, self._fixed(steady)) if defaults else exact
        spot = spot_despite_defaults(
            attempt, place, self.name, exact, loose, lambda: place.position("effect")
        )
        return self.but(request=exact)._placed_at(attempt, spot)

    def _placed_at(self, attempt: Attempt, spot: Spot, steady_intent: str = "") -> Self:
        asked, taken = self._likeness(steady_intent), None
        if (key := attempt.earlier_sends.take(spot, asked)) is not None:
            taken = link_key(attempt, key)
        has_taken = taken is not None or earlier_sends.has_taken(attempt.trail.marks.get(spot.key))
        spot = dataclasses.replace(spot, anywhere=asked.pack(has_taken=has_taken))
        return self.but(place=spot.place, spot=spot, taken=taken, has_taken=has_taken)

    def likeness(self) -> Likeness:
        text = self.spot and self.spot.anywhere
        return Likeness.unpack(text) if text else self._likeness(self.intent or "")

    def _likeness(self, steady_intent: str) -> Likeness:
        intent, forms, named = self.policy.parsed_intent, [self.args], {}
        free = {name for name in self.policy.may_differ if not (intent and intent.reads(name))}
        if free or self.has_factories:
            wholes = self.args, self._without_defaults()[0]
            forms += [{k: v for k, v in args.items() if k not in free} for args in wholes]
        if intent is not None:
            # From equal arguments alone, only other code could have spelled another intent.
            text, reads_more = digest(steady_intent), any(map(intent.reads, self.injected))
            named = {"wording": intent.wording if reads_more else text, "intent": text}
        return Likeness.of(*(self._request("", args) for args in forms), **named)

    @property
    def has_factories(self) -> bool:
        try:
            return bool(self.factories) or any(map(freshness.has_factories, self.args.values()))
        except RecursionError:
            self.pack()  # its error names the argument
            raise

    def _without_defaults(self) -> tuple[dict[str, Any], list[Any]]:
        """The arguments with their fresh defaults blanked, and those defaults."""
        found: list[Any] = []
        if not self.has_factories:
            return self.args, found
        blank = freshness.without_defaults
        steady = {k: blank(v, found, self._made(k)) for k, v in self.args.items()}
        return steady, found

    def _made(self, name: str) -> bool | None:
        return False if name in self.factories else None

    def _fixed(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in args.items() if name not in self.policy.may_differ}

    def _request(self, place: str, args: dict[str, Any]) -> bytes:
        try:
            text = values.canonical(args)
        except UnstorableValue:
            self.pack()  # its error names the argument
            raise
        # A guard that gives way to the tool's own asks the same as that one, a position earlier.
        gives_way = self.policy is DEFAULT_POLICY
        return digest("request", place, self.name, gives_way, text)

    @property
    def intent_key(self) -> bytes:
        if self.in_body is not None and self.in_body.intent_key is not None:
            return self.in_body.intent_key
        if self.intent is None:
            return digest("placed", self.caller.tenant, self.caller.id, self.key)
        return digest("intent", self.caller.tenant, self.intent)

    @property
    def instant(self) -> bytes | None:
        text = self.spelled and self.spelled.instant
        return digest("instant", self.caller.tenant, text) if text else None

    @property
    def tool_call(self) -> bytes | None:
        call_id = self.place and self.place.call_id
        return tool_call_key(self.caller, call_id) if call_id and self.caller.thread else None

    @property
    def link_key(self) -> bytes | None:
        """The row that remembers which effect this call met, if anything can ask later."""
        if self.attempt is not None:
            return link_key(self.attempt, self.key or self.intent_key.hex())
        tool_call = self.tool_call
        return tool_call and digest("call", tool_call.hex(), self.intent_key.hex())

    @property
    def may_be_replayed(self) -> bool:
        attempt = self.attempt
        return attempt is not None and (attempt.number > 1 or self.key in attempt.trail.marks)

    def pack(self) -> bytes:
        call: dict[str, Any] = {"intent": self.intent, "args": self.args}
        if self.defaults:
            call["defaults"] = dict(self.defaults)
        return self.store.pack(call, f"The call of {self.name}")

    def restored(self, packed: bytes) -> Self:
        """The call as `pack` gave it, whatever a body has done to its arguments since."""
        args = self.store.unpack(packed, strict=False)["args"]
        for name, value in self.args.items():
            with contextlib.suppress(UnstorableValue):
                if values.canonical(value) == values.canonical(args[name]):
                    args[name] = value
        return self.but(args=args)

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """The arguments in which this call may not differ from an earlier one, but does."""
        # An approval covers exactly what was shown, so there nothing may differ.
        free = (
            self.policy.ignore if self.approved else {*self.policy.may_differ, *self.policy.ignore}
        )
        return sorted(
            name
            for name in {*self.args, *stored}
            if name not in free and not self.agrees(name, self.args.get(name), stored.get(name))
        )

    def agrees(self, name: str, new: Any, old: Any) -> bool:
        """Whether two values of a parameter differ at most in spelling and in fresh defaults."""
        if values.canonical(new) == values.canonical(old):
            return True
        kind = self.types.get(name, Any)
        new, old = (spelling.normal(parameters.read(value, kind)) for value in (new, old))
        return freshness.same_but_for_defaults(old, new, self._made(name))

    def as_before(self, args: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        """`args` with the fresh defaults that they had when they were shown or first sent."""
        kept = dict(args)
        for name, new in args.items():
            if name in earlier and (name in self.factories or freshness.has_factories(new)):
                old = earlier[name]
                if values.canonical(new) != values.canonical(old) and self.agrees(name, new, old):
                    kept[name] = old if type(old) is type(new) else _as(type(new), old, new)
        return kept


def _check_is_no_undo(policy: EffectPolicy, name: str, arguments: Mapping[str, Any]) -> None:
    if any(isinstance(x, Effect) and x.name in policy._takes_back for x in arguments.values()):
        raise UsageError(
            f"{name} is that effect's undo, and was not sent: Outlive would not know that the "
            "effect is undone, and could send it again. Call ledger.effects.undo(effect)."
        )


def link_key(attempt: Attempt, key: str) -> bytes:
    return digest("call", attempt.key.hex(), key)


def _as(kind: type, old: Any, otherwise: Any) -> Any:
    read = parameters.read(old, kind)
    return read if values.canonical(read) == values.canonical(old) else otherwise

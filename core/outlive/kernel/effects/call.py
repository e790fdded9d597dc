"""One call of an effect: who makes it, with what, and how its row is found."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from outlive import values
from outlive.base.names import digest
from outlive.db import Store
from outlive.effects.policy import DEFAULT_POLICY, EffectPolicy
from outlive.errors import UnstorableValue, UsageError
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.current import current_caller
from outlive.kernel.marks import Trace, label_of
from outlive.kernel.places import Place, current_place
from outlive.kernel.trail import Spot
from outlive.runs.model import Caller, StepKind

TOOK_OVER = "took over"
"""The hint of a call whose guard took the place of its tool's."""


@dataclass(frozen=True)
class Call:
    store: Store
    policy: EffectPolicy
    name: str
    args: dict[str, Any]
    injected: Mapping[str, Any]
    caller: Caller
    attempt: Attempt | None
    intent: str | None
    place: Place | None = None
    spot: Spot | None = None
    request: bytes | None = None
    """Without an intent, what it asks in its tool, node or job, at whichever position."""
    trace: Trace | None = None
    """For its link, unless that has one."""
    approved: bool = False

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
    ) -> Self:
        attempt = current_attempt()
        if attempt is not None and not attempt.store.database.is_same(store.database):
            raise UsageError(
                f"{name} is guarded by the ledger at {store.database.location}, but this run is in "
                f"the one at {attempt.store.database.location}. Use one ledger for both."
            )
        caller = current_caller() or Caller(tenant=store.tenant)
        injected = {**injected, **{k: v for k, v in arguments.items() if k in policy.ignore}}
        args = {k: v for k, v in arguments.items() if k not in policy.ignore}
        scoped = Store(store.database, caller.tenant)
        return cls(scoped, policy, name, args, injected, caller, attempt, None).with_args(args)

    def with_args(self, args: dict[str, Any], *, approved: bool = False) -> Self:
        intent = self.policy.parsed_intent
        scope = {**args, **self.injected}
        text = None if intent is None else intent.render(scope, self.caller, self.name)
        return dataclasses.replace(self, args=args, intent=text, approved=approved)

    def placed(self, taken_over: Place | None = None) -> Self:
        """Find its spot in the current place, or in an outer guard's. Needs the caller's task."""
        place = taken_over or (self.attempt.locate() if self.attempt else current_place.get())
        if self.attempt is not None and place is not None:
            trail, label = self.attempt.trail, label_of(StepKind.EFFECT, self.name)
            for each in place.and_outers():
                each.met_effect = True
            if self.intent is not None:
                spot, request = trail.at(place, place.key("effect", self.intent), label), None
            else:
                attempt, request = self.attempt, self._request_in(place)
                spot = trail.find(
                    place,
                    label,
                    request,
                    lambda: place.position("effect"),
                    fits=lambda key: attempt.is_free_for(key, ["effect", self.name]),
                )
            spot = dataclasses.replace(spot, hint=TOOK_OVER) if taken_over else spot
            return dataclasses.replace(self, place=place, spot=spot, request=request)
        if self.intent is None:
            raise UsageError(
                f"{self.name} has no intent, and is not called from a tool, node or job of a "
                'durable run. Say what identifies it, as in intent="refund:{order_id}". '
                "Nothing was sent."
            )
        if self.policy.approval:
            raise UsageError(
                f"{self.name} needs an approval, which only a tool, node or job of a durable run "
                "can wait for. Nothing was sent."
            )
        return dataclasses.replace(self, place=place)

    def _request_in(self, place: Place) -> bytes:
        try:
            fixed = values.canonical(
                {k: v for k, v in self.args.items() if k not in self.policy.may_differ}
            )
        except UnstorableValue:
            self.pack()  # its error names the argument
            raise
        # A guard that gives way to the tool's own asks the same as that one, a position earlier.
        gives_way = self.policy is DEFAULT_POLICY
        return digest("request", place.name, self.name, gives_way, fixed)

    @property
    def intent_key(self) -> bytes:
        if self.intent is None:
            return digest("placed", self.caller.tenant, self.caller.id, self.key)
        return digest("intent", self.caller.tenant, self.intent)

    @property
    def tool_call(self) -> bytes | None:
        call_id = self.place and self.place.call_id
        return tool_call_key(self.caller, call_id) if call_id and self.caller.thread else None

    @property
    def link_key(self) -> bytes | None:
        """The row that remembers which effect this call met, if anything can ask later."""
        if self.attempt is not None:
            return digest("call", self.attempt.key.hex(), self.key or self.intent_key.hex())
        tool_call = self.tool_call
        return tool_call and digest("call", tool_call.hex(), self.intent_key.hex())

    def pack(self) -> bytes:
        return self.store.pack(
            {"intent": self.intent, "args": self.args}, f"The call of {self.name}"
        )

    def restored(self, packed: bytes) -> Self:
        """The call as `pack` gave it, whatever a body has done to its arguments since."""
        args = self.store.unpack(packed, strict=False)["args"]
        for name, value in self.args.items():
            with contextlib.suppress(UnstorableValue):
                if values.canonical(value) == values.canonical(args[name]):
                    args[name] = value
        return dataclasses.replace(self, args=args)

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """The arguments in which this call may not differ from an earlier one, but does."""
        # An approval covers exactly what was shown, so there nothing may differ.
        free = (
            self.policy.ignore if self.approved else {*self.policy.may_differ, *self.policy.ignore}
        )
        return sorted(
            name
            for name in {*self.args, *stored}
            if name not in free
            and values.canonical(self.args.get(name)) != values.canonical(stored.get(name))
        )


def tool_call_key(caller: Caller, call_id: str) -> bytes:
    return digest("tool call", caller.tenant, caller.thread, caller.user, call_id)

"""A body that another call runs again does not repeat what it has sent. See `effects/inner.py`.

A call's own replay goes by its run's record. Another call has other keys, and maybe no run, so its
sends are matched with the noted ones by what they ask.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outlive.base import flow
from outlive.base.flow import Flow
from outlive.base.names import digest, new_id
from outlive.db import Row, Tx
from outlive.effects.inner import Kind, Noted
from outlive.effects.tables import effects, inner_sends
from outlive.errors import UsageError
from outlive.kernel import trail
from outlive.kernel.earlier_sends import Likeness
from outlive.kernel.effects.call import Call, InBody

_POLL = 0.05


class Asking(NamedTuple):
    kind: Kind
    label: str
    group: str
    """Two of one group may be one send, of which something varies."""
    likeness: Likeness
    target: bytes
    """What it would be known by if it were new."""
    run_id: str | None = None
    """Of a run, if Outlive has made it."""
    is_named: bool = False
    """The program has said which action it is, so that others of its group raise no doubt."""
    binds: bool = True
    """Unless it is named, it may be another way to do what a send of any group has done."""
    gives_way: bool = False
    """A tool's default guard, which leaves no row if the tool has one of its own."""


class InnerSends:
    """Those of one execution of an effect's body."""

    def __init__(self, call: Call, effect: Row, noted: Sequence[Noted]) -> None:
        self.store, self.effect = call.store, effect
        self.is_transactional = call.policy.transactional
        is_placed = call.attempt is not None and call.key is not None
        self.caller = call.link_key if is_placed and call.link_key else digest(new_id())
        self.met: set[bytes] = set()
        """The targets of the sends that this execution has come to."""
        ours = [one for one in noted if one.note.caller == self.caller]
        theirs = [one.note for one in noted if one.note.caller != self.caller]
        is_stale = bool(ours and theirs) and ours[0].note.at < theirs[-1].at
        self.era = f"after {theirs[-1].key.hex()}" if is_stale else None
        """If another call has run the body in between, this one's record of it is out of date."""
        self._own = {x.note.key: x for x in ours if not is_stale or x.note.at > theirs[-1].at}
        self._unmet: dict[bytes, dict[bytes, Noted]] = defaultdict(dict)
        """By group and target, what other calls have sent and this one has not come to."""
        self._stood_for: dict[bytes, Noted] = {}
        """By the target that it would have had, the earlier send that a call has been taken for."""
        self._lock = threading.Lock()
        met = {one.note.target for one in self._own.values()}
        self._firsts: dict[bytes, Noted] = {}
        """By target. A later call's note of it adds nothing, unless that call has sent it anew."""
        for one in noted:
            first = self._firsts.setdefault(one.note.target, one)
            if one.has_happened and not first.has_happened:
                self._firsts[one.note.target] = one
        # One that was undone comes last, since another may have been sent in its place.
        for target, one in sorted(self._firsts.items(), key=lambda item: item[1].is_undone):
            if target not in met:
                self._unmet[one.note.name][target] = one

    def find(self, key: str | None, asking: Asking) -> "InnerSend":
        """`key` is that of its spot, if it has one."""
        own_key = digest(self.caller.hex(), key or new_id())
        with self._lock:
            own = self._own.get(own_key)
            is_noted = own is not None and _fits(own, asking)
            earlier = own if is_noted else self._stood_for.get(asking.target) or self._take(asking)
            if earlier is not None:
                self._stood_for[asking.target] = earlier
        send = InnerSend(self, own_key, asking, earlier, is_noted)
        self.met.add(send.target)
        return send

    def _take(self, asking: Asking) -> Noted | None:
        unmet = self._unmet[_name_of(asking.kind, asking.group)]
        found = unmet.get(asking.target)
        # A run with an id of the program's is that run, and no other.
        if found is None and (asking.kind is not Kind.RUN or asking.run_id):
            found = next((one for one in unmet.values() if _may_stand_for(one, asking)), None)
        if found is None:
            return None
        del unmet[found.note.target]
        if found.is_undone and not self.has_acted_on(found):  # it is sent anew, and has no rivals
            own = {"target": asking.target, "run_id": asking.run_id, "met": None}
            return Noted(found.note._replace(**own))
        return found

    def has_a_rival(self, asking: Asking) -> bool:
        """Whether something that has happened, and has not been met, may be this very send."""
        with self._lock:
            unmet = self._unmet[_name_of(asking.kind, asking.group)].values()
            if any(x.has_happened and (not asking.is_named or _fits(x, asking)) for x in unmet):
                return True
            groups = self._unmet.values() if asking.binds and not asking.is_named else ()
            return any(x.has_happened and x.note.binds for one in groups for x in one.values())

    def has_acted_on(self, earlier: Noted) -> bool:
        """Whether the body sent something else after this had failed, as a fallback would."""
        later = self.since(earlier.failed_at) if earlier.failed_at is not None else ()
        return any(note.target != earlier.note.target for note in later)

    def stays_failed(self, target: bytes) -> bool:
        return target in self._firsts and self.has_acted_on(self._firsts[target])

    def since(self, moment: float) -> Iterator[Row]:
        """The notes of what has happened after that time."""
        return (x.note for x in self._firsts.values() if (x.happened_at or -math.inf) >= moment)


@dataclass
class InnerSend:
    body: InnerSends
    key: bytes
    asking: Asking
    earlier: Noted | None
    """The send that it stands for."""
    is_noted: bool = False

    @property
    def target(self) -> bytes:
        return bytes(self.earlier.note.target) if self.earlier else self.asking.target

    @property
    def stays_failed(self) -> bool:
        return self.earlier is not None and self.body.has_acted_on(self.earlier)

    def for_an_effect(self) -> InBody:
        other = None if self.target == self.asking.target else self.target
        met = self.earlier.note.met if self.earlier and (other or not self.is_noted) else None
        return InBody(self.body.effect.key, self.key, other, met, self.stays_failed)

    def note(self) -> Flow[None]:
        """Call before it is sent. Concurrent sends come in any order, so a rival gets some time."""
        if self.is_noted:
            return
        body, asking, until = self.body, self.asking, time.monotonic() + trail.PATIENCE
        if body.is_transactional:
            raise UsageError(
                f"{asking.label} was not sent: {body.effect.name} is transactional, and a rollback "
                "would not take that back. Send it once the effect has returned."
            )
        if (
            self.earlier
            and self.earlier.has_no_error
            and self.stays_failed
            and not asking.gives_way
        ):
            raise UsageError(
                f"{asking.label} was not sent: it did not go through in an earlier try of "
                f"{body.effect.name}, which then sent something else. Settle that effect by hand."
            )
        while self.earlier is None and body.has_a_rival(asking):
            if time.monotonic() > until or not (yield from flow.can_wait()):
                raise UsageError(
                    f"{asking.label} was not sent, since it may be a repeat: an earlier try of "
                    f"{body.effect.name} has sent something else in its place. Make what it sends "
                    "follow from its arguments, or check what was done and settle the effect."
                )
            yield from flow.sleep(_POLL)
        yield from body.store.write(self._insert)
        self.is_noted = True

    def _insert(self, tx: Tx) -> None:
        effect, asking, earlier = self.body.effect, self.asking, self.earlier
        now = tx.get(effects, key=effect.key, lock=True)
        if now is not None and now.attempt != effect.attempt:  # that one has read the notes
            raise UsageError(
                f"{asking.label} was not sent: it comes from a try of {effect.name} that is over, "
                "and a later one has begun. Have the body wait for all the tasks that it starts."
            )
        tx.insert(
            inner_sends,
            "update",
            effect=effect.key,
            key=self.key,
            caller=self.body.caller,
            kind=asking.kind,
            name=_name_of(asking.kind, asking.group),
            likeness=asking.likeness.pack(),
            target=self.target,
            binds=asking.binds and not asking.is_named,
            met=earlier and earlier.note.met,
            run_id=earlier.note.run_id if earlier else asking.run_id,
            at=tx.now,
        )


def _name_of(kind: Kind, group: str) -> bytes:
    return digest(kind, group)


def _fits(earlier: Noted, asking: Asking) -> bool:
    return asking.likeness.fits(Likeness.unpack(earlier.note.likeness))


def _may_stand_for(earlier: Noted, asking: Asking) -> bool:
    has_its_id = asking.kind is not Kind.RUN or earlier.note.run_id is not None
    is_usable = earlier.is_undone or (has_its_id and not earlier.is_broken_off)
    return is_usable and _fits(earlier, asking)

"""A body that another call runs again does not repeat what it has sent. See `effects/inner.py`.

A call's own replay goes by its run's record. Another call has other keys, and maybe no run, so its
sends are matched with the noted ones by what they ask.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outlive.base import flow
from outlive.base.flow import Flow
from outlive.base.names import digest, new_id
from outlive.db import Row
from outlive.effects.inner import Fate, Kind, Noted
from outlive.effects.tables import inner_sends
from outlive.errors import UsageError
from outlive.kernel import trail
from outlive.kernel.earlier_sends import Likeness
from outlive.kernel.effects.call import Call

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


class _Earlier(NamedTuple):
    note: Row
    fate: Fate
    likeness: Likeness


class InnerSends:
    """Those of one execution of an effect's body."""

    def __init__(self, call: Call, effect: Row, notes: Sequence[Noted]) -> None:
        self.store, self.effect = call.store, effect
        is_placed = call.attempt is not None and call.key is not None
        self.caller = call.link_key if is_placed and call.link_key else digest(new_id())
        self._own = {note.key: note for note, _ in notes if note.caller == self.caller}
        self._unmet: dict[bytes, dict[bytes, _Earlier]] = defaultdict(dict)
        """By group and target, what other calls have sent and this one has not come to."""
        self._taken: dict[bytes, Row] = {}
        """By the target that it would have had, the note that a send has been taken for."""
        self._lock = threading.Lock()
        met = {note.target for note in self._own.values()}
        for note, fate in notes:
            if note.target not in met:
                earlier = _Earlier(note, fate, Likeness.unpack(note.likeness))
                self._unmet[note.name][note.target] = earlier

    def find(self, key: str | None, asking: Asking) -> "InnerSend":
        """`key` is that of its spot, if it has one."""
        own_key = digest(self.caller.hex(), key or new_id())
        with self._lock:
            own = self._own.get(own_key)
            if own is not None and asking.likeness.fits(Likeness.unpack(own.likeness)):
                self._taken[asking.target] = own
                return InnerSend(self, own_key, asking, own, is_noted=True)
            if (note := self._taken.get(asking.target) or self._take(asking)) is not None:
                self._taken[asking.target] = note
                return InnerSend(self, own_key, asking, note)
        return InnerSend(self, own_key, asking, None)

    def _take(self, asking: Asking) -> Row | None:
        unmet = self._unmet[_name_of(asking)]
        found = unmet.get(asking.target)
        # A run with an id of the program's is that run, and no other.
        if found is None and (asking.kind is not Kind.RUN or asking.run_id):
            found = next((one for one in unmet.values() if _may_stand_for(one, asking)), None)
        if found is None:
            return None
        del unmet[found.note.target]
        return found.note._replace(**_known_by(asking)) if found.fate is Fate.GONE else found.note

    def has_a_rival(self, asking: Asking) -> bool:
        """Whether something that has happened, and has not been met, may be this very send."""
        with self._lock:
            return any(
                one.fate.has_happened
                and (not asking.is_named or asking.likeness.fits(one.likeness))
                for one in self._unmet[_name_of(asking)].values()
            )


@dataclass
class InnerSend:
    body: InnerSends
    key: bytes
    asking: Asking
    earlier: Row | None
    """The note of the send that it stands for."""
    is_noted: bool = False

    @property
    def target(self) -> bytes:
        return bytes(self.earlier.target) if self.earlier else self.asking.target

    def note(self) -> Flow[None]:
        """Call before it is sent. Concurrent sends come in any order, so a rival gets some time."""
        if self.is_noted:
            return
        body, asking, until = self.body, self.asking, time.monotonic() + trail.PATIENCE
        while self.earlier is None and body.has_a_rival(asking):
            if time.monotonic() > until or not (yield from flow.can_wait()):
                raise UsageError(
                    f"{asking.label} was not sent, since it may be a repeat: an earlier try of "
                    f"{body.effect.name} has sent one with other input or another id. Make both "
                    "from the effect's arguments, or check what was done and settle the effect."
                )
            yield from flow.sleep(_POLL)
        columns = _known_by(self.earlier or asking) | {
            "effect": body.effect.key,
            "key": self.key,
            "caller": body.caller,
            "kind": asking.kind,
            "name": _name_of(asking),
            "likeness": asking.likeness.pack(),
        }
        yield from body.store.write(
            lambda tx: tx.insert(inner_sends, "update", at=tx.now, **columns)
        )
        self.is_noted = True


def _name_of(asking: Asking) -> bytes:
    return digest(asking.kind, asking.group)


def _known_by(send: Asking | Row) -> dict[str, object]:
    return {"target": send.target, "run_id": send.run_id}


def _may_stand_for(earlier: _Earlier, asking: Asking) -> bool:
    has_its_id = asking.kind is not Kind.RUN or earlier.note.run_id is not None
    is_usable = earlier.fate is Fate.GONE or (has_its_id and earlier.fate is not Fate.BROKEN_OFF)
    return is_usable and asking.likeness.fits(earlier.likeness)

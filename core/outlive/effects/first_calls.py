"""The call in which an effect's body first sent something of its own: an effect, a run or a signal.

Whoever runs that body again goes by this call's name, and so comes to the same sends.
"""

import json
from typing import NamedTuple, Self

from outlive.db import Row, Tx
from outlive.effects.model import EffectState
from outlive.runs.tables import run_key, runs

REMOVED = ""
"""In a tombstone: its body has sent something, and nothing says any more what."""


class FirstCall(NamedTuple):
    """Outside a run, the effect's key for the service stands for both parts."""

    run_id: str
    key: str

    @classmethod
    def of(cls, effect: Row) -> Self | None:
        return cls(*json.loads(effect.first_call)) if effect.first_call else None

    def pack(self) -> str:
        return json.dumps(self)


def is_partly_done(tx: Tx, effect: Row) -> bool:
    if effect.first_call is None or effect.state == EffectState.COMPLETED:
        return False
    first = FirstCall.of(effect)
    run = first and tx.get(runs, key=run_key(effect.tenant, first.run_id))
    return not (run and run.undo)

"""Ledgers with one safeguard taken out, to show that the suite notices. Pass one as `setup`."""

import dataclasses
import secrets
import time
from typing import Any
from unittest.mock import patch

from outlive import values
from outlive.base.names import digest
from outlive.db import Row, Tx, backend
from outlive.effects import states
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects import guard, outcomes, sending
from outlive.kernel.effects.call import Call
from outlive.kernel.program import Program
from outlive.kernel.trail import Trail
from outlive.retention import tombstones
from outlive.runs import journal
from outlive.runs.api import Following
from outlive.runs.tables import runs
from outlive.waits import signals
from outlive.waits.asking import Question


def _replace(owner: object, name: str, new: object) -> None:
    """For the rest of the process. It fails if the name has gone."""
    patch.object(owner, name, new).start()


def no_commit_before_the_effect() -> None:
    """An effect's start is committed only with its result."""

    def start(self: Any) -> Any:
        return sending.transact(self._call, self._call.pack(), self._body)

    _replace(guard._Guard, "_start", start)


def no_fencing() -> None:
    """A write is taken from whoever once owned the run."""
    numbering = runs.update().values(last_seq=runs.c.last_seq + 1)

    def note(tx: Tx, run: bytes, kind: Any, name: str, **entry: Any) -> None:
        tx.execute(numbering.where(runs.c.key == run))
        numbered = tx.get(runs, key=run)
        entry = {field: value for field, value in entry.items() if field not in ("claim", "check")}
        journal.add(tx, run, numbered, kind, name, **{"detail": None, **entry})

    _replace(journal, "note", note)
    _replace(Attempt, "_keep_lease", lambda self, tx, locked: None)


def unknown_is_retryable() -> None:
    """An effect that did not report back is taken not to have happened."""

    def doubt(tx: Tx, row: Row, why: str, **columns: Any) -> Row:
        return states.move(tx, row, EffectState.RETRYABLE, why, **columns)

    _replace(states, "doubt", doubt)


def doubt_is_forgotten() -> None:
    """A resend's "not applied" is believed, though an earlier attempt may have been applied."""
    record = outcomes.record

    def forget(tx: Tx, call: Call, started: Row, *outcome: Any) -> Row:
        tx.update(effects, {"key": started.key}, doubt=False)
        return record(tx, call, started, *outcome)

    _replace(outcomes, "record", forget)


def key_from_all_arguments() -> None:
    """An effect is identified by everything that the model wrote."""
    key = property(lambda call: digest("arguments", call.name, values.canonical(call.args)))
    _replace(Call, "intent_key", key)


def lost_reply_is_a_rollback() -> None:
    """A commit that PostgreSQL did not confirm is made again."""
    from outlive.db.postgres import Postgres

    transact = Postgres._transact

    def forget(self: Postgres, engine: Any, op: Any, doubt: Any, *connection: Any) -> Any:
        return transact(self, engine, op, [], *connection)

    _replace(Postgres, "_transact", forget)


def each_process_has_its_own_clock() -> None:
    """A lease is judged by the clock of whoever looks at it."""
    _replace(Tx, "now", property(lambda tx: time.time()))


def approval_usable_twice() -> None:
    """An approval stands for its tool for the rest of the run."""

    def id_in(question: Question, run: bytes) -> str:
        return digest("wait", run.hex(), question.tool).hex()[:32]

    _replace(Question, "id_in", id_in)


def any_signal_wakes() -> None:
    """A wait takes the first signal of its name, however old or used."""
    first_after = signals.first_after
    _replace(signals, "first_after", lambda tx, tenant, event, _: first_after(tx, tenant, event, 0))


def signals_are_not_kept() -> None:
    """A signal reaches only the waits that are open when it is sent."""
    _replace(signals, "first_after", lambda *_: None)


def timers_begin_anew() -> None:
    """A replay does not find the wait that it opened before."""
    _replace(Question, "id_in", lambda question, run: secrets.token_hex(16))


def streams_start_afresh() -> None:
    """A streamed attempt does not look at the run's record, so that it has all events to show."""
    begin = Attempt.__init__

    def forget(self: Attempt, store: Any, claim: Any, **kwargs: Any) -> None:
        begin(self, store, claim, **kwargs)
        if self.emit is not None:
            self.trail = Trail(dataclasses.replace(claim, journal=(), links=()))
            _replace(self, "recorded", lambda key, **_: None)

    _replace(Attempt, "__init__", forget)


def followers_leave_early() -> None:
    """Having caught up with a run is taken for its end."""
    read = Following._read
    _replace(Following, "_read", lambda self, tx: (*read(self, tx)[:2], True))


def no_tombstone_for_an_effect() -> None:
    """A removed effect is deleted outright."""
    bury = tombstones.bury_effect

    def delete(tx: Tx, effect: Row) -> None:
        bury(tx, effect)
        tx.delete(effects, key=effect.key)

    _replace(tombstones, "bury_effect", delete)


def no_tombstone_for_a_run() -> None:
    """A removed run is deleted outright."""
    bury = tombstones.bury_run

    def delete(tx: Tx, run: Row) -> None:
        bury(tx, run)
        tx.delete(runs, key=run.key)

    _replace(tombstones, "bury_run", delete)


def any_version_is_served() -> None:
    """A run is continued by whatever code has its agent's name."""
    _replace(Program, "serves", lambda self, run: run.agent == self.name)


def any_build_may_write() -> None:
    """The oldest build that the database admits is not heeded."""
    _replace(backend, "BUILD", float("inf"))

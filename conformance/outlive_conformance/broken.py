"""Ledgers with one safeguard taken out, to show that the suite notices. Pass one as `setup`."""

import time
from typing import Any
from unittest.mock import patch

from outlive import values
from outlive.db import Row, Tx
from outlive.effects import guard, outcomes, sending, states
from outlive.effects.call import Call
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.names import digest
from outlive.runs import journal
from outlive.runs.attempt import Attempt
from outlive.runs.tables import runs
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

    def note(tx: Tx, run: bytes, kind: Any, name: str, claim: Any = None, **entry: Any) -> Row:
        tx.execute(numbering.where(runs.c.key == run))
        numbered = tx.get(runs, key=run)
        journal.add(tx, run, numbered, kind, name, **{"detail": None, **entry})
        return numbered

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

    def forget(tx: Tx, call: Call, started: Row, outcome: outcomes.Outcome) -> Row:
        tx.update(effects, {"key": started.key}, doubt=False)
        return record(tx, call, started, outcome)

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

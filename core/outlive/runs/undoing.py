"""Asking for an undo. It is a run of its own, so it survives, waits and shows as any run does."""

import itertools
from typing import Any

from outlive.db import Row, Tx
from outlive.runs.creating import Request, create_alone
from outlive.runs.model import ENDED
from outlive.runs.tables import run_key, runs

AGENT = "outlive.undo"
"""Its version is the name of the agent, or of the effect, whose workers have the functions."""


def ask_for_run(tx: Tx, run: Row, by: str) -> Row:
    """For an ended run, which can then no longer be retried. Returns that run as it is now."""
    undo = ask(tx, run, run.agent, {"run": run.key.hex(), "by": by}, heard=run.heard)
    return tx.change(runs, run, undo=undo.key)


def ask(tx: Tx, subject: Row, served_with: str, what: dict[str, str], **inherited: Any) -> Row:
    """The open undo of a run or an effect whose row is locked, or else a new one."""
    for number in itertools.count(1):
        id = f"undo-{subject.key.hex()[:24]}-{number}"
        if (earlier := tx.get(runs, key=run_key(subject.tenant, id))) is None:
            break
        if earlier.status not in ENDED:
            return earlier
    about = subject.tenant, id, AGENT, served_with, subject.user_id, what
    return create_alone(tx, Request.of_job(*about, **inherited))


def of_lone_effect(name: str, undoer: bytes | None) -> str:
    """The version for an effect that no run sent, which only a worker with its `undo` serves."""
    return name if undoer is None else f"{name} {undoer.hex()}"

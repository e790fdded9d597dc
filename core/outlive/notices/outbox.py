"""A notice is a queued run of its handler, committed with the change that it tells of."""

import json
from typing import Any

from outlive.base.names import new_id
from outlive.db import Row, Tx
from outlive.notices import handlers
from outlive.notices.handlers import NoticeKind
from outlive.runs.new_rows import Request, create_alone, traceparent_of
from outlive.runs.tables import runs
from outlive.waits.model import WaitKind, WaitStatus


def wait_changed(tx: Tx, wait: Row) -> None:
    if tx.handlers is not None and wait.kind != WaitKind.TIMER:
        kind = NoticeKind.WAIT_OPENED if wait.status == WaitStatus.OPEN else NoticeKind.WAIT_CLOSED
        run = tx.get(runs, key=wait.run)
        _post(tx, kind, run, run, status=str(wait.status), wait=wait.id)


def effect_unknown(tx: Tx, effect: Row) -> None:
    if tx.handlers is not None:
        run = effect.run and tx.get(runs, key=effect.run)
        about = {"status": str(effect.state), "effect": effect.key.hex()}
        _post(tx, NoticeKind.EFFECT_UNKNOWN, effect, run, **about)


def run_ended(tx: Tx, run: Row) -> None:
    if tx.handlers is not None and run.agent not in _heard(run):
        _post(tx, NoticeKind.RUN_ENDED, run, run, status=str(run.status))


def _heard(run: Row | None) -> list[str]:
    return json.loads(run.heard) if run and run.heard else []


def _post(tx: Tx, kind: NoticeKind, subject: Row, run: Row | None, **about: Any) -> None:
    """It holds ids alone. It has its subject's user, so that erasure finds it."""
    heard = _heard(run)
    notice = {"kind": str(kind), "run": (run and run.id) or None, "at": tx.now, **about}
    versions = {
        handler.name: handler.version
        for handler in handlers.parse(tx.handlers)
        if kind in handler.kinds and handler.tenant in (None, subject.tenant)
        # Told of what it has caused itself, a handler would never come to rest.
        if handler.name not in heard
    }
    for name, version in versions.items():
        job = subject.tenant, f"{kind}-{new_id()}", name, version, subject.user_id, notice
        links: dict[str, Any] = {"heard": json.dumps([*heard, name]), "about": run and run.key}
        create_alone(tx, Request.of_job(*job, traceparent_of(tx, links["about"]), **links))

"""For unit tests of guarded tools: a throwaway database and a stand-in run."""

import contextlib
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypedDict

from outlive.base import flow
from outlive.base.flow import Flow, operation
from outlive.base.names import MAX_TENANT, check_name, check_optional_name, new_id
from outlive.db import Store, Tx
from outlive.db.cipher import Encryption
from outlive.db.database import Database
from outlive.db.location import SqliteFile
from outlive.errors import UsageError
from outlive.kernel.attempt import Attempt
from outlive.kernel.current import CurrentRun
from outlive.kernel.places import Place, current_place
from outlive.runs import claims
from outlive.runs.acceptance import OnWaiting, accept
from outlive.runs.claims import Claim
from outlive.runs.new_rows import Request
from outlive.runs.terms import NO_TERMS
from outlive.waits.api import Waits
from outlive.waits.model import Wait, WaitKind, WaitStatus

_FOR_EVER = 1e9


class StandInSettings(TypedDict, total=False):
    """The settings of `ledger.testing(...)`, for unit tests of effects and tools.

    The test gets an empty throwaway database and a stand-in run, so it touches no real ledger and
    replays nothing. The pytest fixture `outlive_run` does the same for every ledger that exists,
    and takes these settings from a marker:

    ```python
    def test_refund():
        with ledger.testing(user="ann"):
            assert refund("17", 500)["cents"] == 500


    @pytest.mark.outlive(user="ann")
    def test_refund_with_the_fixture(outlive_run):
        assert refund("17", 500)["cents"] == 500
    ```
    """

    user: str | None
    thread: str
    tenant: str
    data: Any
    """What `current_run().data` returns."""
    approve: bool
    """What every approval is answered with. By default True."""
    answers: Iterable[Any]
    """The answers to `current_run().ask`, in order."""


class _StandIn(Attempt):
    """Never parks: unknown outcomes are raised, and waits are answered on the spot."""

    def __init__(self, store: Store, claim: Claim, settings: StandInSettings) -> None:
        super().__init__(store, claim, report_unknown=True)
        top = Place("test")
        self.locate = lambda: current_place.get() or top
        self._approve = settings.get("approve", True)
        self._answers = deque(settings.get("answers", ()))

    @operation
    def ask(self, key: str, kind: WaitKind, /, **question: Any) -> Flow[Wait]:  # type: ignore[override]
        if kind is WaitKind.TIMER:
            question["timeout"] = 0
        wait, waits = (yield from super().ask.flow(key, kind, **question)), Waits(self.store)
        if wait.status is WaitStatus.OPEN and kind is WaitKind.APPROVAL:
            return (
                yield from (waits.approve if self._approve else waits.reject).flow(wait, by="test")
            )
        if wait.status is WaitStatus.OPEN and kind is WaitKind.QUESTION and self._answers:
            return (yield from waits.answer.flow(wait, self._answers.popleft(), by="test"))
        return wait

    def park(self, waits: Iterable[Wait]) -> NoReturn:
        raise UsageError(
            "A stand-in run cannot wait. Give it answers=, or send the signal before the call."
        )


@contextlib.contextmanager
def stand_in(databases: Iterable[Database], settings: StandInSettings) -> Iterator[CurrentRun]:
    with tempfile.TemporaryDirectory(prefix="outlive-") as folder, contextlib.ExitStack() as stack:
        redirected = list(databases)
        keys = Encryption(redirected[0].encryption.ring if redirected else None)
        file = SqliteFile(Path(folder, "test.db"))
        throwaway = Database(file, lease=_FOR_EVER, timeout=30, encryption=keys)
        stack.callback(throwaway.close)
        for database in redirected:
            stack.enter_context(database.replaced_by(throwaway))
        store = Store(throwaway)
        claim = flow.run(store.write(lambda tx: _claim(tx, store, settings), fenced=False))
        attempt = _StandIn(store, claim, settings)
        with attempt.bind():
            yield CurrentRun(attempt)


def _claim(tx: Tx, store: Store, settings: StandInSettings) -> Claim:
    request = Request(
        tenant=check_name(settings.get("tenant", "default"), "tenant", limit=MAX_TENANT),
        id=f"test-{new_id()}",
        agent="test",
        version="1",
        framework="job",
        thread=check_name(settings.get("thread", "test"), "thread"),
        user=check_optional_name(settings.get("user"), "user"),
        digest=b"test",
        input=store.pack(None, "input"),
        data=store.pack(settings.get("data"), "data"),
    )
    claim = claims.claim(tx, store, accept(tx, store, request, OnWaiting.QUEUE), NO_TERMS)
    assert claim is not None
    return claim

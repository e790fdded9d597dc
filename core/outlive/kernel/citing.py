"""`current_run().cite`, and taking over the citations of a run whose work this one reads."""

from collections.abc import Iterable, Mapping

from outlive.base.flow import Flow
from outlive.citations import log
from outlive.db import Tx
from outlive.kernel.attempt import Attempt
from outlive.kernel.places import call_path
from outlive.runs.tables import runs


def cite(attempt: Attempt, sources: Mapping[bytes, float], path: log.Path = ()) -> Flow[None]:
    """`sources` has when the run that read each one was accepted."""
    from outlive.memory import withholding

    store, run, path = attempt.store, attempt.row, path or call_path(attempt.locate())

    def write(tx: Tx) -> None:
        if tx.get(runs, key=run.key, lock=True).request is None:  # its thread has been deleted
            return
        for source, since in sources.items():
            log.cite(tx, store, run, path, source, since)
        if log.state(tx, run.turn)[1]:
            with withholding.heeding(tx, store, run):
                pass

    attempt.voice.cites(path)
    # Not fenced: an effect that outlives its attempt has to finish, and its result is kept.
    return store.write(write, fenced=False)


def inherit(attempt: Attempt, run_ids: Iterable[str | None]) -> Flow[None]:
    """For a child's result, a memory, or the result of an effect that another run has sent."""
    store, others = attempt.store, {id for id in run_ids if id and id != attempt.run_id}
    if others:
        sources = yield from store.read(lambda tx: log.drawn_on(tx, store, attempt.tenant, others))
        if sources:
            yield from cite(attempt, sources)


def relay(attempt: Attempt, call_id: str) -> Flow[None]:
    """The call cites all that the run has drawn on so far."""
    store, own = attempt.store, [attempt.run_id]
    if sources := (yield from store.read(lambda tx: log.drawn_on(tx, store, attempt.tenant, own))):
        yield from cite(attempt, sources, (call_id,))

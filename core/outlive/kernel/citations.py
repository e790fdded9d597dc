"""`current_run().cite`, and citing what a run has from another run or from its own earlier part."""

from collections.abc import Iterable, Mapping, Sequence

from outlive.base.flow import Flow
from outlive.citations import log
from outlive.db import Store, Tx
from outlive.effects.model import Effect
from outlive.kernel.attempt import Attempt
from outlive.kernel.places import call_path
from outlive.runs.tables import runs


def cite(
    attempt: Attempt, sources: Mapping[bytes, float], path: log.Path = (), links: Sequence[str] = ()
) -> Flow[None]:
    """`sources` has when the run that read each one was accepted. `links` are ids of runs."""
    from outlive.memory import withholding

    store, run, path = attempt.store, attempt.row, path or call_path(attempt.locate())
    cited = {**sources, **{log.link_key(run.tenant, id): 0 for id in links}}

    def write(tx: Tx) -> None:
        if tx.get(runs, key=run.key, lock=True).request is None:  # its thread has been deleted
            return
        if links:  # a revocation follows the links that exist by then
            log.take_turn(tx, run.tenant)
            for id in sorted(log.revoked_among(tx, store, run.tenant, links)):
                log.revoke_link(tx, run.tenant, id)
        for source, since in cited.items():
            log.cite(tx, store, run, path, source, since)
        if log.state(tx, run.turn)[1]:
            log.take_turn(tx, run.tenant)
            withholding.withhold_if_revoked(tx, store, run)

    attempt.voice.cites(path)
    # Not fenced: an effect that outlives its attempt has to finish, and its result is kept.
    return store.write(write, fenced=False)


def link(attempt: Attempt, run_ids: Iterable[str | None], path: log.Path = ()) -> Flow[None]:
    """For what the same user's runs have made, such as a memory: one entry, whatever they cited."""
    store, ids = attempt.store, sorted({id for id in run_ids if id})

    def in_a_log(tx: Tx) -> list[str]:
        return [id for id in ids if log.threads_of(tx, attempt.tenant, id)]

    if ids and (found := (yield from store.read(in_a_log, single=True))):
        yield from cite(attempt, {}, path, found)


def inherit(attempt: Attempt, run_ids: Iterable[str | None], path: log.Path = ()) -> Flow[None]:
    """For a result of a run that may be another user's or nobody's: its sources are copied."""
    store, ids = attempt.store, {id for id in run_ids if id}
    if others := ids - {attempt.run_id}:
        sources = yield from store.read(lambda tx: log.drawn_on(tx, store, attempt.tenant, others))
        if sources:
            yield from cite(attempt, sources, path)
    yield from link(attempt, ids - others, path)


def quotable(
    store: Store, effects: Sequence[Effect], attempt: Attempt | None, path: log.Path = ()
) -> Flow[list[Effect]]:
    """The effects as a model may be told of them. The call at `path` cites those that stay whole.

    What a run has sent, and got back, may hold anything that it has drawn on.
    """
    if not (ids := {effect.run_id for effect in effects if effect.run_id}):
        return list(effects)
    tenant = effects[0].tenant
    revoked = yield from store.read(lambda tx: log.revoked_among(tx, store, tenant, ids))
    if attempt is not None:
        yield from inherit(attempt, ids - revoked, path)
    bare: dict[str, object] = {"args": {}, "result": None, "error": None, "removed": True}
    return [one.model_copy(update=bare) if one.run_id in revoked else one for one in effects]

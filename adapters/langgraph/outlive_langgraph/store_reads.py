"""A task that has written to the store is, on a replay, given what it first read there."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any

from langgraph.store.base import BaseStore, Item, Op, PutOp, Result, SearchItem

from outlive import UnstorableValue
from outlive.adapter import Attempt, Flow, flow, values
from outlive_langgraph.places import Task, current_scope, identify
from outlive_langgraph.untracked import keep_for_now


class RunStore(BaseStore):
    """Stands before the graph's store for one attempt. A run that only reads records nothing."""

    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config
        self._reads: dict[str, tuple[Task, Any]] = {}
        """By key, those of unfinished tasks that are not recorded yet."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A tool may declare which kind of store it takes."""
        return type(self._store)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_store"), name)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return flow.run(self._batch(self._store.batch, list(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await flow.arun(self._batch(self._store.abatch, list(ops)))

    def _batch(self, batch: Callable[[list[Op]], Any], ops: list[Op]) -> Flow[list[Result]]:
        if (scope := current_scope()) is None:
            return list((yield from flow.call(lambda: batch(ops), inline=True)))
        attempt = scope.run.attempt
        key = "store " + scope.here.key(
            "store", identify([[type(o).__name__, o] for o in ops])[0].hex()
        )
        if (found := attempt.recorded(key)) is not None:
            scope.task.has_recorded_reads = True
            return list(_loaded(values.restore(found.value)))
        writes = any(isinstance(op, PutOp) for op in ops)
        for read, (task, seen) in self._reads.copy().items():
            if writes and not task.has_ended:
                task.has_recorded_reads = True
                yield from _keep(attempt, read, seen)
            if writes or task.has_ended:
                self._reads.pop(read, None)
        results = yield from flow.call(lambda: batch(ops), inline=True)
        if not writes:
            self._reads[key] = scope.task, _dumped(results)
        elif scope.task.has_recorded_reads:
            # Made again from what was read back then, it would undo others' writes since.
            yield from _keep(attempt, key, _dumped(results))
        return list(results)


def _keep(attempt: Attempt, key: str, results: Any) -> Flow[None]:
    with contextlib.suppress(UnstorableValue):
        yield from keep_for_now(attempt, key, "store", values.capture(results))


def _dumped(result: Any) -> Any:
    if isinstance(result, list):
        return [_dumped(one) for one in result]
    if not isinstance(result, Item):
        return result
    names = ("namespace", "key", "value", "created_at", "updated_at", "score")
    return copy.deepcopy({name: getattr(result, name) for name in names if hasattr(result, name)})


def _loaded(stored: Any) -> Any:
    if isinstance(stored, list):
        return [_loaded(one) for one in stored]
    if not isinstance(stored, dict):
        return stored
    return SearchItem(**stored) if "score" in stored else Item(**stored)

"""Every use of a private name of the SDK, each with its reason.

`tests/test_private.py` fails when one of them moves.
"""

from collections.abc import Callable
from typing import Any

from agents import RunState, SQLiteSession, TResponseInputItem
from agents.memory.session import _CompactionSnapshot
from agents.run_state import _saved_run_states

from outlive.history.transcripts import Transcript


class SessionHooks(SQLiteSession):
    """What the SDK's runner and wrappers ask of its own sessions, beyond the public protocol.

    It descends from `SQLiteSession`, and keeps only its `pop_item`, because `EncryptedSession`
    checks its key before a pop for that class and method alone. On any other, one pop with a wrong
    key erases the whole history.
    """

    transcript: Transcript

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if SessionHooks in cls.__bases__:
            # The runner trusts a reported window only from the method that is named here.
            cls._windowed_get_items = cls.get_items

    def storable(self, items: list[TResponseInputItem]) -> list[object]:
        raise NotImplementedError

    def report_window(self, limit: int | None) -> None:
        """Tell the runner that history was cut, so it drops outputs whose calls were cut off."""
        if (window := self._take_history_window()) is not None:
            window.limit = limit

    async def _pop_item_with_validation(
        self, validate: Callable[[TResponseInputItem], None] | None = None
    ) -> TResponseInputItem | None:
        item: TResponseInputItem | None = await self.transcript.pop.aio(validate)
        return item

    async def _atomic_replace_items(self, items: list[TResponseInputItem]) -> bool:
        """Without this, manual compaction clears and then adds, and a kill between loses all."""
        if self._is_customised():
            return False
        await self.transcript.replace.aio(self.storable(items))
        return True

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[TResponseInputItem], bool] | None = None
    ) -> _CompactionSnapshot | None:
        """Lets automatic compaction swap the newest items, unless another writer came between."""
        if self._is_customised():
            return None
        tail = await self.transcript.tail.aio(limit)

        async def replace_suffix(start: int, items: list[TResponseInputItem]) -> bool:
            return await self.transcript.replace_tail.aio(
                tail, start, self.storable(items), expired=prune_prefix
            )

        return _CompactionSnapshot(tail.values, tail.complete, replace_suffix)

    def _is_customised(self) -> bool:
        """Whether a subclass filters or transforms items, which compaction must not go round."""
        own = next(cls for cls in type(self).__mro__ if SessionHooks in cls.__bases__)
        names = "get_items", "add_items", "clear_session"
        return any(getattr(type(self), name) is not getattr(own, name) for name in names)


def context_of(state: RunState[Any, Any]) -> object:
    """The application's context. No public name gives it, and `to_json` drops a mapping's type."""
    return None if state._context is None else state._context.context


def snapshot_without_context(state: RunState[Any, Any]) -> dict[str, Any]:
    """`to_json` with the context left blank, also in the nested runs of agents used as tools.

    A blank serializer is not enough: the SDK copies a mapping into each run without asking it.
    """
    snapshot = state.to_json(context_serializer=lambda _: {}, strict_context=True)
    for saved in _saved_run_states(snapshot):
        saved["context"]["context"] = {}
    return snapshot

"""What the ready-made memory tools do. Each adapter wraps it for its framework."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, digest, printable
from outlive.db import Store
from outlive.errors import UsageError
from outlive.kernel.attempt import current_attempt
from outlive.kernel.current import current_caller
from outlive.ledger import LedgerLike, as_ledger
from outlive.memory.api import Memories
from outlive.memory.model import DEFAULT_SPACE, MAX_SPACE, check_limit

T = TypeVar("T")

STORE_MEMORY = """Remember something about this user for later conversations.

Args:
    text: One fact or preference, as a sentence that makes sense on its own.
    category: What kind of thing it is, such as "preference" or "fact".
    ref: A short name for a fact that may change. Storing under the same name replaces it.
"""

RECALL_MEMORIES = """Search what is remembered about this user from earlier conversations.

Args:
    query: What you want to know, in plain words.
"""


class Toolkit:
    """`user` and `thread` come from the framework's own context, and count only outside a run."""

    def __init__(
        self, store: Store | None, space: str, limit: int, user_of: Callable[[Any], Any] | None
    ) -> None:
        self._store = store
        self._space = space
        self._limit = limit
        self._user_of = user_of

    @operation
    def store(
        self, text: str, category: str, ref: str, context: Any, user: Any, thread: Any = None
    ) -> Flow[str]:
        memories, user = self._whose(context, user)
        if not text.strip():
            return "Nothing was stored: the text is empty."
        memory = yield from memories.remember.flow(
            text,
            user=user,
            space=self._space,
            ref=ref or digest(text).hex()[:12],  # a model that repeats itself adds nothing
            category=printable(category)[:100] or None,
            thread=printable(str(thread))[:1024] if thread and not current_attempt() else None,
        )
        return f"Remembered, as {memory.ref}."

    @operation
    def recall(self, query: str, context: Any, user: Any) -> Flow[str]:
        memories, user = self._whose(context, user)
        found = yield from memories.recall.flow(
            query, user=user, space=self._space, limit=self._limit
        )
        lines = (
            f"- {m.text} ({f'ref: {m.ref}, ' if m.ref else ''}{(m.happened_at or m.updated_at):%F})"
            for m in found
        )
        return "\n".join(lines) or "Nothing is remembered about that."

    def _whose(self, context: Any, user: Any) -> tuple[Memories, str]:
        attempt, caller = current_attempt(), current_caller()
        store = self._store or (attempt.store if attempt else None)
        if store is None:
            raise UsageError(
                "Outside a durable run, memory tools need a ledger: memory_tools(ledger)."
            )
        if caller is not None and store.own_tenant is None:
            store = Store(store.database, caller.tenant)
        if attempt is not None:
            user = attempt.user
        elif self._user_of is not None:
            user = self._user_of(context)
        elif caller is not None and caller.user is not None:
            user = caller.user
        if user is None:
            raise UsageError(
                "Memory tools need to know the user. Pass user= to the durable run; outside one, "
                "put user_id in the framework's context, or pass memory_tools(ledger, user=...)."
            )
        return Memories(store), str(user)


class MemoryTools(list[T], Generic[T]):
    """`store_memory` and `recall_memories`, for durable runs. Call it to get them for a ledger."""

    def __init__(self, wrap: Callable[[Toolkit], list[T]]) -> None:
        self._wrap = wrap
        super().__init__(self())

    def __call__(
        self,
        ledger: LedgerLike = None,
        *,
        space: str = DEFAULT_SPACE,
        limit: int = 10,
        user: Callable[[Any], str | None] | None = None,
    ) -> list[T]:
        """The tools with other settings.

        Args:
            ledger: Where memories are kept. By default, where the current run is.
            limit: How many memories a search shows the model.
            user: Outside a durable run, finds the user in the framework's context.
        """
        if user is not None and not callable(user):
            raise UsageError("user= takes a function that finds the user in the tool's context.")
        check_limit(limit)
        store = None if ledger is None else as_ledger(ledger)._store
        return self._wrap(Toolkit(store, check_name(space, "space", limit=MAX_SPACE), limit, user))

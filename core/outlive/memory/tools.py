"""The ready-made tools with which a model keeps memories. Each adapter has them as `memory_tools`.

They are `store_memory(text, category, ref)` and `recall_memories(query)`. The model never says
whose memory it is. In a durable run the tools use the run's ledger, tenant and user, and refuse to
work if it has no user. Outside one, call `memory_tools(ledger)`, which also takes `space=`,
`limit=` and `user=`: a function that finds the user in the framework's context.

`memory_tools(forget=True)` adds `forget_memory(ref, correction)`, and `recall_memories` then shows
a ref for every memory.

- Without a correction the memory is forgotten. A ref that names none of the user's memories in that
  space changes nothing, and the model is told so.
- A correction keeps the category, the importance, the date and the lifetime. It keeps the metadata
  too, except of a LangGraph item or an entry of ADK's `add_memory`.
- A memory that was given a ref keeps it, with the old text as an earlier version. Any other, such
  as a message of a thread, is forgotten, and the correction is stored under a new ref.
- A replayed call gets its first answer, and touches nothing that was stored since.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, printable
from outlive.db import Store
from outlive.errors import UsageError
from outlive.kernel.attempt import current_attempt
from outlive.kernel.current import current_caller
from outlive.ledger import LedgerLike, as_ledger
from outlive.memory.api import Memories
from outlive.memory.corrections import ref_for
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

FORGET_MEMORY = """Forget something that is remembered about this user, or correct it.

Args:
    ref: The memory's ref, exactly as recall_memories shows it.
    correction: What is true instead, as a sentence that makes sense on its own. Leave it empty
        to forget the memory.
"""


class Toolkit:
    """`user` and `thread` come from the framework's own context, and count only outside a run."""

    def __init__(
        self,
        store: Store | None,
        space: str,
        limit: int,
        user_of: Callable[[Any], Any] | None,
        forgets: bool = False,
    ) -> None:
        self.forgets = forgets
        """Whether `forget_memory` is to be among the tools."""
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
            ref=ref or ref_for(text),
            category=printable(category)[:100] or None,
            thread=_thread(thread),
        )
        return f"Remembered, as {memory.ref}."

    @operation
    def recall(self, query: str, context: Any, user: Any) -> Flow[str]:
        memories, user = self._whose(context, user)
        found = yield from memories.recall.flow(
            query, user=user, space=self._space, limit=self._limit
        )
        refs = (memory.ref or (self.forgets and memory.id) for memory in found)
        lines = (
            f"- {m.text} ({f'ref: {ref}, ' if ref else ''}{(m.happened_at or m.updated_at):%F})"
            for m, ref in zip(found, refs, strict=True)
        )
        return "\n".join(lines) or "Nothing is remembered about that."

    @operation
    def forget(
        self, ref: str, correction: str, context: Any, user: Any, thread: Any = None
    ) -> Flow[str]:
        memories, user = self._whose(context, user)
        text = correction if correction.strip() else ""
        id = yield from memories._correct(ref, text, user, self._space, _thread(thread))
        if id is None:
            return (
                f"Nothing was changed: no memory has the ref {ref[:100]!r}. "
                "Find it with recall_memories, and give the ref that is shown there."
            )
        if not text:
            return "Forgotten."
        is_moved = id == memories._shelf(self._space, user).key_of(ref_for(text)).hex()
        return f"Corrected, as {ref_for(text) if is_moved else ref}."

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


def _thread(given: Any) -> str | None:
    return printable(str(given))[:1024] if given and not current_attempt() else None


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
        forget: bool = False,
    ) -> list[T]:
        """The tools with other settings.

        Args:
            ledger: Where memories are kept. By default, where the current run is.
            limit: How many memories a search shows the model.
            user: Outside a durable run, finds the user in the framework's context.
            forget: Add `forget_memory`, with which the model forgets or corrects a memory.
        """
        if user is not None and not callable(user):
            raise UsageError("user= takes a function that finds the user in the tool's context.")
        check_limit(limit)
        store = None if ledger is None else as_ledger(ledger)._store
        check_name(space, "space", limit=MAX_SPACE)
        tools = self._wrap(Toolkit(store, space, limit, user, forget))
        if forget and len(tools) == len(self):
            raise UsageError("This adapter has no forget_memory tool, so leave out forget=True.")
        return tools

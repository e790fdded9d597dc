"""Long-term memory as a context provider, and the ready-made memory tools."""

from collections.abc import Sequence
from typing import Any, ClassVar

from agent_framework import (
    AgentSession,
    ContextProvider,
    FunctionInvocationContext,
    FunctionTool,
    Message,
    SessionContext,
    tool,
)

from outlive import UsageError
from outlive.adapter import (
    LedgerLike,
    as_ledger,
    check_name,
    current_attempt,
    digest,
    flow,
    harmless,
    store_of,
)
from outlive.adapter.memory import (
    DEFAULT_SPACE,
    FORGET_MEMORY,
    MAX_SPACE,
    RECALL_MEMORIES,
    RECALLED,
    STORE_MEMORY,
    Conversation,
    Draft,
    Library,
    MemoryTools,
    Shelf,
    Toolkit,
    Turn,
    check_limit,
    turn_name,
)
from outlive_agent_framework.history import FRAMEWORK, UserLike, check_user, user_of

HEADING = RECALLED
_LONGEST = 2000  # characters shown of a memory: an input may have been a whole document


class OutliveMemoryProvider(ContextProvider):
    """Shows the model the user's memories that match each input, and remembers what is said.

    ```python
    remembers_all = Agent(client, context_providers=[OutliveMemoryProvider(ledger)])
    decides_itself = Agent(client, tools=memory_tools(ledger))
    ```

    The memories come as a user message, each cut at 2,000 characters. `memory_tools` lets the model
    store and recall them itself. Outside a durable run, those tools take the user from
    `function_invocation_kwargs={"user_id": ...}`, or else from `session.state["user_id"]`.

    Args:
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        user: Whose memories they are, or a function that finds the user in a session. By default,
            `session.state["user_id"]`. In a durable run that has a user, it is always that one.
        space: Where memories are kept. The default is shared with `ledger.memory`, the memory
            tools and other frameworks.
        limit: How many memories the model is shown.
        remember: Store the text of each input and answer as a memory.
    """

    DEFAULT_SOURCE_ID: ClassVar[str] = "outlive_memory"

    def __init__(
        self,
        ledger: LedgerLike = None,
        *,
        user: UserLike = None,
        space: str = DEFAULT_SPACE,
        limit: int = 10,
        remember: bool = True,
        source_id: str = DEFAULT_SOURCE_ID,
    ) -> None:
        super().__init__(source_id)
        self.ledger = as_ledger(ledger)
        self.user = check_user(user)
        self.space = check_name(space, "space", limit=MAX_SPACE)
        self.limit = check_limit(limit)
        self.remember = remember
        self._library = Library(store_of(self.ledger))

    async def before_run(
        self, *, agent: Any, session: AgentSession, context: SessionContext, state: dict[str, Any]
    ) -> None:
        shelf = self._shelf(session)
        if not (query := "\n".join(one.text for one in _spoken(context.input_messages))):
            return
        best = await flow.arun(self._library.search(shelf, query, limit=self.limit))
        memories = (found.memory for found in best)
        lines = [f"- {_cut(one.text)} ({one.happened_at or one.updated_at:%F})" for one in memories]
        if lines:
            # Memories are what people and models said, so they do not speak as the system.
            context.extend_messages(self, [Message("user", ["\n".join([HEADING, *lines])])])

    async def after_run(
        self, *, agent: Any, session: AgentSession, context: SessionContext, state: dict[str, Any]
    ) -> None:
        answer = context.response.messages if context.response else []
        if not self.remember or not (spoken := _spoken([*context.input_messages, *answer])):
            return
        attempt = current_attempt()
        thread = context.session_id if attempt is None else attempt.thread
        # Named by what was said, so that neither a replay nor a resent history adds anything.
        named = {turn_name(FRAMEWORK, thread, one.role, _as_in_threads(one)): one for one in spoken}
        turns = [
            Turn(name, name, Draft(one.text, ref=name, metadata={"role": one.role}))
            for name, one in named.items()
        ]
        conversation = Conversation(digest(FRAMEWORK, thread).hex(), thread, turns)
        await flow.arun(self._library.take_in(self._shelf(session), conversation))

    def _shelf(self, session: AgentSession) -> Shelf:
        attempt = current_attempt()
        user = (attempt.user if attempt else None) or user_of(session, self.user)
        if user is None:
            raise UsageError(
                "OutliveMemoryProvider needs to know the user. Pass user= to the durable run; "
                'outside one, set session.state["user_id"], or pass user= to the provider.'
            )
        return self._library.shelf(self.space, user)


def _as_in_threads(message: Message) -> str:
    """`remember_thread` must give it the same name, and `text` puts spaces between its parts."""
    return "".join(one.text or "" for one in message.contents if one.type == "text")


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} [...]"


def _spoken(messages: Sequence[Message]) -> list[Message]:
    return [one for one in messages if one.role in ("user", "assistant") and one.text.strip()]


def _user_in(context: FunctionInvocationContext) -> Any:
    return context.kwargs.get("user_id") or user_of(context.session)


def _tools(toolkit: Toolkit) -> list[FunctionTool]:
    async def store_memory(
        context: FunctionInvocationContext, text: str, category: str = "", ref: str = ""
    ) -> str:
        thread = context.session.session_id if context.session else None
        return await toolkit.store.aio(text, category, ref, context, _user_in(context), thread)

    async def recall_memories(context: FunctionInvocationContext, query: str) -> str:
        return await toolkit.recall.aio(query, context, _user_in(context))

    async def forget_memory(
        context: FunctionInvocationContext, ref: str, correction: str = ""
    ) -> str:
        thread = context.session.session_id if context.session else None
        return await toolkit.forget.aio(ref, correction, context, _user_in(context), thread)

    store_memory.__doc__, recall_memories.__doc__ = STORE_MEMORY, RECALL_MEMORIES
    forget_memory.__doc__ = FORGET_MEMORY
    offered: list[Any] = [
        store_memory,
        recall_memories,
        *([forget_memory] if toolkit.forgets else []),
    ]
    return [tool(harmless(one)) for one in offered]


memory_tools = MemoryTools(_tools)

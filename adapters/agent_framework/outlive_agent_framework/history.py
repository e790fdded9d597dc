"""The framework's `HistoryProvider`, kept in a ledger."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

from agent_framework import EXCLUDED_KEY, AgentSession, HistoryProvider, Message, SessionContext

from outlive import UsageError
from outlive.adapter import (
    LedgerLike,
    Transcript,
    as_ledger,
    check_optional_name,
    current_attempt,
    store_of,
)
from outlive_agent_framework import encoding

FRAMEWORK = "agent-framework"
COPIES = f"{FRAMEWORK}/copies/"
DEFAULT_THREAD = "default"  # as the framework's file store calls a session without an id

UserLike: TypeAlias = str | Callable[[AgentSession], str | None] | None


class OutliveHistoryProvider(HistoryProvider):
    """Keeps each session's messages as a thread of a ledger, under the session's id.

    ```python
    agent = Agent(client, context_providers=[OutliveHistoryProvider(ledger)])
    session = agent.create_session(session_id="chat-18")
    session.state["user_id"] = "ann"
    response = await agent.run("Where is order 17?", session=session)
    ```

    - Any user but a thread's owner gets `ThreadOwnedByAnother`. Without a user, nothing is checked
      and `erase` does not find the thread. A workflow makes its agents' sessions itself, so give
      their providers `user=`.
    - A client that keeps history at its service, as `OpenAIChatClient` does, needs
      `default_options={"store": False}` on the agent for any history provider to count.
    - As with `FileHistoryProvider`, a `CompactionProvider`'s `after_strategy` does nothing, since
      it works on messages in the session. Use `before_strategy`, the agent's `compaction_strategy`,
      or `durable`.
    - Read a copy through a provider with `load_messages=False` and the same `source_id`.

    Like `FileHistoryProvider`, it drops `raw_representation`, and stores only the rest of a batch
    that begins with the thread's end. It differs in these ways:

    - An exchange that reads exactly like the last one, and has no message ids, is stored again.
    - The same messages saved twice at the same moment may be stored twice. The file store prevents
      that within one process.
    - Tuples, dates, dataclasses and pydantic models in a message come back with their types, and a
      tool result keeps its `exception`.
    - An object with live or hidden state raises `UnstorableValue`, which names the place. The file
      store skips it.

    Args:
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        user: Whose threads they are, or a function that finds the user in a session. By default,
            `session.state["user_id"]`, or else the durable run's. The first user to write owns a
            thread, and any other is refused.
        load_messages: If false, it keeps a copy, apart from the history and under its `source_id`.
        skip_excluded: Leave out the messages that compaction has marked as excluded.

    The other arguments are `HistoryProvider`'s.
    """

    DEFAULT_SOURCE_ID: ClassVar[str] = "outlive_history"

    def __init__(
        self,
        ledger: LedgerLike = None,
        *,
        user: UserLike = None,
        source_id: str = DEFAULT_SOURCE_ID,
        load_messages: bool = True,
        store_inputs: bool = True,
        store_context_messages: bool = False,
        store_context_from: set[str] | None = None,
        store_outputs: bool = True,
        skip_excluded: bool = False,
    ) -> None:
        super().__init__(
            source_id,
            load_messages=load_messages,
            store_inputs=store_inputs,
            store_context_messages=store_context_messages,
            store_context_from=store_context_from,
            store_outputs=store_outputs,
        )
        self.ledger = as_ledger(ledger)
        self.user = check_user(user)
        self.skip_excluded = skip_excluded

    def for_user(self, user: str | None) -> Self:
        """A provider like this one, for that user's threads."""
        if user == self.user:
            return self
        bound = copy.copy(self)
        bound.user = check_user(user)
        return bound

    async def before_run(
        self, *, agent: Any, session: AgentSession, context: SessionContext, state: dict[str, Any]
    ) -> None:
        own = self.for_user(user_of(session, self.user))
        await HistoryProvider.before_run(
            own, agent=agent, session=session, context=context, state=state
        )

    async def after_run(
        self, *, agent: Any, session: AgentSession, context: SessionContext, state: dict[str, Any]
    ) -> None:
        own = self.for_user(user_of(session, self.user))
        await HistoryProvider.after_run(
            own, agent=agent, session=session, context=context, state=state
        )

    async def get_messages(
        self, session_id: str | None, *, state: dict[str, Any] | None = None, **kwargs: Any
    ) -> list[Message]:
        """The session's messages, oldest first."""
        messages = load_messages(await self.transcript(session_id).read.aio())
        if self.skip_excluded:
            return [one for one in messages if not one.additional_properties.get(EXCLUDED_KEY)]
        return messages

    async def save_messages(
        self,
        session_id: str | None,
        messages: Sequence[Message],
        *,
        state: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Append all of `messages`, or none. Those that resend the thread's end are left out."""
        if batch := dump_messages(messages):
            transcript = self.transcript(session_id)
            if may_resend(messages):
                newest = load_messages(await transcript.read.aio(len(batch) + 1))
                batch = batch[count_resent(newest, messages) :]
            await transcript.append.aio(batch)

    async def clear(self, session_id: str | None) -> None:
        """Remove every message. The thread still belongs to its user."""
        await self.transcript(session_id).clear.aio()

    def transcript(self, session_id: str | None) -> Transcript:
        """The session's thread, whose values are what `dump_messages` makes."""
        user = or_the_runs(None if callable(self.user) else self.user)
        # A copy is written beside the history, which would otherwise get each message twice.
        kind = FRAMEWORK if self.load_messages else f"{COPIES}{self.source_id}"
        return Transcript(store_of(self.ledger), kind, session_id or DEFAULT_THREAD, user)


def check_user(user: UserLike) -> UserLike:
    return user if callable(user) else check_optional_name(user, "The user's id")


def user_of(session: AgentSession | None, user: UserLike = None) -> str | None:
    """The framework knows no user, so outside a durable run the application names one."""
    if isinstance(user, str):
        return user
    if session is None:
        return None
    found = session.state.get("user_id") if user is None else user(session)
    return None if found is None else str(found)


def or_the_runs(user: str | None) -> str | None:
    """What a run stores is its user's, so that no other user reads it and erasure finds it."""
    attempt = current_attempt()
    return attempt.user if user is None and attempt is not None else user


def dump_messages(messages: Sequence[Message]) -> list[Any]:
    if not isinstance(messages, Sequence) or not all(isinstance(m, Message) for m in messages):
        raise UsageError("messages must be a list of Message objects.")
    return [encoding.dump(one, f"messages[{i}]") for i, one in enumerate(messages)]


def load_messages(stored: Sequence[Any]) -> list[Message]:
    return [encoding.load(one) for one in stored]


def count_resent(history: Sequence[Message], batch: Sequence[Message]) -> int:
    """How many of the first messages of `batch` only bring back what `history` has.

    Some callers send the whole conversation with each turn, and count on the store to see that.
    The framework's stores also drop an exchange that merely reads like the one before. That one
    was said twice, so it is kept.
    """
    old = [_identity(one) for one in history[-len(batch) - 1 :]]
    new = [_identity(one) for one in batch]
    if not old or not new:
        return 0
    whole = (start for start in range(len(new)) if new[start : start + len(old)] == old)
    overlaps = (size for size in range(min(len(old), len(new)), 0, -1) if old[-size:] == new[:size])
    start = next(whole, None)
    count = next(overlaps, 0) if start is None else start + len(old)
    last = history[-1]
    may_be_a_repeat = count == len(new) or (count == 1 and last.role == "user")
    return 0 if may_be_a_repeat and last.message_id is None else count


def may_resend(batch: Sequence[Message]) -> bool:
    """False if `count_resent` is 0 for any history, which then need not be read.

    That is so for a user's message and its reply, without ids: they would count as a repeat.
    """
    is_exchange = len(batch) == 1 or (len(batch) == 2 and batch[0].role == "user")
    return not is_exchange or any(one.message_id is not None for one in batch)


def _identity(message: Message) -> object:
    if message.message_id is not None:
        return message.message_id
    return message.role, message.contents

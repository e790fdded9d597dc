"""The session of a durable run: its thread's history and state as they were when the run began.

The framework works on those in memory. What it has made of them is committed with the run's status.
Until then the thread holds a draft of the run's messages, so that the next run finds the calls if
this one never ends.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from agent_framework import (
    AgentSession,
    HistoryProvider,
    InMemoryHistoryProvider,
    Message,
    SessionContext,
)

from outlive import StepKind
from outlive.adapter import Replay, Tx, digest, values
from outlive.history.transcripts import Transcript
from outlive_agent_framework import changes, encoding, messages
from outlive_agent_framework.history import FRAMEWORK, count_resent, dump_messages, load_messages
from outlive_agent_framework.leftovers import START, missing_messages

_DRAFT = "history draft"
_SETTINGS = (
    "source_id",
    "store_inputs",
    "store_context_messages",
    "store_context_from",
    "store_outputs",
    "skip_excluded",
)


class RunHistory(InMemoryHistoryProvider):
    """Stands in for the agent's own provider, whose settings it takes.

    Args:
        replay: The attempt's.
        like: That provider, if the agent has one.
        saves_each_reply: The agent saves after each request, so there is nothing to draft.
    """

    def __init__(self, replay: Replay, like: HistoryProvider | None, saves_each_reply: bool):
        super().__init__(**{name: getattr(like, name) for name in _SETTINGS if like})
        self._replay, self._attempt = replay, (attempt := replay.attempt)
        self.session = AgentSession(session_id=attempt.thread)
        self._thread = Transcript(attempt.store, FRAMEWORK, attempt.thread, attempt.user)
        self._states = Transcript(
            attempt.store, f"{FRAMEWORK}/sessions", attempt.thread, attempt.user
        )
        self._saves_each_reply = saves_each_reply
        self._unsaved: list[Message] = []
        self._has_input = False
        self._replies = 0
        self._draft: dict[str, Any] = {"replies": 0, "names": []}
        """What the thread holds of this run, and after how many replies that was written."""

    async def open(self) -> None:
        attempt, thread = self._attempt, await self._thread.tail.aio(None)
        seqs, history = [seq for seq, _ in thread.rows], load_messages(thread.values)
        if (found := attempt.recorded(START)) is None:
            self._start = {
                "seq": max(seqs, default=0),
                "count": len(seqs),
                "closing": dump_messages(await missing_messages(attempt, history)),
                "state": encoding.dump(await self._stored_state()),
            }
        else:
            self._start = found.value
            self._draft = (attempt.recorded(_DRAFT) or found).value
        count = sum(seq <= self._start["seq"] for seq in seqs)
        if count != self._start["count"]:
            self._replay.left_path("its thread's history was rewritten after it began")
        self._earlier, self._as_loaded = thread.values[:count], changes.picture(history[:count])
        self.session.state = encoding.load(self._start["state"])
        closing = load_messages(self._start["closing"])
        self.session.state[self.source_id] = {"messages": [*history[:count], *closing]}

    async def _stored_state(self) -> dict[str, Any]:
        for stored in await self._states.read.aio(1):
            session = encoding.load(stored)
            is_ours = isinstance(session, AgentSession)
            state: dict[str, Any] = (session if is_ours else AgentSession.from_dict(stored)).state
            return state
        return {}

    @property
    def _saved(self) -> list[Message]:
        return list(self.session.state.get(self.source_id, {}).get("messages", ()))

    # What the framework calls

    async def before_run(
        self, *, agent: Any, session: AgentSession, context: SessionContext, state: dict[str, Any]
    ) -> None:
        await super().before_run(agent=agent, session=session, context=context, state=state)
        self._has_input = True
        self._unsaved = list(context.input_messages) if self.store_inputs else []

    async def save_messages(
        self,
        session_id: str | None,
        messages: Sequence[Message],
        *,
        state: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if state is not None:
            saved, self._unsaved = state.get("messages", []), []
            state["messages"] = [*saved, *messages[count_resent(saved, messages) :]]

    # The draft

    def note_request(self, request: Sequence[Message]) -> None:
        """It has the results of the calls that were open."""
        calls = messages.open_calls([*self._saved, *self._unsaved])
        results = [found for call in calls if (found := messages.result_of(call.call_id, request))]
        if results and self.store_outputs:
            self._unsaved.append(Message("tool", results))

    async def note_reply(self, reply: Sequence[Message]) -> None:
        """A reply with calls is in the thread before they start."""
        self._replies += 1
        if self.store_outputs and not self._saves_each_reply:
            self._unsaved += messages.without_approvals(reply)
        has_calls = any(map(messages.is_call, messages.contents(reply)))
        if has_calls and self._replies > self._draft["replies"]:
            await self._write_draft()

    async def note_failure(self) -> None:
        """Input that the agent's middleware has not let through is left to the next run."""
        if self._has_input and self._replies >= self._draft["replies"]:
            await self._write_draft()

    async def _write_draft(self) -> None:
        own = [*self._saved[len(self._earlier) :], *self._unsaved]
        draft = dump_messages(messages.without_approvals(own))
        also = self._replacing(self._start["seq"], self._draft["names"], draft)
        note = {"replies": self._replies, "names": list(map(_name_of, draft))}
        is_first = not self._attempt.has_record(START)
        key, value = (START, self._start | note) if is_first else (_DRAFT, note)
        await self._attempt.record.aio(
            key, value, kind=StepKind.NOTE, name=key, also=also, replaces=not is_first
        )
        self._draft = note

    def _replacing(self, after: int, old: list[str], new: list[Any]) -> Callable[[Tx], None]:
        """By name, so that what another writer has added meanwhile stays."""
        same = 0
        while same < min(len(old), len(new)) and old[same] == _name_of(new[same]):
            same += 1
        remove = self._thread.removing(after, Counter(old[same:]), _name_of)
        return _both(remove if old[same:] else None, self._thread.appending(new[same:]))

    # The end

    def ending(self) -> Callable[[Tx], None]:
        """What to write with the run's status. Raises `UnstorableValue`."""
        saved, count, draft = self._saved, len(self._earlier), self._draft["names"]
        if changes.picture(saved[:count]) == self._as_loaded:
            history = self._replacing(self._start["seq"], draft, dump_messages(saved[count:]))
        else:  # as compaction does
            old = [*map(_name_of, self._earlier), *draft]
            history = self._replacing(0, old, dump_messages(saved))
        return _both(history, self._ending_state())

    def _ending_state(self) -> Callable[[Tx], None] | None:
        kept = AgentSession(session_id=self.session.session_id)
        kept.state = {k: v for k, v in self.session.state.items() if k != self.source_id}
        state = encoding.dump(kept.state, "session.state")
        if values.identical(state, self._start["state"]):
            return None
        remove = self._states.removing(0, {"": 1}, lambda _: "")
        return _both(remove, self._states.appending([encoding.dump(kept)]))


def _name_of(stored: Any) -> str:
    return digest(values.canonical(stored)).hex()[:16]


def _both(*writes: Callable[[Tx], None] | None) -> Callable[[Tx], None]:
    def write(tx: Tx) -> None:
        for each in filter(None, writes):
            each(tx)

    return write

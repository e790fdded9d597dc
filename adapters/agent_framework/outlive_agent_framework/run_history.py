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
from outlive.adapter import History, Replay, Transcript, Tx, values
from outlive_agent_framework import changes, encoding, forks, messages
from outlive_agent_framework.history import FRAMEWORK, count_resent, dump_messages
from outlive_agent_framework.sessions import SESSIONS, load_session

_STATE = "state"
"""In a run's record: the session that it began with, if its thread had one."""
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
        saves_each_reply: The agent saves after each request, so its replies need no draft.
    """

    def __init__(self, replay: Replay, like: HistoryProvider | None, saves_each_reply: bool):
        super().__init__(**{name: getattr(like, name) for name in _SETTINGS if like})
        self._replay, self._attempt = replay, (attempt := replay.attempt)
        self.session = AgentSession(session_id=attempt.thread)
        self._sessions = self._transcript(SESSIONS)
        self._saves_each_reply = saves_each_reply
        self._unsaved: list[Message] | None = None
        """None until the agent's middleware has let the input through."""

    def _transcript(self, framework: str) -> Transcript:
        return Transcript(self._attempt.store, framework, self._attempt.thread, self._attempt.user)

    async def open(self) -> None:
        attempt, self._codec = self._attempt, messages.Codec()
        self._thread = await History.open(self._replay, FRAMEWORK, self._codec)
        found = attempt.recorded(_STATE)
        if stored := found.value if found else await self._sessions.read.aio(1):
            await attempt.record.aio(_STATE, stored, kind=StepKind.NOTE, name=_STATE)
            self.session.state = load_session(stored[0]).state
        self._began_with = stored
        self._as_loaded = changes.picture([*self._thread.earlier]), changes.picture(self._state)
        self.session.state[self.source_id] = {"messages": list(self._thread.earlier)}

    @property
    def _saved(self) -> list[Message]:
        return list(self.session.state.get(self.source_id, {}).get("messages", ()))

    @property
    def _state(self) -> dict[str, Any]:
        return {key: value for key, value in self.session.state.items() if key != self.source_id}

    # What the framework calls

    async def before_run(
        self, *, agent: Any, session: AgentSession, context: SessionContext, state: dict[str, Any]
    ) -> None:
        await super().before_run(agent=agent, session=session, context=context, state=state)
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
        if self._unsaved is not None and self.store_outputs:
            calls = messages.open_calls(self._draft())
            found = (messages.result_of(call.call_id, request) for call in calls)
            if results := [one for one in found if one is not None]:
                self._unsaved.append(Message("tool", results))

    async def note_reply(self, turn: str, reply: Sequence[Message]) -> None:
        """A reply with calls is in the thread before they start."""
        if not any(map(messages.is_call, messages.contents(reply))):
            return
        if self._unsaved is not None and self.store_outputs and not self._saves_each_reply:
            self._unsaved += messages.without_approvals(reply)
        if not self._attempt.has_record(key := f"{turn} draft"):
            also = self._thread.saving(self._draft())
            await self._attempt.record.aio(key, None, kind=StepKind.NOTE, name="draft", also=also)

    async def note_failure(self) -> None:
        """The results since the last reply are true, and the next run need not guess at them."""
        attempt, key = self._attempt, "draft at failure"
        if self._unsaved is not None and not attempt.trail.owes(self._replay.root.id):
            about: dict[str, Any] = {"also": self._thread.saving(self._draft()), "replaces": True}
            await attempt.record.aio(key, None, kind=StepKind.NOTE, name="draft", **about)

    def _draft(self) -> list[Message]:
        own = self._saved[len(self._thread.earlier) :]
        return messages.without_approvals([*own, *(self._unsaved or ())])

    # The end

    def ending(self) -> Callable[[Tx], None]:
        """What to write with the run's status. Raises `UnstorableValue`."""
        saved, count = self._saved, len(self._thread.earlier)
        self._codec.drafted.clear()
        if changes.picture(saved[:count]) == self._as_loaded[0]:
            writes = [self._thread.saving(saved[count:])]
        else:  # compaction has rewritten what earlier runs said
            thread = self._transcript(FRAMEWORK)
            earlier = Counter(map(values.canonical, self._codec.met[:count]))
            writes = [
                self._thread.saving([]),
                thread.removing(0, earlier, values.canonical),
                thread.appending(dump_messages(saved)),
            ]
        if changes.picture(self._state) != self._as_loaded[1]:
            writes.append(self._sessions.removing(0, {"": 1}, lambda _: ""))
            kept = AgentSession(session_id=self.session.session_id)
            kept.state = self._state
            writes.append(self._sessions.appending([encoding.dump(kept, "session")]))
            replaced = forks.replaced_state(self._began_with, saved)
            writes.append(self._transcript(forks.STATES).appending([replaced]))

        def write(tx: Tx) -> None:
            for each in writes:
                each(tx)

        return write

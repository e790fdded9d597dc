"""How `ledger.threads` reads and forks ADK's sessions.

It reads any session in the ledger. If a user has one id in several apps, it reads the one that
changed last, and deletes them all.

```python
edited = ledger.threads.messages("t1", user="ann")[2]
ledger.threads.fork("t1", at=edited.id, to="t2", user="ann")
```

- The messages leave out rewound events, summaries, the events inside a tool call, and requests for
  confirmation, input or credentials, also those of the `request_input` tool. A message's id begins
  with its event's position.
- A fork is a session of the same app and user. It has the source's own state and artifacts as they
  stood before that message, and no open request. `app:` and `user:` state stay as they are. An
  `artifact://` reference still names the source.
- Of an imported session, or one from Outlive's first release, a fork and a rewind know only those
  initial values that no event has overwritten.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from google.adk.events import Event, get_active_events
from google.adk.sessions import Session

from outlive import NotFound
from outlive.adapter import Archive, Cut, Flow, Message, Store, ThreadRef, Tx
from outlive.adapter.memory import Conversation
from outlive.history.artifacts import Artifacts, Folder
from outlive.history.sessions import Sessions
from outlive_adk import earlier_state, encoding
from outlive_adk.history import FRAMEWORK, to_entry, to_session
from outlive_adk.items import ITEMS, calls_around, is_adks, read_content, time_of
from outlive_adk.messages import to_message
from outlive_adk.session_memories import conversation_of


class _Archive(Archive):
    def messages(self, store: Store, thread: ThreadRef) -> Flow[list[Message]]:
        events = (yield from _load(store, thread)).events
        active = set(map(id, get_active_events(events)))
        return [
            one.model_copy(update={"id": f"{position}.{n}", "at": time_of(event)})
            for position, (event, around) in enumerate(
                zip(events, calls_around(events), strict=True)
            )
            if id(event) in active and not around
            for n, one in enumerate(ITEMS.read(event))
        ]

    def conversation(
        self, store: Store, thread: ThreadRef, line: str, spoken: Sequence[Message]
    ) -> Flow[Conversation]:
        """For `remember_thread`. The session may have grown since its messages were read."""
        events, positions = (yield from _load(store, thread)).events, set(map(_position, spoken))
        said = {id(event) for position, event in enumerate(events) if position in positions}
        return conversation_of(
            thread.app or "", thread.name, line, events, is_spoken=lambda event: id(event) in said
        )

    def begins_item(self, message: Message) -> bool:
        return message.id.endswith(".0")

    def of_input(self, input: Any) -> Sequence[Message]:
        return read_content(to_message(input), None) if input else []

    def fork(
        self, store: Store, thread: ThreadRef, to: ThreadRef, cut: Cut
    ) -> Flow[Callable[[Tx], None]]:
        sessions, session = Sessions(store, FRAMEWORK), (yield from _load(store, thread))
        recorded = encoding.from_scoped((yield from sessions.initial.flow(thread)))
        initial, end = earlier_state.began_with(session, recorded), _end(session.events, cut)
        kept = list(_without_pauses(session.events[:end]))
        first, last = (
            encoding.to_scoped(state, "state")
            for state in (initial, earlier_state.state_after(kept, initial))
        )
        fill = sessions.filling(to, list(map(to_entry, kept)), first, last)
        # The earliest version of each that was saved after the cut.
        later = {
            k: v for e in session.events[end:][::-1] for k, v in e.actions.artifact_delta.items()
        }
        source = Folder(session.app_name, session.user_id, session.id)

        def write(tx: Tx) -> None:
            fill(tx)
            Artifacts(store, FRAMEWORK).copy(
                tx, source, Folder(source.app, source.user, to.name), later
            )

        return write


def _load(store: Store, thread: ThreadRef) -> Flow[Session]:
    if (stored := (yield from Sessions(store, FRAMEWORK).load.flow(thread))) is None:
        raise NotFound(f"Thread {thread.name!r} has been deleted.")
    return to_session(thread.app or "", stored)


def _end(events: Sequence[Event], cut: Cut) -> int:
    """Events without a message stay with the message before them."""
    if cut.dropped:
        return _position(cut.dropped[0])
    # The session may have grown since its messages were read.
    start, active = _position(cut.kept[-1]) + 1 if cut.kept else 0, get_active_events(list(events))
    around = zip(active, calls_around(active), strict=True)
    said = {id(event) for event, calls in around if not calls and ITEMS.read(event)}
    return next((n for n in range(start, len(events)) if id(events[n]) in said), len(events))


def _position(message: Message) -> int:
    return int(message.id.partition(".")[0])


def _without_pauses(events: Sequence[Event]) -> Iterator[Event]:
    """A question that is still open belongs to the source, or both could answer it."""
    answered = {result.id for event in events for result in event.get_function_responses()}
    for event in events:
        is_open = any(is_adks(c) and c.id not in answered for c in event.get_function_calls())
        yield event.model_copy(
            update={"content": None, "long_running_tool_ids": None} if is_open else {}
        )


ARCHIVE = _Archive()

"""What `ledger.threads` makes of the framework's threads.

`messages` leaves out reasoning, approval contents and compaction's summaries, and has the messages
that compaction has excluded. A tool that runs at the provider is an attachment of its reply. An
`after_strategy` stores the thread anew, so its messages get new ids: read them again after each
run.

Beside its messages, a fork has:

- `session.state` as it was before the durable runs that the cut undoes, in whole or in part.
  `OutliveSessionStore.set` keeps no earlier state, so its changes are not undone.
- Standing approval rules, but no pending approvals and no `service_session_id`.
- The copy of a provider with `load_messages=False`, up to the cut.
- No summary of a message that was dropped. What that summary or a window had excluded is shown to
  the model again.
- No checkpoints: they hold pending requests, and nothing ties one to a message.

`delete` removes the messages, state, copies and checkpoints, and so does
`OutliveSessionStore.delete` for the thread that has the session's name.
`OutliveHistoryProvider.clear` removes only the messages.

A workflow keeps no conversation. For its thread `messages` is empty and `fork` raises `UsageError`,
and `list` shows it only while a run is open, or if it has checkpoints. Read what was said from
`ledger.runs.events`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import agent_framework

from outlive import UsageError
from outlive.adapter import Cut, Flow, Message, Store, ThreadRef, TranscriptArchive, Tx
from outlive_agent_framework import encoding, forks, items
from outlive_agent_framework.messages import is_summary


class _Archive(TranscriptArchive):
    def read(self, stored: Any) -> Sequence[Message]:
        """A summary is for the model. The messages that it stands for are still there."""
        message = encoding.load(stored)
        return [] if is_summary(message) else items.read(message)

    def of_input(self, input: Any) -> Sequence[Message]:
        """A workflow may take anything."""
        given = encoding.load(input)
        parts = given if isinstance(given, list) else [given]
        kinds = str, agent_framework.Content, agent_framework.Message
        spoken = agent_framework.normalize_messages(
            [one for one in parts if isinstance(one, kinds)]
        )
        return [message for one in spoken for message in items.read(one)]

    def fork(
        self, store: Store, thread: ThreadRef, to: ThreadRef, cut: Cut
    ) -> Flow[Callable[[Tx], None]]:
        if thread.app is not None:
            raise UsageError(
                f"Thread {thread.name!r} has a workflow's checkpoints and no messages, so there is "
                "nothing to fork. Run the workflow again from one of its checkpoints."
            )
        history = yield from super().fork(store, thread, to, cut)
        rest = yield from store.read(lambda tx: forks.rest(tx, store, thread, to, cut))

        def write(tx: Tx) -> None:
            for each in history, *rest:
                each(tx)

        return write


ARCHIVE = _Archive()

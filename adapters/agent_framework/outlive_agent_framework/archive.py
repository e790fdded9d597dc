"""The framework's threads, for `ledger.threads`."""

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

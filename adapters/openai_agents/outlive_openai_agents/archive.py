"""The SDK's threads, for `ledger.threads`."""

from collections.abc import Callable, Sequence
from typing import Any

from outlive.adapter import Cut, Flow, Message, Store, ThreadRef, TranscriptArchive, Tx
from outlive_openai_agents import next_turn
from outlive_openai_agents.items import ITEMS


class _Archive(TranscriptArchive):
    def read(self, stored: Any) -> Sequence[Message]:
        return ITEMS.read(stored)

    def of_input(self, input: Any) -> Sequence[Message]:
        items = [ITEMS.message(input)] if isinstance(input, str) else input or ()
        return [message for item in items for message in ITEMS.read(item)]

    def fork(
        self, store: Store, thread: ThreadRef, to: ThreadRef, cut: Cut
    ) -> Flow[Callable[[Tx], None]]:
        copy_items = yield from super().fork(store, thread, to, cut)
        copy_handoffs = yield from next_turn.forked(store, thread, to, cut)

        def write(tx: Tx) -> None:
            copy_items(tx)
            copy_handoffs(tx)

        return write


ARCHIVE = _Archive()

"""The SDK's threads, for `ledger.threads`."""

from collections.abc import Sequence
from typing import Any

from outlive.adapter import Message, TranscriptArchive
from outlive_openai_agents.items import ITEMS


class _Archive(TranscriptArchive):
    def read(self, stored: Any) -> Sequence[Message]:
        return ITEMS.read(stored)

    def of_input(self, input: Any) -> Sequence[Message]:
        items = [ITEMS.message(input)] if isinstance(input, str) else input or ()
        return [message for item in items for message in ITEMS.read(item)]


ARCHIVE = _Archive()

"""Pydantic AI's threads, for `ledger.threads`."""

from collections.abc import Sequence
from typing import Any

from outlive.adapter import Message, TranscriptArchive
from outlive_pydantic_ai.history import MESSAGES


class _Archive(TranscriptArchive):
    def read(self, stored: Any) -> Sequence[Message]:
        return MESSAGES.spoken(MESSAGES.load(stored))

    def of_input(self, input: Any) -> Sequence[Message]:
        return MESSAGES.spoken(MESSAGES.of_input(input)[0]) if input else []


ARCHIVE = _Archive()

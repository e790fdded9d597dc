"""`ledger.threads` lists, reads and forks Pydantic AI's threads.

A thread only grows, as in the framework's `ConversationStore`. A history processor trims what the
model is sent, and not what is stored.

- A `ModelResponse` is one message. A `ModelRequest` gives one for each system prompt, user's prompt
  and result, and a fork takes all of those or none.
- A fork with no messages gets the system prompt anew.
- Thinking, native tools, summaries, a validator's feedback and `ToolReturn.content` are not listed.
  Nor is a prompt that a run of your own stored in one request with results.
- The ids of a run's messages can change until it has ended.
"""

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

"""A durable run's stream, for code that was written for the SDK's."""

from collections.abc import AsyncIterator
from typing import cast

from agents import StreamEvent

from outlive import RunStream


class AgentStream(RunStream):
    def stream_events(self) -> AsyncIterator[StreamEvent]:
        """As on `RunResultStreaming`, and all that ChatKit's `stream_agent_response` asks for."""
        return aiter(self)

    @classmethod
    def of(cls, stream: RunStream) -> "AgentStream":
        stream.__class__ = cls
        return cast(AgentStream, stream)

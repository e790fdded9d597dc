"""Every private name of LangGraph that Outlive uses. tests/test_private.py fails when one moves."""

# A saver for delta and transcript channels takes and returns these, which have no public name.
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _Transcript as Transcript
from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite

__all__ = [
    "DeltaSnapshot",
    "Transcript",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
    "is_plumbing",
]


def is_plumbing(channel: str) -> bool:
    """Whether LangGraph made this channel to trigger nodes. Pruning need not keep its writes."""
    return channel.startswith(("branch:", "join:", "__start__", "__pregel_"))

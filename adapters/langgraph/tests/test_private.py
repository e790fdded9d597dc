"""The private parts of LangGraph that Outlive relies on are where it expects them."""

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from outlive_langgraph import private


def test_the_types_of_delta_and_transcript_channels_have_the_fields_that_the_saver_stores():
    assert private.DeltaSnapshot._fields == ("value",)
    assert private.TranscriptRef._fields == ("transcript_id", "head")
    assert private.TranscriptEntry._fields == ("seq", "message_id", "value", "search_text")
    assert private.Transcript._fields == ("transcript_id", "entries", "has_later_entries")
    assert private.TranscriptWrite._fields == (
        *("transcript_id", "base", "head", "entries", "parent_transcript_id", "fork_seq"),
    )


def test_every_channel_but_the_states_own_is_known_as_plumbing():
    builder = StateGraph(MessagesState)
    for name in "abc":
        builder.add_node(name, lambda _: None)
    builder.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "c")
    channels = builder.compile(checkpointer=InMemorySaver()).channels

    assert [name for name in channels if not private.is_plumbing(name)] == ["messages"]

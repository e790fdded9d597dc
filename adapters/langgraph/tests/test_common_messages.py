"""The quick ways to read a message give what the serializer gives."""

import datetime
from dataclasses import dataclass

import ormsgpack
import pytest
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import EXT_PYDANTIC_V1, EXT_PYDANTIC_V2, JsonPlusSerializer

from outlive_langgraph import OutliveSaver, common_messages

T = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
STRICT = JsonPlusSerializer(allowed_msgpack_modules=None)
RAW_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@dataclass
class Order:
    id: int


def changed(message, **fields):
    """As a node may leave it, which no validator has seen."""
    vars(message).update(fields)
    return message


QUICK = [
    *(kind("x" * size) for kind in (HumanMessage, AIMessage) for size in (0, 300, 70_000)),
    SystemMessage("ünï\0\U0001f600", name="rules"),
    SystemMessage("rules"),
    HumanMessage(["a", {"type": "image", "data": b"\xff"}], id=None),
    AIMessage(
        "",
        tool_calls=[{"name": "f", "args": {"a": [1.5, None]}, "id": "c"}],
        invalid_tool_calls=[{"name": "g", "args": "{", "id": "d", "error": "bad"}],
        usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3},
        response_metadata={"model_name": "m"},
    ),
    ToolMessage("done", tool_call_id=""),
    ToolMessage([{"text": "no"}], tool_call_id="c", status="error", artifact={"rows": (1, 2)}),
    ToolMessage("a", tool_call_id="c", artifact=Order(7)),  # which is stored as a dict
    changed(HumanMessage("a"), id=7),
    changed(HumanMessage("a"), content=b"bytes"),
    changed(AIMessage("a"), additional_kwargs={"tool_calls": [RAW_CALL]}),
    changed(AIMessage("a"), tool_calls=[{"name": "f", "args": {}, "id": "c", "extras": {}}]),
    changed(ToolMessage("a", tool_call_id=""), content=17),
]
LEFT_TO_THE_SERIALIZER = [
    HumanMessage("a", mood="calm"),
    HumanMessage("a", additional_kwargs={1: "one"}),
    HumanMessage("a", additional_kwargs={"at": datetime.date(2020, 1, 2)}),
    changed(HumanMessage("a"), content=17),
    changed(HumanMessage("a"), type="ai"),
    AIMessageChunk("a"),
    ChatMessage("a", role="critic"),
    Order(7),
    "text",
]
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")


def state(value):
    """All of a message: its own `==` overlooks ids, types and the order of fields."""
    if not hasattr(value, "model_fields_set"):
        return value
    inner = value.__getstate__()
    return type(value), repr(inner["__dict__"]), inner


def stored(value):
    return b"%b\0%b" % (b"msgpack", STRICT.dumps_typed(value)[1])


def test_a_common_message_is_read_and_rebuilt_as_the_strictest_serializer_reads_it():
    for message in QUICK:
        [expected] = STRICT.loads_typed(STRICT.dumps_typed([message]))
        [found] = common_messages.read(stored([message]))
        assert state(found) == state(expected)
        assert state(common_messages.rebuild(common_messages.mark(found))) == state(expected)


def test_anything_else_is_left_to_the_serializer():
    def written(code, fields):
        inner = ormsgpack.packb([HumanMessage.__module__, "HumanMessage", fields, "method"])
        return b"msgpack\0" + ormsgpack.packb([ormsgpack.Ext(code, inner)])

    fields = HumanMessage("a").model_dump()
    assert common_messages.read(written(EXT_PYDANTIC_V2, fields))
    for data in (
        *(stored([one]) for one in LEFT_TO_THE_SERIALIZER),
        stored(QUICK[:2]),
        stored(QUICK[0]),
        stored(QUICK[:1])[:10],
        stored(QUICK[:1])[:-1],
        written(EXT_PYDANTIC_V1, fields),
        written(EXT_PYDANTIC_V2, {"content": "a", "id": "from an older version"}),
        written(EXT_PYDANTIC_V2, {**fields, "content_blocks": ["b"]}),
    ):
        assert common_messages.read(data) is None


@pytest.mark.parametrize(
    "serde",
    [
        STRICT,
        JsonPlusSerializer(allowed_msgpack_modules=[Order]),
        JsonPlusSerializer(__unpack_ext_hook__=lambda code, data: len(data)),
    ],
    ids=["strict", "allowing", "hooked"],
)
def test_every_read_of_a_saver_gives_what_its_serializer_gives(sqlite_ledger, serde):
    values = {"common": QUICK, "mixed": QUICK + LEFT_TO_THE_SERIALIZER}
    checkpoint = {**empty_checkpoint(), "channel_values": values}
    OutliveSaver(sqlite_ledger).put(T, checkpoint, {}, {})
    saver = OutliveSaver(sqlite_ledger, serde=serde)
    reads = [saver.get(T)["channel_values"] for _ in range(3)]  # cold, keeping, and warm

    for channel, value in values.items():
        expected = list(map(state, serde.loads_typed(serde.dumps_typed(value))))
        assert [list(map(state, read[channel])) for read in reads] == [expected] * 3

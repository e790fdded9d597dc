import collections
import dataclasses
import datetime as dt
import threading
from decimal import Decimal

import pytest
from agent_framework import (
    AgentExecutorResponse,
    AgentResponse,
    AgentSession,
    ChatResponse,
    Content,
    Message,
    WorkflowEvent,
)
from pydantic import BaseModel, ConfigDict

from outlive import UnstorableValue, values
from outlive_agent_framework import encoding


class Verdict(BaseModel):
    cents: Decimal


class Case(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    said: list[Message]


@dataclasses.dataclass(frozen=True, slots=True)
class Draft:
    message: Message


class Signed(Message):
    pass


def stored(value):
    return encoding.load(values.loads(values.dumps(encoding.dump(value))))


def shape(value):
    """Every type and attribute, since few of the framework's classes compare by value."""
    if isinstance(value, dict):
        return type(value), {key: shape(item) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [shape(item) for item in value]
    if isinstance(value, Draft):
        return Draft, shape(value.message)
    if type(value).__module__.startswith(("agent_framework", __name__)):
        return type(value), shape({k: v for k, v in vars(value).items() if k[:2] != "__"})
    return type(value), value


def conversation(raw=None):
    call = Content.from_function_call("c1", "refund", arguments={"@": 1, "$": (dt.date.max,)})
    cited = [{"type": "citation", "title": "a"} | ({"raw_representation": raw} if raw else {})]
    return [
        Message("user", ["", Content.from_data(b"\0", "image/png")], message_id="m1"),
        Message("assistant", [call, Content.from_function_approval_request("a1", call)]),
        Message("tool", [Content.from_function_result("c1", result="no", exception="KeyError")]),
        Signed(
            "assistant",
            [Content.from_text('{"cents": 5}', annotations=cited, raw_representation=raw)],
            additional_properties={"@": "Message", "seen": {1, 2}},
            raw_representation=raw,
        ),
    ]


def everything(raw=None):
    said, session = conversation(raw), AgentSession(session_id="s", service_session_id="theirs")
    session.state = {"in_memory": {"messages": said}, 7: Decimal("1.10")}
    reply = ChatResponse(messages=said, response_format=Verdict, additional_properties={"a": 1})
    answer = AgentResponse(messages=said, value=Verdict(cents=5), raw_representation=raw)
    return [
        session,
        reply,
        reply.to_updates()[:1],
        AgentExecutorResponse("writer", answer, full_conversation=said),
        WorkflowEvent.request_info("r1", "asker", Draft(said[-1]), list[Message]),
        Case(said=said),
        collections.deque(said, maxlen=9),
        collections.defaultdict(list, ann=said),
    ]


def test_a_value_comes_back_with_its_types_and_without_the_providers_own_objects():
    given = everything(raw=threading.Lock())
    back = stored(given)
    assert shape(back) == shape(everything())
    assert back[1].value == Verdict(cents=5)
    assert given[5].said[-1].raw_representation is not None


def test_a_message_is_stored_as_plain_json_without_its_empty_fields():
    assert encoding.dump(Message("user", ["hi"])) == {
        "@": "Message",
        "role": "user",
        "contents": [{"@": "Content", "type": "text", "text": "hi"}],
    }


def test_loaded_messages_share_none_of_their_empty_fields():
    first = stored([Message("user"), Message("user", ["a"])])
    first[0].contents.append("changed")
    first[0].additional_properties["changed"] = first[1].contents[0].additional_properties["a"] = 1
    again = [Message("user"), Message("user", ["a"])]
    assert first[1].additional_properties == {}
    assert shape(stored(again)) == shape(again)


def test_what_cannot_be_stored_is_refused_by_its_place():
    held = Message("user", ["hi"], additional_properties={"lock": threading.Lock()})
    with pytest.raises(UnstorableValue, match=r"draft.*additional_properties.*lock"):
        encoding.dump(Draft(held), "draft")
    held.additional_properties = {"itself": held}
    with pytest.raises(UnstorableValue, match="contains itself"):
        encoding.dump(held)

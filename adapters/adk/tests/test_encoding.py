import pytest
from google.adk.events import Event
from google.genai import types

from outlive import UnstorableValue
from outlive_adk import encoding

TEXT = types.Part(text="one")
IMAGE = types.Part.from_bytes(data=b"\xff\x00", mime_type="image/png")


@pytest.mark.parametrize("role", ["user", None])
@pytest.mark.parametrize(
    "parts",
    [[TEXT], [TEXT, types.Part(text="")], [TEXT, IMAGE], [types.Part(text="a", thought=True)]],
)
def test_a_message_loads_exactly_as_adk_would_validate_it(parts, role):
    content = types.Content(parts=parts, role=role)
    event = Event(author="a", content=content, long_running_tool_ids={"c"}, state={"n": 1.0})
    data = encoding.dump(event, Event, "event")
    ours, again, theirs = (
        *(encoding.load(data, Event) for _ in "12"),
        Event.model_validate_json(data),
    )
    assert ours == theirs == event
    assert ours.model_dump(exclude_unset=True) == theirs.model_dump(exclude_unset=True)
    ours.content.parts[0].text = "changed"
    assert again == theirs


@pytest.mark.parametrize("spoil", [{"role": 5}, {"parts": [TEXT, 5]}, {"parts": [{"text": 5}]}])
def test_a_message_with_a_wrong_type_is_still_refused(spoil):
    event = Event(author="a", content=types.Content(parts=[TEXT]))
    vars(event.content).update(spoil)
    with pytest.raises(UnstorableValue, match=r"event\.content"):
        encoding.dump(event, Event, "event")

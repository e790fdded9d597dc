"""What a session drops from the events of a node: types that JSON lacks, and temporary state.

A finished node does not run again, so the run's record keeps these for the nodes after it.
"""

from typing import Any

from google.adk.events import Event

from outlive.adapter import values
from outlive_adk.changes import TEMP, restored, split, storable
from outlive_adk.notes import Notes


async def keep(notes: Notes, event: Event) -> None:
    """Call before the event is stored."""
    if "/" not in event.node_info.path:
        return  # the root always starts over
    delta = event.actions.state_delta
    state, temporary = split({k: v for k, v in delta.items() if k.startswith(TEMP) or _is_rich(v)})
    results = [response.response for response in event.get_function_responses()]
    parts = {"output": event.output, "results": results}
    found = {name: storable(value) for name, value in parts.items() if _is_rich(value)}
    if found or state or temporary:
        note = {**found, "state": state | temporary}
        await notes.keep(f"typed {event.id}", "state", note, temporary=True)


def as_it_was(notes: Notes, stored: Event) -> Event:
    event = stored.model_copy(deep=True)
    if (note := notes.get(f"typed {event.id}")) is not None:
        event.actions.state_delta.update(restored(note["state"]))
        if "output" in note:
            event.output = values.restore(note["output"])
        results = values.restore(note.get("results", ()))
        for response, result in zip(event.get_function_responses(), results, strict=False):
            response.response = result
    return event


def _is_rich(value: Any) -> bool:
    if type(value) is dict:
        return any(type(key) is not str or _is_rich(part) for key, part in value.items())
    if type(value) is list:
        return any(map(_is_rich, value))
    return value is not None and type(value) not in (str, int, float, bool)

"""What a thread's history lacks after an abnormal end, and must have before the next message."""

from typing import Any

from agents import ItemHelpers

from outlive import StepKind
from outlive.adapter import Attempt, Unfinished, call_outcomes, split_unstored, unfinished_before
from outlive_openai_agents import call_items

START = "history"
"""In a run's record, from its first write to the thread: what the thread held before."""


async def missing_items(attempt: Attempt, history: list[Any]) -> list[Any]:
    """Outputs for the open calls, then the messages of runs that never got to store theirs."""
    begun, unstored = await split_unstored(await unfinished_before(attempt), _has_stored)
    items = [item for run in unstored for item in ItemHelpers.input_to_new_input_list(run.input)]
    outputs = await _outputs(attempt, _open_calls(history), [run.id for run in begun])
    return [*outputs, *(item for item in items if "role" in item)]


async def _outputs(attempt: Attempt, calls: list[Any], run_ids: list[str]) -> list[Any]:
    """What is true of each of these calls, which those runs left open."""
    ids = [call["call_id"] for call in calls]
    told = await call_outcomes(attempt.store, attempt.caller, ids, run_ids)
    return call_items.closing((call, told[call["call_id"]].text) for call in calls)


def _has_stored(run: Unfinished) -> bool:
    return (StepKind.NOTE, START) in run.journal


def _open_calls(history: list[Any]) -> list[Any]:
    """Those since the last user message. An output for an older one would be out of place."""
    answered, found = set(), []
    for item in reversed(history):
        if not isinstance(item, dict) or (
            item.get("role") == "user" and not call_items.is_note(item)
        ):
            break
        if call_items.is_output(item):
            answered.add(item.get("call_id"))
        elif call_items.is_call(item) and item["call_id"] not in answered:
            answered.add(item["call_id"])
            found.append(item)
    return found[::-1]

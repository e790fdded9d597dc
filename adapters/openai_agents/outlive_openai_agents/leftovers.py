"""What a thread's history lacks after an abnormal end, and must have before the next message."""

from typing import Any

from agents import ItemHelpers

from outlive import StepKind
from outlive.adapter import Attempt, Unfinished, call_outcomes, split_unstored, unfinished_before

START = "history"
"""In a run's record, from its first write to the thread: what the thread held before."""


async def missing_items(attempt: Attempt, history: list[Any]) -> list[Any]:
    """Outputs for the open calls, then the messages of runs that never got to store theirs."""
    begun, unstored = await split_unstored(await unfinished_before(attempt), _has_stored)
    items = [item for run in unstored for item in ItemHelpers.input_to_new_input_list(run.input)]
    outputs = await _outputs(attempt, _open_calls(history), [run.id for run in begun])
    return [*outputs, *(item for item in items if "role" in item)]


async def _outputs(attempt: Attempt, call_ids: list[str], run_ids: list[str]) -> list[Any]:
    """What is true of each of these calls, which those runs left open."""
    told = await call_outcomes(attempt.store, attempt.caller, call_ids, run_ids)
    return [
        {"type": "function_call_output", "call_id": call_id, "output": told[call_id].text}
        for call_id in call_ids
    ]


def _has_stored(run: Unfinished) -> bool:
    return (StepKind.NOTE, START) in run.journal


def _open_calls(history: list[Any]) -> list[str]:
    """Those since the last user message. An output for an older one would be out of place."""
    answered, found = set(), []
    for item in reversed(history):
        if not isinstance(item, dict) or item.get("role") == "user":
            break
        if item.get("type") == "function_call_output":
            answered.add(item["call_id"])
        elif item.get("type") == "function_call" and item["call_id"] not in answered:
            answered.add(item["call_id"])
            found.append(item["call_id"])
    return found[::-1]

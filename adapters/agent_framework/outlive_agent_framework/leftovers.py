"""What a thread's history lacks after an abnormal end, and must have before the next message."""

from agent_framework import Content, Message

from outlive import StepKind
from outlive.adapter import Attempt, Unfinished, call_outcomes, split_unstored, unfinished_before
from outlive_agent_framework import messages

START = "history"
"""In a run's record, from its first write to the thread: what the thread held before."""


async def missing_messages(attempt: Attempt, history: list[Message]) -> list[Message]:
    """Results for the open calls, then the messages of runs that never got to store theirs."""
    begun, unstored = await split_unstored(await unfinished_before(attempt), _has_stored)
    calls = {call.call_id or "": call for call in messages.open_calls(history)}
    told = await call_outcomes(attempt.store, attempt.caller, calls, [run.id for run in begun])
    results = [
        Content.from_function_result(call_id, id=call.id, result=told[call_id].text)
        for call_id, call in calls.items()
    ]
    said = [one for run in unstored for one in _input_of(run) if one.role != "tool"]
    return [Message("tool", results), *said] if results else said


def _has_stored(run: Unfinished) -> bool:
    return (StepKind.NOTE, START) in run.journal


def _input_of(run: Unfinished) -> list[Message]:
    """A job or a workflow on the same thread may have any input, which is no message."""
    is_ours = isinstance(run.input, list) and all(
        isinstance(one, dict) and one.get("@") == "Message" for one in run.input
    )
    return messages.of_input(run.input) if is_ours or isinstance(run.input, str) else []

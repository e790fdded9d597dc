"""The framework's approvals and deferred calls, as waits."""

from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    ToolApproved,
    ToolDenied,
    ToolFailed,
)

from outlive import WaitKind, WaitStatus
from outlive.adapter import Loop


async def decided(turns: Loop[Any], requests: DeferredToolRequests) -> DeferredToolResults:
    """Results for the calls whose waits have closed. `turns.park` must follow, for the others."""
    results = DeferredToolResults()
    for call in (*requests.approvals, *requests.calls):
        id, approval = call.tool_call_id, call in requests.approvals
        kind = WaitKind.APPROVAL if approval else WaitKind.QUESTION
        shown: dict[str, Any] = (
            {"metadata": requests.metadata[id]} if requests.metadata.get(id) else {}
        )
        if (wait := await turns.asked(id, kind, call.args_as_dict(), **shown)) is None:
            continue
        if wait.status is WaitStatus.APPROVED:
            results.approvals[id] = ToolApproved(override_args=wait.answer or None)
        elif wait.status is WaitStatus.ANSWERED:
            results.calls[id] = wait.answer
        elif approval:
            results.approvals[id] = ToolDenied(wait.refusal)
        else:
            results.calls[id] = ToolFailed(wait.refusal)
        if wait.answered_by:
            results.answered_by[id] = wait.answered_by
    return results

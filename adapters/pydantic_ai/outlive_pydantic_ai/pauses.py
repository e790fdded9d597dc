"""In a durable run, approvals and deferred calls become waits, also in an agent that a tool runs.

`requires_approval=True`, `ApprovalRequired` and `.approval_required()` become an approval. Close it
with `ledger.waits.approve` or `reject`. An approver's edit, given as `args=`, is checked against
the tool's parameters. Raise `ApprovalRequired` before the tool acts, because it is called again.

`CallDeferred`, or a call of an `ExternalToolset`, becomes a question with the call's `tool` and
`args`. Close it with `ledger.waits.answer` or `reject`. It takes any result, since only the model
reads that. An effect that raises `CallDeferred` has started its job, and counts as done.

- The exception's metadata is in `wait.payload["metadata"]`.
- A reply's waits open together, once its other calls have ended. Each call goes on when its own
  wait is answered.
- Your `HandleDeferredToolCalls` comes first, and only what it leaves becomes a wait.
- `output_type` need not include `DeferredToolRequests`.
"""

from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolApproved,
    ToolDenied,
    ToolFailed,
)

from outlive import WaitKind, WaitStatus
from outlive.adapter import Loop, Signature
from outlive_pydantic_ai.guarding import validator_of


async def decided(
    turns: Loop[Any], ctx: RunContext[Any], requests: DeferredToolRequests
) -> DeferredToolResults:
    """Results for the calls whose waits have closed. `turns.park` must follow, for the others."""
    results = DeferredToolResults()
    for call in (*requests.approvals, *requests.calls):
        id, approval = call.tool_call_id, call in requests.approvals
        kind = WaitKind.APPROVAL if approval else WaitKind.QUESTION
        shown: dict[str, Any] = (
            {"metadata": requests.metadata[id]} if requests.metadata.get(id) else {}
        )
        shown["accepts"] = _signature_of(call.tool_name, ctx) if approval else None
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


def _signature_of(name: str, ctx: RunContext[Any]) -> Signature | None:
    tools = ctx.tool_manager.tools if ctx.tool_manager else None
    if (tool := (tools or {}).get(name)) is None:
        return None
    return Signature(schema=tool.tool_def.parameters_json_schema, validate=validator_of(tool, ctx))

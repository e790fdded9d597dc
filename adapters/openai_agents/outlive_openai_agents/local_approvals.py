"""Approvals and safety checks of local tools: a handler's verdict is recorded, or else a wait."""

from collections.abc import Mapping
from typing import Any

from agents import Agent, ToolApprovalItem, UserError
from agents.tool import ComputerToolSafetyCheckData

from outlive import Wait, WaitKind, WaitStatus
from outlive_openai_agents import encoding, private
from outlive_openai_agents.local_tools import Args, LocalCall, names_of, result_of
from outlive_openai_agents.noting import noted
from outlive_openai_agents.places import Call, Scope


class Approval:
    def __init__(self, scope: Scope, call: Call, local: LocalCall, agent: Agent[Any]) -> None:
        self._scope, self._call, self._local, self._agent = scope, call, local, agent
        self._name = names_of(local.tool)[0]
        self._item = ToolApprovalItem(agent=agent, raw_item=local.item, tool_name=local.tool.name)

    async def arguments(self) -> Args:
        """Those to go ahead with. After a rejection the runner does not come to the tool."""
        local = self._local
        verdict = await self._verdict()
        if verdict["approve"] is None:
            wait = await self._wait(self._call.key, local.args)
            if wait.status is WaitStatus.APPROVED:
                return dict(wait.answer or local.args)
            has_expired = wait.status is WaitStatus.EXPIRED
            verdict = {"approve": False, "reason": wait.refusal if has_expired else wait.answer}
        if not verdict["approve"]:
            local.context.reject_tool(self._item, rejection_message=verdict["reason"] or None)
        return local.args

    async def _verdict(self) -> dict[str, Any]:
        """Decided once: a replay must neither skip a rejection nor ask about what is done."""
        scope, call, local = self._scope, self._call, self._local
        key, name = f"{call.key} needs approval", f"approval of {self._name}"
        is_moot = local.needs_approval is False and self._standing()["approve"] is None
        if not scope.attempt.has_record(key) and (is_moot or scope.attempt.has_record(call.key)):
            return {"approve": True}
        verdict = await noted(scope, key, name, self._ask_the_rule, call=call)
        key = f"{call.key} on approval"
        # A handler that is new does not take over a question that a person has been asked.
        is_handled = local.on_approval is not None and call.key not in scope.attempt.trail.marks
        if verdict["approve"] is None and (is_handled or scope.attempt.has_record(key)):
            verdict = await noted(scope, key, name, self._ask_the_handler, call=call)
        return verdict

    def _standing(self) -> dict[str, Any]:
        """What code has decided through the context, as with `always_approve`."""
        context, about = self._local.context, (self._local.tool.name, self._local.id)
        return {
            "approve": context.get_approval_status(*about, current_invocation=self._item),
            "reason": context.get_rejection_message(*about, existing_pending=self._item),
        }

    async def _ask_the_rule(self) -> dict[str, Any]:
        local, is_needed = self._local, False
        for subject in local.subjects:
            if is_needed or self._standing()["approve"] is not None:
                break
            is_needed = await private.says_yes(
                local.needs_approval, local.context, subject, local.id
            )
        verdict = self._standing()
        return verdict if is_needed or verdict["approve"] is not None else {"approve": True}

    async def _ask_the_handler(self) -> dict[str, Any]:
        said = await result_of(self._local.on_approval, self._local.context, self._item)
        if not isinstance(said, Mapping) or not isinstance(said.get("approve"), bool):
            return self._standing()
        reason = said.get("reason")
        return {"approve": said["approve"], "reason": reason if isinstance(reason, str) else None}

    async def safety_checks(self) -> None:
        """Returns once all are acknowledged. Otherwise it fails the run, as the runner does."""
        scope, call, local = self._scope, self._call, self._local
        key, checks = f"{call.key} safety checks", local.item.pending_safety_checks
        is_handled = local.tool.on_safety_check and f"{key} wait" not in scope.attempt.trail.marks

        async def ask_the_handler() -> bool:
            for check in checks:
                data = ComputerToolSafetyCheckData(local.context, self._agent, local.item, check)
                if not await result_of(local.tool.on_safety_check, data):
                    return False
            return True

        refusal = "Computer tool safety check was not acknowledged"
        if is_handled or scope.attempt.has_record(key):
            if not await noted(scope, key, "safety checks", ask_the_handler, call=call):
                raise UserError(refusal)
            return
        # Without arguments to edit: the checks are about these very actions.
        shown = [encoding.dump_item(check) for check in checks]
        wait = await self._wait(f"{key} wait", None, safety_checks=shown)
        if wait.status is not WaitStatus.APPROVED:
            raise UserError(f"{refusal}. {wait.refusal}")

    async def _wait(self, key: str, editable: Args | None, **more: Any) -> Wait:
        scope = self._scope
        shown = {"tool": self._name, "args": self._local.args, "agent": scope.agent} | more
        about: dict[str, Any] = {"payload": shown, "tool": self._name, "args": editable}
        about["accepts"] = None if editable is None else self._local.signature()
        wait: Wait = await scope.replay.decided.aio(
            key, WaitKind.APPROVAL, place=self._call.place, after_siblings=True, **about
        )
        return wait

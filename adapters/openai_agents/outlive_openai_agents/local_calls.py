"""A local tool's call in a durable run: approved, guarded, and recorded or answered from that.

These tools have no guardrails, in which to ask, and a computer is not even told which call it
serves. So this stands between the runner's plan and its execution of each call.
"""

import copy
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from agents import Agent

from outlive import EffectError, Refused, TryAgain, WaitFor
from outlive.adapter import Arguments, Tool, ToolCall, aguard, tool_raised, values
from outlive_openai_agents import encoding, guarding, local_tools, private
from outlive_openai_agents.local_approvals import Approval
from outlive_openai_agents.local_tools import Args, ComputerCall, LocalCall, Perform
from outlive_openai_agents.noting import noted
from outlive_openai_agents.places import Call, Scope, current_call, inside, scope_of
from outlive_openai_agents.recording import Outputs

_RAISED = "raised"
"""In an effect's result, what its tool reported in place of one."""

_driver: ContextVar["_Running | None"] = ContextVar("outlive_openai_computer", default=None)


@functools.cache
def install() -> None:
    private.wrap_local_calls(_execute)
    private.wrap_computer_actions(_drive)
    private.wrap_plans(_is_serial)


def _is_serial(agent: Agent[Any]) -> bool:
    """With `keep=`, so that each change to the context belongs to one call."""
    return (scope := scope_of(agent)) is not None and bool(scope.shared.context.kept.names)


async def _execute(
    planned: Any,
    slot: str,
    agent: Agent[Any],
    context: Any,
    execute: Callable[[Any], Awaitable[Any]],
) -> Any:
    if (scope := scope_of(agent)) is None:
        token = _driver.set(None)
        try:
            return await execute(planned)
        finally:
            _driver.reset(token)
    local = local_tools.KINDS[slot](getattr(planned, slot), planned.tool_call, context)
    call = scope.calls[local.id]
    running = _Running(scope, call, local)
    call.started, tokens = True, (current_call.set(call), _driver.set(running))
    try:
        async with scope.replay.busy(call.place):
            tool = await running.prepare(Approval(scope, call, local, agent))
            return await execute(dataclasses.replace(planned, **{slot: tool}))
    finally:
        call.has_result.set()
        current_call.reset(tokens[0])
        _driver.reset(tokens[1])


async def _drive(item: Any, act: Callable[[Any], Awaitable[str]]) -> str:
    running = _driver.get()
    return await (act(item) if running is None else running.drive(act))


class _Failure(Exception):
    """The runner shows the model its text, as the tool's error."""


class _Running:
    def __init__(self, scope: Scope, call: Call, local: LocalCall) -> None:
        self._scope, self._call, self._local, self._args = scope, call, local, local.args
        self._names = local_tools.names_of(local.tool)

    async def prepare(self, approval: Approval) -> Any:
        """The tool that the runner is to use for this call."""
        local = self._local
        if not isinstance(local, ComputerCall):
            self._args = await approval.arguments()
            tool = local.acting_through(self._act)
        else:
            tool = copy.copy(local.tool)
            if local.item.pending_safety_checks:
                await approval.safety_checks()
                tool.on_safety_check = lambda _: True
        if (extract := getattr(tool, "custom_data_extractor", None)) is not None:
            tool.custom_data_extractor = functools.partial(self._extract, extract)
        return tool

    async def _extract(self, extract: Callable[[Any], Any], data: Any) -> Any:
        key, name = f"{self._call.key} custom data", f"custom data of {self._names[0]}"
        work = functools.partial(local_tools.result_of, extract, data)
        return await noted(self._scope, key, name, work, call=self._call)

    async def _act(self, perform: Perform) -> Any:
        result = await self._recorded(perform)
        if "edit" in result:
            self._scope.edits[self._call.id] = result["edit"]
        if result.get("failed") and self._local.tells_errors:
            raise _Failure(result["output"])
        return result["output"]

    async def drive(self, act: Callable[[Any], Awaitable[str]]) -> str:
        """A computer's actions, and then its screen."""
        local, call, screens = self._local, self._call, []
        assert isinstance(local, ComputerCall)

        async def perform(args: Args) -> None:
            screens.append(await act(local.item_with(args["actions"])))

        async def look() -> str:
            # The actions may have been settled by a person, or refused, or done before a crash.
            return screens[-1] if screens else await act(local.item_with([{"type": "screenshot"}]))

        result = await self._recorded(perform)
        told = result["output"] if result.get("failed") else None
        if note := " ".join(filter(None, [told, result.get("edit")])):
            self._scope.edits[call.id] = note
        return await noted(self._scope, f"{call.key} screenshot", "screenshot", look, call=call)

    async def _recorded(self, perform: Perform) -> dict[str, Any]:
        scope, call, name = self._scope, self._call, self._names[0]
        scope.attempt.is_rooted = True  # a computer is made anew for each attempt
        asked = ToolCall(
            call.key, name, call.place.call_id or call.id, request=name, own_id=call.id
        )

        async def run() -> dict[str, Any]:
            assert asked.place is not None
            await scope.after_recorded_calls(call)
            with results.working(), inside(None, asked.place):
                try:
                    output = await self._guarded(perform)
                except Exception as error:
                    if not self._local.tells_errors:
                        raise
                    return results.refusal(tool_raised(error) or self._local.error_text(error))
            if isinstance(output, dict) and output.keys() == {_RAISED}:
                return results.refusal(output[_RAISED])
            return {"output": output}

        with Outputs(scope, call.key) as results:
            result = await scope.replay.call(asked, run, results, place=call.place)
        call.has_result.set()
        return result

    async def _guarded(self, perform: Perform) -> Any:
        local, policies = self._local, self._scope.policies
        tool = Tool(self._names, local.functions)
        declared = tool.policy(policies)
        policy = declared or tool.policy(policies, guarding.EVERY_TOOL)
        if policy is None or (isinstance(local, ComputerCall) and local.only_looks):
            return await perform(self._args)
        ignored = {name: value for name, value in self._args.items() if name in policy.ignore}

        async def send(args: Args) -> Any:
            try:
                return encoding.dump_value(await perform(args | ignored))
            except (EffectError, Refused, TryAgain, WaitFor):
                raise
            except Exception as error:
                # This is how an editor says that a patch does not fit: a report, like an exit code.
                if declared is not None or not local.tells_errors:
                    raise
                return values.capture({_RAISED: local.error_text(error)})

        store, name = self._scope.attempt.store, policy.name or self._names[0]
        asked = Arguments(self._args, signature=local.signature)
        return values.restore(await aguard(store, policy, name, asked, send))

"""What the guard needs to know about this framework."""

from collections.abc import Mapping
from typing import Any

from agent_framework import FunctionInvocationContext, FunctionTool
from agent_framework.exceptions import UserInputRequiredException

from outlive import UnstorableValue, UsageError
from outlive.adapter import Attempt, ContextWatch, FrameworkHooks, calling_task, current_attempt
from outlive_agent_framework import changes, encoding, places, wiring
from outlive_agent_framework.changes import Changes
from outlive_agent_framework.executor_state import AtWork, Held, Watch, at_work, restore_seen
from outlive_agent_framework.recording import current_call


class _Watch(ContextWatch):
    """An effect can be in the record while the call around it is not, or has to run again."""

    def __init__(
        self, attempt: Attempt, call: str, state: dict[str, Any], context: FunctionInvocationContext
    ) -> None:
        self._attempt, self._call = attempt, f"{attempt.key.hex()} {call}"
        self._made, self._context = Changes(state), context
        self._offered = self._tools()

    def _tools(self) -> list[str]:
        return [tool.name for tool in self._context.tools or () if isinstance(tool, FunctionTool)]

    def changes(self) -> Any:
        before, now = self._offered, self._tools()
        try:
            state = self._made.stored()
        except UnstorableValue:  # the effect is done all the same. Its call then stops the run.
            return None
        made = {
            "state": state,
            "removed": [name for name in before if name not in now],
            "added": [name for name in now if name not in before],
        }
        return {"call": self._call, **made} if any(made.values()) else None

    def reapply(self, stored: Any) -> None:
        # Another call with this intent had another state, whose values would undo this one's.
        if not isinstance(stored, dict) or stored.get("call") != self._call:
            return
        changes.apply(self._made.state, stored["state"])
        tool = self._context.function
        if stored["removed"]:
            self._context.remove_tools(stored["removed"])
        for name in (name for name in stored["added"] if name not in self._offered):
            if (added := wiring.tools_named_by(tool.func).get(name)) is None:
                self._attempt.stop(UsageError(_MADE_INSIDE.format(tool.name, name)))
            self._context.add_tools([added])


class _ExecutorWatch(ContextWatch):
    """For an effect in a handler. If another task has called it, a change could be a third's."""

    def __init__(self, attempt: Attempt, work: AtWork) -> None:
        self._attempt, self._call = attempt, f"{attempt.key.hex()} {work.key}"
        self._executor, self._is_sure = work.executor, work.task is calling_task()
        self._watch = Watch(work.executor, None, work.shared)

    def changes(self) -> Any:
        try:
            made = self._made()
        except UnstorableValue:
            return {"call": self._call}
        return made and {"call": self._call, **({"made": made} if self._is_sure else {})}

    def _made(self) -> Any:
        self._watch.overlook_live_objects()
        made = self._watch.seen(held := Held(self._executor, None), {})
        return encoding.dump({"values": held.values, **made}) if made else None

    def reapply(self, stored: Any) -> None:
        if not isinstance(stored, dict) or stored.get("call") != self._call:
            return
        if "made" in stored:
            restore_seen(self._executor, None, encoding.load(stored["made"]))
        elif not self._attempt.trail.record.allowed:
            self._attempt.diverged(
                f"executor {self._executor.id!r} changed during an effect, which does not run "
                "again. Make such changes in the handler, or await the effect there directly"
            )


_MADE_INSIDE = (
    "{} added {} inside an effect, which does not run again, and a replay cannot find that tool. "
    "Define it outside the effect, or add it in a tool that is no effect and calls this one."
)


class _Hooks(FrameworkHooks):
    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        return isinstance(value, FunctionInvocationContext)

    def is_pause(self, error: BaseException) -> bool:
        return isinstance(error, UserInputRequiredException)

    def watch(self, injected: Mapping[str, Any]) -> ContextWatch | None:
        recording, call = places.current(), current_call.get()
        work, attempt = at_work.get(), current_attempt()
        if attempt and call is None and work and work.task:
            is_its_method = any(value is work.executor for value in injected.values())
            if is_its_method or work.task is calling_task():
                return _ExecutorWatch(attempt, work)
        if recording is None or call is None or call.state is None:
            return None
        return _Watch(recording.replay.attempt, call.key, call.state, call.context)


HOOKS = _Hooks()

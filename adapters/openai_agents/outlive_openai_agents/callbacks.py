"""Hooks, and the application's other callbacks, which a replay skips once they have finished.

A hook may call effects and wait for approvals. It runs again only if its record cannot bring back
what it did. That is so if it put a live object in the context, or if it changed its own attributes,
the agent, or the input, response or result that it was handed. It can tell:

```python
class Timing(RunHooks):
    async def on_agent_start(self, context, agent):
        self.began = time.monotonic()  # so this hook runs again
        if not current_run().replaying:
            log.info("%s started", agent.name)
```

Its effects are then answered from the record, and its changes to the context count once. If it
comes to another effect, the run stops as diverged. An object that is still in memory has kept its
attributes, so its hooks do not run again for their sake.

A `Handoff` whose own `on_invoke_handoff` finds the agent runs again too. So do all hooks and output
guardrails of a run that was begun on schema revision 0001.
"""

import contextlib
import copy
import inspect
import uuid
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from agents import Agent, FunctionTool, Handoff, RunContextWrapper
from agents.lifecycle import AgentHooksBase, RunHooksBase

from outlive import StepKind, UnstorableValue
from outlive.adapter import values
from outlive_openai_agents import next_turn, private
from outlive_openai_agents.noting import Noting, noted
from outlive_openai_agents.places import Scope, Shared, current_scope

T = TypeVar("T")

_UNRECORDED = "unrecorded hooks"


async def decide_on_recording(shared: Shared) -> None:
    """A run begun before hooks were recorded keeps their effects in its scopes' own places.

    Anywhere else those would not be found, and would be sent again. So its hooks stay there, and
    run on every replay.
    """
    attempt, record = shared.replay.attempt, shared.replay.attempt.trail.record
    if not record.marks and (record.has_untraced or attempt.has_record("run/0")):
        await attempt.record.aio(_UNRECORDED, None, kind=StepKind.NOTE, name=_UNRECORDED)
    shared.records_hooks = not attempt.has_record(_UNRECORDED)


def _recording_scope() -> Scope | None:
    scope = current_scope.get()
    return scope if scope is not None and scope.shared.records_hooks else None


async def _result_of(fn: Callable[..., Any], *args: Any) -> Any:
    result = fn(*args)
    return await result if inspect.isawaitable(result) else result


class _Hook(Noting[Any]):
    """It runs again if it changed its own object or what it was handed, or set a live object."""

    makes_good = True

    def __init__(self, scope: Scope, key: str) -> None:
        super().__init__(scope, key)
        self._observer = scope.shared.context.observer
        self.has_changed = self.has_changed_itself = False

    async def watching(self, work: Callable[[], Awaitable[T]], objects: Sequence[Any]) -> T:
        observer = self._observer
        itself = observer.see(objects[0])
        data = [each for each in objects[1:] if not isinstance(each, Agent | FunctionTool)]
        before, parts = [observer.see(each) for each in data], _parts_of_agents(objects)
        result = await work()
        self.has_changed_itself = any(observer.between(itself, observer.see(itself.value)))
        self.has_changed = list(map(id, parts)) != list(map(id, _parts_of_agents(objects))) or any(
            any(observer.between(old, observer.see(old.value))) for old in before
        )
        return result

    def encode(self, value: Any) -> Any:
        return None

    def must_run_again(self) -> bool | str:
        if self.has_changed or (self.work is not None and self.work.is_incomplete):
            return True
        return self.has_changed_itself and (self.owner or True)


_names: dict[int, str] = {}


def _name_of(hooks: object) -> str:
    """An object that still holds what a hook did to it must not have that done again."""
    if id(hooks) not in _names:
        _names[id(hooks)] = uuid.uuid4().hex
        weakref.finalize(hooks, _names.pop, id(hooks), None)
    return _names[id(hooks)]


def _parts_of_agents(objects: Sequence[Any]) -> list[object]:
    """No deeper, since an agent leads to models and servers that others are using."""
    parts: list[object] = []
    for each in objects:
        if isinstance(each, Agent):
            parts += [*vars(each).values(), *each.tools, *each.handoffs]
            parts += vars(each.model_settings).values()
            parts += [getattr(tool, "is_enabled", None) for tool in each.tools]
    return parts


class _Recorded:
    """Stands in for the application's hooks, of which it records those that are overridden."""

    def __init__(self, hooks: Any, base: type, whose: str) -> None:
        self._hooks = hooks
        for name, default in vars(base).items():
            hook = getattr(hooks, name) if name.startswith("on_") else default
            if getattr(hook, "__func__", hook) is not default:
                setattr(self, name, self._recorded(hook, f"{whose} {name}"))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_hooks"), name)

    def _recorded(self, hook: Callable[..., Any], name: str) -> Callable[..., Awaitable[None]]:
        async def run(*args: Any, **kwargs: Any) -> None:
            if (scope := _recording_scope()) is None:
                await hook(*args, **kwargs)
                return
            context, *handed = *args, *kwargs.values()
            call = scope.call_of(context) if "on_tool" in name else None
            key = f"{call.key} {name}" if call else scope.turn.key(name)
            noting, objects = _Hook(scope, key), [self._hooks, *handed]
            noting.owner = _name_of(self._hooks)

            def work() -> Awaitable[None]:
                return noting.watching(lambda: hook(*args, **kwargs), objects)

            await noted(scope, key, name, work, noting, call=call)

        return run


class _RunHooks(_Recorded, RunHooksBase[Any, Any]):
    pass


class _AgentHooks(_Recorded, AgentHooksBase[Any, Any]):
    pass


def run_hooks(hooks: Any) -> Any:
    """Anything that is not `RunHooks` is left for the SDK to refuse."""
    is_new = isinstance(hooks, RunHooksBase) and not isinstance(hooks, _Recorded)
    return _RunHooks(hooks, RunHooksBase, "run") if is_new else hooks


def following(hooks: Any, handed: Callable[[Agent[Any]], Awaitable[None]]) -> Any:
    """`run_hooks` that also tell of each handoff, on a replay too."""
    if not isinstance(hooks, RunHooksBase | None):
        return hooks
    theirs = run_hooks(RunHooksBase() if hooks is None else hooks)
    on_handoff, ours = theirs.on_handoff, copy.copy(theirs)

    async def follow(context: Any, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        await on_handoff(context=context, from_agent=from_agent, to_agent=to_agent)
        await handed(to_agent)

    ours.on_handoff = follow
    return ours


def agent_hooks(hooks: Any) -> Any:
    is_new = hooks is not None and not isinstance(hooks, _Recorded)
    return _AgentHooks(hooks, AgentHooksBase, "agent") if is_new else hooks


async def hand_off(
    handoff: Handoff[Any, Any], context: RunContextWrapper[Any], arguments: str
) -> Agent[Any]:
    is_top = (scope := current_scope.get()) is not None and scope.outer is None
    with next_turn.current.get().watching() if is_top else contextlib.nullcontext():
        return await _hand_off(handoff, context, arguments)


async def _hand_off(
    handoff: Handoff[Any, Any], context: RunContextWrapper[Any], arguments: str
) -> Agent[Any]:
    """A handoff that finds its agent by itself runs again, since no record can hold an agent."""
    if (scope := _recording_scope()) is None or not private.has_callback(handoff):
        return await handoff.on_invoke_handoff(context, arguments)  # type: ignore[no-any-return]
    key, target = scope.turn.key("handoff", handoff.tool_name), private.handoff_target(handoff)
    noting = _Hook(scope, key)

    async def work() -> Any:
        agent = await handoff.on_invoke_handoff(context, arguments)
        noting.has_changed = agent is not target
        return agent

    # With such a function an error goes to the model, and the run goes on without the handoff.
    errors = handoff.failure_error_function is not None
    agent: Agent[Any] = (
        await noted(scope, key, handoff.tool_name, work, noting, errors=errors) or target  # type: ignore[assignment]
    )
    return agent


class _Answer(Noting[Any]):
    def stands(self, value: Any) -> bool:
        try:
            values.capture(value)
        except UnstorableValue:
            return False
        return True


def answering(name: str, ask: Callable[..., Any]) -> Callable[..., Any]:
    """For `tool_use_behavior` and error handlers, which say whether and how the run ends."""

    async def run(*args: Any) -> Any:
        if (scope := _recording_scope()) is None:
            return await _result_of(ask, *args)
        key = scope.turn.key(name)
        return await noted(scope, key, name, lambda: _result_of(ask, *args), _Answer(scope, key))

    return run


def extractor(extract: Callable[[Any], Any]) -> Callable[[Any], Any]:
    async def run(data: Any) -> Any:
        if (scope := _recording_scope()) is None:
            return await _result_of(extract, data)
        call = scope.calls[data.tool_context.tool_call_id]
        key, name = f"{call.key} custom data", f"custom data of {data.tool.name}"
        answer = _Answer(scope, key)
        return await noted(scope, key, name, lambda: _result_of(extract, data), answer, call=call)

    return run

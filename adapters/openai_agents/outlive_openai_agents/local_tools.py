"""The SDK's tools that act on this machine run under `durable` as they are. Each call is an effect.

```python
operator = durable(Agent(name="operator", tools=[ShellTool(execute, needs_approval=True)]), ledger)
run = operator.run_sync("How full is the disk?", thread="ops")
for wait in run.waits:
    print(wait.args["commands"])
    ledger.waits.approve(wait, by="ann")
print(operator.resume_sync(run.id).text)
```

A call is committed before it is performed, and a replay gets its recorded result. If the process
dies in between, the call is unknown, and the run waits until someone settles it. Settle it with
`Applied("what the model should hear")`. A computer takes a new screenshot instead.

| Tool | Name in `effects=` and `read_only=` | Arguments, for approvals and intents |
|---|---|---|
| `ShellTool` | Its `name`, by default `shell` | `commands`, `timeout_ms` |
| `LocalShellTool` | `local_shell` | `command`, `env`, `working_directory`, `timeout_ms`, `user` |
| `ApplyPatchTool` | Its `name`, by default `apply_patch` | `operations` |
| `ComputerTool` | `computer` | `actions` |
| `CustomTool` | Its `name` | `input` |
| A sandbox's shell | `exec_command`, `write_stdin` | The tool's own |
| A sandbox's patch tool | `apply_patch` | `input` |

Each of a patch's `operations` has `type` and `path`, and may have `diff` and `move_to`.

- A computer call that only waits or takes a screenshot is recorded, but is no effect. Nor is a
  shell in the provider's container, which runs unguarded.
- What a `ShellTool`, an editor or a `CustomTool` raises is its result, and the model hears it as
  from the SDK's runner. Under `strict=True`, or if `effects=` names the tool, an exception makes
  the outcome unknown unless it is in `fail_on=` or `retry_on=`.
- An exception from a `LocalShellTool`, a computer or a sandbox's shell makes the outcome unknown.
- Name a tool in `read_only=` if it changes nothing. Do so too if it calls effects or asks questions
  of its own, because a pause inside an effect makes that unknown. An `on_invoke_tool` that has
  `@ledger.effect` guards itself.
- If a run is cancelled or fails, the thread's next run closes its open calls with what is known of
  them. A computer call gets a blank screenshot, and a message after it.

Outlive does not keep a computer's screen. A `ComputerProvider` is asked to create and dispose on
each attempt, so let it reconnect by `current_run().id`, and keep the machine while the run waits.
Otherwise the next action lands on another screen than the model saw.

**Approvals.** With `needs_approval`, an `on_approval` handler decides once, and that is recorded.
If there is none, or it does not decide, a wait opens.

- `wait.payload["args"]` has all that will be done. An approver may edit it, and the model is told.
- The model hears a rejection as from the SDK's runner: the reason, or else the SDK's default or
  your `tool_error_formatter`. After an expiry it hears that nobody answered.
- The calls of one kind of tool go in order, so a call waits behind one that needs approval.
  Different kinds ask together.
- A handler's `always_approve` or `always_reject` lasts for the attempt. After that it is asked
  again.

**Safety checks.** A computer's `on_safety_check` decides once. Without one a wait opens, which has
`payload["safety_checks"]` and cannot be edited. A check that is rejected or expires fails the run
with the SDK's `UserError`.
"""

import copy
import dataclasses
import inspect
import types
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from agents import (
    ApplyPatchOperation,
    ApplyPatchResult,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    LocalShellTool,
    RunContextWrapper,
    ShellResult,
    ShellTool,
    Tool,
)

from outlive.adapter import Signature
from outlive_openai_agents import encoding, needs, private
from outlive_openai_agents.call_items import field

Args: TypeAlias = dict[str, Any]
Perform: TypeAlias = Callable[[Args], Awaitable[Any]]
Act: TypeAlias = Callable[[Perform], Awaitable[Any]]
"""Gives the call's result: from the record, or from `Perform` behind its guard."""


async def result_of(fn: Callable[..., Any], *args: Any) -> Any:
    result = fn(*args)
    return await result if inspect.isawaitable(result) else result


def is_local(tool: Tool) -> bool:
    is_shell = isinstance(tool, ShellTool) and tool.executor is not None
    return is_shell or isinstance(tool, LocalShellTool | ApplyPatchTool | ComputerTool | CustomTool)


def names_of(tool: Tool) -> tuple[str, ...]:
    """Those under which a policy may name it. The first is that of its effects."""
    return ("computer", tool.name) if isinstance(tool, ComputerTool) else (tool.name,)


class LocalCall:
    """What is particular to one kind of tool."""

    tells_errors: ClassVar[bool] = True
    """The runner shows the model what the tool raises. Otherwise that fails the run."""

    def __init__(self, tool: Any, item: Any, context: RunContextWrapper[Any]) -> None:
        self.tool, self.item, self.context = tool, item, context
        self.id: str = field(item, "call_id")
        self.needs_approval: Any = getattr(tool, "needs_approval", False)
        self.on_approval: Any = getattr(tool, "on_approval", None)
        self.subjects: Sequence[Any] = ()
        """What `needs_approval` is asked about."""
        self.args: Args = {}
        """All that it will do, as an approver and a policy see it."""
        self.functions: Sequence[object] = ()
        """The application's, which may be effects themselves."""

    def signature(self) -> Signature:
        """What an approver's edit of `args` must fit."""
        return Signature()

    def acting_through(self, act: Act) -> Any:
        """A copy of the tool for this call alone, which asks for no approval."""
        raise NotImplementedError

    def error_text(self, error: Exception) -> str:
        return str(error) or type(error).__name__

    def _copy(self, **parts: Any) -> Any:
        tool = copy.copy(self.tool)
        vars(tool).update(parts, **({"needs_approval": False} if self.needs_approval else {}))
        return tool


class ShellCall(LocalCall):
    def __init__(self, tool: Any, item: Any, context: RunContextWrapper[Any]) -> None:
        super().__init__(tool, item, context)
        action = private.shell_action(item)
        self.subjects, self.functions = [action], [tool.executor]
        self.args = {"commands": action.commands, "timeout_ms": action.timeout_ms}

    def signature(self) -> Signature:
        def shell(commands: list[str], timeout_ms: int | None) -> None: ...

        return Signature(shell)

    def acting_through(self, act: Act) -> Any:
        async def executor(request: Any) -> Any:
            async def perform(args: Args) -> Any:
                data = request.data
                if args != self.args:
                    action, raw = dataclasses.replace(data.action, **args), _edited(data.raw, args)
                    data = dataclasses.replace(data, action=action, raw=raw)
                done = await result_of(self.tool.executor, dataclasses.replace(request, data=data))
                return done if isinstance(done, ShellResult) else str(done)

            return await act(perform)

        return self._copy(executor=executor)


class LocalShellCall(LocalCall):
    tells_errors = False

    def __init__(self, tool: Any, item: Any, context: RunContextWrapper[Any]) -> None:
        super().__init__(tool, item, context)
        self.functions = [tool.executor]
        self.args = item.action.model_dump(exclude={"type"}, warnings=False)

    def signature(self) -> Signature:
        return Signature(type(self.item.action))

    def acting_through(self, act: Act) -> Any:
        async def executor(request: Any) -> Any:
            async def perform(args: Args) -> Any:
                data = request.data if args == self.args else _edited(request.data, args)
                return await result_of(self.tool.executor, dataclasses.replace(request, data=data))

            return await act(perform)

        return self._copy(executor=executor)


def _edited(call: Any, args: Args) -> Any:
    return call.model_copy(update={"action": call.action.model_copy(update=args)})


class CustomCall(LocalCall):
    def __init__(self, tool: Any, item: Any, context: RunContextWrapper[Any]) -> None:
        super().__init__(tool, item, context)
        self.needs_approval = tool.runtime_needs_approval()
        self.on_approval = tool.runtime_on_approval()
        self.subjects, self.functions = [item.input], [tool.on_invoke_tool]
        self.args = {"input": item.input}

    def signature(self) -> Signature:
        return Signature(schema={"properties": {"input": {"type": "string"}}})

    def acting_through(self, act: Act) -> Any:
        async def invoke(context: Any, _: str) -> Any:
            async def perform(args: Args) -> str:
                context.tool_arguments = args["input"]
                return str(await result_of(self.tool.on_invoke_tool, context, args["input"]))

            return await act(perform)

        return self._copy(on_invoke_tool=invoke, runtime_needs_approval=lambda: False)


class PatchCall(LocalCall):
    """Its operations are one effect, as they have one approval and one output."""

    _SHOWN = "type", "path", "diff", "move_to"

    def __init__(self, tool: Any, item: Any, context: RunContextWrapper[Any]) -> None:
        super().__init__(tool, item, context)
        self.subjects = private.patch_operations(item, context)
        self.functions = [getattr(tool.editor, one.type, None) for one in self.subjects]
        shown = ({name: getattr(one, name) for name in self._SHOWN} for one in self.subjects)
        self.args = {"operations": [{k: v for k, v in one.items() if v} for one in shown]}
        self._outputs: list[str] = []

    def signature(self) -> Signature:
        def validate(args: Args) -> object:
            return list(private.patch_operations(args | {"call_id": self.id}, self.context))

        operations = {"type": "array", "items": {"type": "object"}, "minItems": 1}
        return Signature(schema={"properties": {"operations": operations}}, validate=validate)

    def acting_through(self, act: Act) -> Any:
        is_first = True

        async def apply(_: ApplyPatchOperation) -> Any:
            nonlocal is_first
            was_first, is_first = is_first, False
            return await act(self._perform) if was_first else None

        editor = types.SimpleNamespace(create_file=apply, update_file=apply, delete_file=apply)
        return self._copy(editor=editor)

    async def _perform(self, args: Args) -> ApplyPatchResult:
        has_failed, self._outputs = False, []
        for operation in private.patch_operations(args | {"call_id": self.id}, self.context):
            done = await result_of(getattr(self.tool.editor, operation.type), operation)
            result = private.patch_result(done) or ApplyPatchResult()
            has_failed |= result.status == "failed"
            self._outputs += [result.output] if result.output else []
        return ApplyPatchResult("failed" if has_failed else "completed", "\n".join(self._outputs))

    def error_text(self, error: Exception) -> str:
        before = self._outputs if needs.TELLS_PARTIAL_PATCH else []
        return "\n".join([*before, super().error_text(error)])


class ComputerCall(LocalCall):
    """Its actions are one effect. The screenshot is kept with the call, and not with that."""

    tells_errors = False

    def __init__(self, tool: Any, item: Any, context: RunContextWrapper[Any]) -> None:
        super().__init__(tool, item, context)
        actions = item.actions or ([] if item.action is None else [item.action])
        self.args = {"actions": [encoding.dump_item(action) for action in actions]}
        self.only_looks = all(field(one, "type") in ("screenshot", "wait") for one in actions)

    def item_with(self, actions: list[Any]) -> Any:
        is_own = actions == self.args["actions"]
        return self.item if is_own else self.item.model_copy(update={"actions": actions})


KINDS: dict[str, type[LocalCall]] = {
    "shell_tool": ShellCall,
    "local_shell_tool": LocalShellCall,
    "custom_tool": CustomCall,
    "apply_patch_tool": PatchCall,
    "computer_tool": ComputerCall,
}
"""By the field in which the runner's plan holds the tool."""

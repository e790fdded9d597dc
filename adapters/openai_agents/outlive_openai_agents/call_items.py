"""The items in which a model calls a tool that runs here, and those that answer them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agents import (
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    LocalShellTool,
    ModelResponse,
    ShellTool,
    Tool,
)

from outlive_openai_agents import private
from outlive_openai_agents.messages import with_edits

_TAKEN_BY: dict[str, tuple[type, ...]] = {
    "function_call": (),
    "custom_tool_call": (),
    "shell_call": (ShellTool,),
    "local_shell_call": (LocalShellTool, ShellTool),
    "apply_patch_call": (ApplyPatchTool,),
    "computer_call": (ComputerTool,),
}
"""By its type, the tools that the runner gives a call to if it names none, first choice first."""

_OUTPUTS = {f"{kind}_output" for kind in _TAKEN_BY}

_ABOUT = "About the computer call "

BLANK_SCREEN = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)


def field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def is_call(item: Any) -> bool:
    """A shell in the provider's container is called and answered there."""
    is_hosted = field(field(item, "environment"), "type") not in (None, "local")
    return field(item, "type") in _TAKEN_BY and not is_hosted


def is_output(item: Any) -> bool:
    return field(item, "type") in _OUTPUTS


def is_note(item: Any) -> bool:
    """Whether this message is one of `with_notes`, and so part of a reply's outputs."""
    return str(field(item, "content")).startswith(_ABOUT)


def calls_in(items: Sequence[Any]) -> dict[int, Any]:
    """By position, the calls that have no output among these items."""
    answered = {(field(one, "type"), field(one, "call_id")) for one in items}
    return {
        position: item
        for position, item in enumerate(items)
        if is_call(item)
        and (f"{field(item, 'type')}_output", field(item, "call_id")) not in answered
    }


def name_called(call: Any, tools: Sequence[Tool]) -> str:
    """That of the tool which the runner gives it to. If there is none, what the model wrote."""
    kinds = (ApplyPatchTool,) if _is_stray_patch(call, tools) else _TAKEN_BY[call.type]
    takers = (tool.name for kind in kinds for tool in tools if isinstance(tool, kind))
    name: str = next(takers, None) or field(call, "name") or call.type
    return name


def as_kept(reply: ModelResponse, tools: Sequence[Tool]) -> list[Any]:
    """The reply's items as the runner adds them to history. Raises what it would for a bad one."""
    return [
        private.as_patch_call(item) if _is_stray_patch(item, tools) else item
        for item in reply.to_input_items()
    ]


def _is_stray_patch(item: Any, tools: Sequence[Tool]) -> bool:
    """Some models call the patch tool as a function or a custom tool."""
    kind = {"function_call": FunctionTool, "custom_tool_call": CustomTool}.get(field(item, "type"))
    editor = next((tool for tool in tools if isinstance(tool, ApplyPatchTool)), None)
    name = field(item, "name")
    if kind is None or editor is None or not private.is_patch_name(name, editor):
        return False
    return not any(isinstance(tool, kind) and field(tool, "name") == name for tool in tools)


def closing(told: Iterable[tuple[Any, str]]) -> list[Any]:
    """Items that give each call this text as its result, in the form that its kind takes."""
    outputs, notes = [], {}
    for call, text in told:
        output = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": text}
        if call["type"] == "shell_call":
            outcome = {"type": "exit", "exit_code": 1}
            output["output"] = [{"stdout": "", "stderr": text, "outcome": outcome}]
        elif call["type"] == "apply_patch_call":
            output["status"] = "failed"
        elif call["type"] == "computer_call":
            output["output"] = {"type": "computer_screenshot", "image_url": BLANK_SCREEN}
            notes[call["call_id"]] = f"{text} No screenshot was taken, so that one is blank."
        outputs.append(output)
    return with_notes(outputs, notes)


def with_notes(items: Sequence[Any], notes: Mapping[str, str]) -> list[Any]:
    """The items, with each note after the result of the latest call that has its id."""
    told, left = list(items), dict(notes)
    for index in reversed(range(len(told) if left else 0)):
        item = told[index]
        if not is_output(item) or item.get("call_id") not in left:
            continue
        kind, note = item["type"], left.pop(item["call_id"])
        if kind == "function_call_output":
            (told[index],) = with_edits([item], {item["call_id"]: note})
        elif kind == "shell_call_output":
            outcome = {"type": "exit", "exit_code": 0}
            *before, last = item["output"] or [{"stdout": "", "stderr": "", "outcome": outcome}]
            last = last | {"stderr": f"{last['stderr']} {note}".lstrip()}
            told[index] = item | {"output": [*before, last]}
        elif kind == "computer_call_output":
            # It can hold only an image, and no message may come between a reply's outputs.
            while index < len(told) and is_output(told[index]):
                index += 1
            told.insert(index, {"role": "user", "content": f"{_ABOUT}{item['call_id']}: {note}"})
        else:
            told[index] = item | {"output": f"{item.get('output', '')} {note}".lstrip()}
    return told

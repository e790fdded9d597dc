"""Fills a page's `<!-- commands -->` and `<!-- scenarios -->` from the code."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import typer

from outlive import cli
from outlive_conformance.scenario import everything


def _parameter(param: Any, context: typer.Context) -> str:
    """A row of a command's table."""
    is_option, is_flag = param.param_type_name == "option", getattr(param, "is_flag", False)
    name = ", ".join(param.opts) if is_option else param.metavar or param.name.upper()
    if is_option and param.metavar:
        name += f" {param.metavar}"
    said = [param.help or ""]
    # Typer's releases keep an option's choices in different places, but all print them so.
    if choices := re.search(r"\w+(\|\w+)+", param.get_help_record(context)[0]):
        said.append(f"One of {', '.join(f'`{choice}`' for choice in choices[0].split('|'))}.")
    if is_option and param.required:
        said.append("Required.")
    elif param.default and not is_flag:
        said.append(f"By default `{param.default}`.")
    return f"| `{name}` | {' '.join(said)} |"


def _sections(group: Any, path: str) -> Iterator[str]:
    for name, command in group.commands.items():
        yield f"{'#' * (len(path.split()) + 1)} {path} {name}"
        yield command.help or ""
        if hasattr(command, "commands"):
            yield from _sections(command, f"{path} {name}")
        elif rows := [_parameter(p, typer.Context(command)) for p in command.params]:
            yield "\n".join(["| Takes | Meaning |", "|---|---|", *rows])


def _commands() -> str:
    return "\n\n".join(_sections(typer.main.get_command(cli.build_app()), "outlive"))


def _scenarios() -> str:
    rows = (f"| `{s.name}` | {' '.join(s.promises)} | {s.claim} |" for s in everything().values())
    return "\n".join(["| Scenario | Promises | Shows |", "|---|---|---|", *rows])


_MADE: dict[str, Callable[[], str]] = {
    "<!-- commands -->": _commands,
    "<!-- scenarios -->": _scenarios,
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    for mark, make in _MADE.items():
        if mark in markdown:
            markdown = markdown.replace(mark, make())
    return markdown

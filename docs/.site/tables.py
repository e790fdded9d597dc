"""Fills a page's `<!-- commands -->` and `<!-- scenarios -->` from the code."""

from collections.abc import Callable
from typing import Any

import typer
from typer.cli import get_docs_for_click

from outlive import cli
from outlive_conformance.scenario import everything


def _commands() -> str:
    root = typer.main.get_command(cli.build_app())
    context = typer.Context(root, info_name="outlive")
    page: str = get_docs_for_click(obj=root, ctx=context, name="outlive")
    return page[page.index("\n## ") :]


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

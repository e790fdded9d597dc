"""`outlive memory`."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import (
    After,
    AsJson,
    By,
    Limit,
    Tenant,
    Url,
    Yes,
    existing_ledger,
    operator_or_process,
)
from outlive.db.records import Page
from outlive.errors import UnreadableValue
from outlive.ledger import Ledger
from outlive.memory.model import DEFAULT_SPACE, Memory
from outlive.operating.showing import ago, brief

app = typer.Typer(help="Search and forget what is remembered of a user.", no_args_is_help=True)

User = Annotated[str, typer.Option(help="Whose memory.")]
Space = Annotated[
    str | None,
    typer.Option(help="Only this space. With --json or --after, by default the default space."),
]

_COLUMNS = ("memory", "ref", "changed", "text")


def _row(memory: Memory) -> Sequence[output.Cell]:
    return memory.id, memory.ref, ago(memory.updated_at), brief(memory.text, 200)


def _show(
    ledger: Ledger, user: str, space: str | None, as_json: bool, read: Callable[[str], Page[Memory]]
) -> None:
    """A script gets one space, so that what it goes on to forget is what it has asked for."""
    spaces = ledger.memory.spaces(user=user) if space is None and not as_json else []
    if spaces in ([], [DEFAULT_SPACE]):
        page = read(DEFAULT_SPACE if space is None else space)
        output.listing(ledger, page, as_json, "memories", _COLUMNS, _row)
        return
    pages = {name: read(name) for name in spaces}
    found = Page(memory for page in pages.values() for memory in page)
    output.listing(
        ledger, found, False, "memories", (*_COLUMNS, "space"), lambda m: (*_row(m), m.space)
    )
    for name in (name for name, page in pages.items() if page.cursor):
        output.say(f"There are more: add --space {shlex.quote(name)}", err=True)


@app.command()
def search(
    query: Annotated[str, typer.Argument(help="Plain words.")],
    user: User,
    space: Space = None,
    limit: Limit = 10,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Find memories by their words, best first.

    It does not use your embedder. Without `--space`, `--json` or `--after`, it and `memory list`
    cover all the user's spaces.
    """
    with existing_ledger(url, tenant) as ledger:
        recall = partial(ledger.memory.recall, query, user=user, limit=limit)
        _show(ledger, user, space, as_json, lambda name: Page(recall(space=name)))


@app.command("list")
def list_(
    user: User,
    space: Space = None,
    limit: Limit = 50,
    after: After = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """List a user's memories, oldest first."""
    with existing_ledger(url, tenant) as ledger:
        read = partial(ledger.memory.list, user=user, limit=limit, after=after)
        space = DEFAULT_SPACE if after and space is None else space
        _show(ledger, user, space, as_json, lambda name: read(space=name))


@app.command()
def forget(
    id: Annotated[str, typer.Argument(metavar="MEMORY", help="Its id.")],
    by: By = None,
    yes: Yes = False,
    url: Url = None,
    tenant: Tenant = "default",
) -> None:
    """Remove a memory with its earlier versions."""
    with existing_ledger(url, tenant) as ledger:
        try:
            memory = ledger.memory.get(id)
            question = f"Forget this about {memory.user}: {brief(memory.text)}"
        except UnreadableValue:
            question = f"Forget memory {id}, which is damaged?"
        if not yes:
            output.confirm(question)
        ledger.memory.forget(id, by=operator_or_process(by))
    output.say(f"Memory {id} is forgotten.")

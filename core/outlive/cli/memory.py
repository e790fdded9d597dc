"""`outlive memory`."""

from collections.abc import Sequence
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
from outlive.memory.model import DEFAULT_SPACE, Memory
from outlive.operating.showing import ago, brief

app = typer.Typer(help="Search and forget what is remembered of a user.", no_args_is_help=True)

User = Annotated[str, typer.Option(help="Whose memory.")]
Space = Annotated[str, typer.Option(help="The space that it is kept in.")]

_COLUMNS = ("memory", "ref", "changed", "text")


def _row(memory: Memory) -> Sequence[output.Cell]:
    return memory.id, memory.ref, ago(memory.updated_at), brief(memory.text, 200)


@app.command()
def search(
    query: Annotated[str, typer.Argument(help="Plain words.")],
    user: User,
    space: Space = DEFAULT_SPACE,
    limit: Limit = 10,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Find memories by their words, best first."""
    with existing_ledger(url, tenant) as ledger:
        found = Page(ledger.memory.recall(query, user=user, space=space, limit=limit))
        output.listing(ledger, found, as_json, "memories", _COLUMNS, _row)


@app.command("list")
def list_(
    user: User,
    space: Space = DEFAULT_SPACE,
    limit: Limit = 50,
    after: After = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """List a user's memories, oldest first."""
    with existing_ledger(url, tenant) as ledger:
        page = ledger.memory.list(user=user, space=space, limit=limit, after=after)
        output.listing(ledger, page, as_json, "memories", _COLUMNS, _row)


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

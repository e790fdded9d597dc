"""Whatever commands print passes through here, so that stored text cannot steer a terminal."""

import json
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import typer
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from outlive.db.records import Page
from outlive.errors import DatabaseError, UsageError
from outlive.ledger import Ledger
from outlive.operating import showing
from outlive.operating.overview import concerns

T = TypeVar("T")

Cell = Text | str | int | None

_COLOURS = {"good": "green", "busy": "cyan", "held": "yellow", "bad": "bold red", "plain": ""}


def text(value: Cell, style: str = "") -> Text:
    """One line of plain text. A string that is given to Rich as it is would be read as markup."""
    if isinstance(value, Text):
        return value
    line = "" if value is None else showing.visible(str(value))
    return Text(line.replace("\n", "\\n"), style)


def block(value: Any) -> Text | None:
    """A stored value in full, on as many lines as it takes."""
    return None if value is None else Text(showing.in_full(value))


def state(name: str | None, reason: str | None = None) -> Text:
    shown = text(name, _COLOURS[showing.tone(name)])
    return Text.assemble(shown, " (", state(reason), ")") if reason else shown


def show(renderable: RenderableType = "", *, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    # Into a pipe, a row stays on one line.
    console = Console(file=stream, width=None if stream.isatty() else 1000, highlight=False)
    with console.capture() as captured:
        console.print(renderable, soft_wrap=isinstance(renderable, Text))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=stream, flush=True)


def say(*parts: Cell, err: bool = False) -> None:
    show(Text.assemble(*map(text, parts)), err=err)


def heading(title: str) -> None:
    show()
    say(text(title, "bold"))


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]], *, header: bool = True) -> None:
    made = Table(box=None, pad_edge=False, header_style="dim", show_header=header)
    cells = [list(map(text, row)) for row in rows]
    for place, column in enumerate(columns):
        # The first column holds an id, which has to stay in one piece to be copied.
        whole = place == 0 and all(len(row[0]) <= 40 for row in cells)
        made.add_column(column.upper(), overflow="fold", no_wrap=whole)
    for row in cells:
        made.add_row(*row)
    show(made)


def fields(named: Mapping[str, Cell]) -> None:
    rows = [(text(name, "dim"), value) for name, value in named.items() if value is not None]
    table(("", ""), rows, header=False)


def emit(value: Any) -> None:
    """JSON in ASCII, which is exact and holds no character that a terminal would act on."""
    print(json.dumps(showing.jsonable(value), indent=2))


def listing(
    ledger: Ledger,
    page: Page[T],
    as_json: bool,
    what: str,
    columns: Sequence[str],
    row: Callable[[T], Sequence[Cell]],
    *,
    all_tenants: bool = False,
) -> None:
    if as_json:
        emit({"items": page, "cursor": page.cursor})
        return
    if page:
        table(columns, map(row, page))
        for one in page:
            if fields := getattr(one, "damaged", ()):
                say(row(one)[0], " is ", state("damaged"), f": {', '.join(fields)}")
    else:
        say(f"No {what} match in {'any tenant' if all_tenants else f'tenant {ledger.tenant}'}.")
    if page.cursor is not None:
        say(f"There are more: add --after {shlex.quote(page.cursor)}", err=True)
    # The hint is for one who has not thought of tenants.
    if all_tenants or ledger.tenant != "default":
        return
    try:
        found = concerns(ledger, every_tenant=True)
    except DatabaseError:  # the list is whole, though another tenant's shard is down
        say("Other tenants' records cannot be read: see `outlive doctor`.", err=True)
        return
    if any(one.tenant != ledger.tenant for one in found):
        say("Other tenants have work that needs a person: see `outlive status`.", err=True)


def confirm(question: str, instead: str = "--yes") -> None:
    if not sys.stdin.isatty():
        raise UsageError(f"Nothing was changed: there is no terminal to ask at. Pass {instead}.")
    typer.confirm(showing.visible(question), abort=True, err=True)

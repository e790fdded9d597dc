"""`outlive find`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import AsJson, Limit, Url, existing_ledger
from outlive.db.records import Page
from outlive.operating.lookup import Hit, search
from outlive.operating.showing import ago

_COLUMNS = ("id", "kind", "tenant", "user", "name", "state", "when")


def _row(hit: Hit) -> Sequence[output.Cell]:
    kind = hit.kind if hit.matched == "id" else f"{hit.kind} (by its {hit.matched})"
    return hit.id, kind, hit.tenant, hit.user, hit.name, output.state(hit.state), ago(hit.at)


def find(
    text: Annotated[str, typer.Argument(help="An id, a user, an intent or an effect's key.")],
    limit: Limit = 50,
    url: Url = None,
    tenant: Annotated[str | None, typer.Option(help="Only in this one. By default in all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find a run, thread, user, effect or wait, whatever its letter case and spaces.

    A run, a thread or a user is found by its id, and an effect by its intent or key. The first 8
    characters of an effect's or a wait's id are enough, and quotes are forgiven. What schema
    revision 0001 stored is found as it is written, or in lower, upper or title case.
    """
    with existing_ledger(url, tenant) as ledger:
        hits = Page(search(ledger, text, limit=limit))
        everywhere = tenant is None
        output.listing(ledger, hits, as_json, "records", _COLUMNS, _row, all_tenants=everywhere)

"""`outlive erase`, `outlive prune`, `outlive vacuum` and `outlive revoke`."""

from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import (
    AsJson,
    By,
    Tenant,
    Url,
    Yes,
    existing_ledger,
    operator,
    operator_or_process,
)
from outlive.errors import UsageError
from outlive.operating.overview import tenants
from outlive.operating.showing import parse_span, span
from outlive.retention.model import Removed


def describe(removed: Removed) -> str:
    counts = removed.model_dump(exclude={"other"}) | removed.other
    return ", ".join(f"{name} {count}" for name, count in counts.items() if count) or "nothing"


def erase(
    user: Annotated[str, typer.Option(help="Whose data.")],
    namespace: Annotated[
        list[str] | None,
        typer.Option(help="A LangGraph namespace that goes too, such as users.{user}. Repeatable."),
    ] = None,
    by: By = None,
    yes: Yes = False,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Cancel a user's runs, and remove all that a tenant has stored of them."""
    with existing_ledger(url, tenant) as ledger:
        if not yes:
            output.confirm(f"Erase {user} from tenant {tenant}? This cannot be undone.")
        namespaces = [one.split(".") for one in namespace or ()]
        removed = ledger.erase(user=user, namespaces=namespaces, by=operator_or_process(by))
    if as_json:
        output.emit(removed)
    else:
        output.say(f"Removed of {user} in tenant {tenant}: {describe(removed)}.")


def prune(
    older_than: Annotated[str, typer.Option(metavar="SPAN", help="An age, such as 90d.")],
    by: By = None,
    yes: Yes = False,
    url: Url = None,
    tenant: Annotated[str | None, typer.Option(help="By default, the default tenant.")] = None,
    all_tenants: Annotated[bool, typer.Option("--all-tenants", help="One after another.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove old runs, effects and threads. Open work, tombstones and memory stay."""
    age = parse_span(older_than, "--older-than")
    if all_tenants and tenant is not None:
        raise UsageError("Give --tenant or --all-tenants, not both.")
    removed = {}
    with existing_ledger(url) as ledger:
        names = tenants(ledger) if all_tenants else [ledger.tenant if tenant is None else tenant]
        if not yes:
            scope = "every tenant" if all_tenants else f"tenant {names[0]}"
            output.confirm(f"Prune what is older than {span(age)} in {scope}?")
        for name in names:
            removed[name] = ledger.scoped(name).prune(older_than=age, by=operator_or_process(by))
            if not as_json:
                output.say(f"Removed in tenant {name}: {describe(removed[name])}.")
    if as_json:
        output.emit(removed)


def vacuum(url: Url = None) -> None:
    """Rebuild a SQLite file without what was removed from it. Writers wait meanwhile."""
    with existing_ledger(url) as ledger:
        ledger.vacuum()
    output.say("Rebuilt the file, and emptied its log.")


def revoke(
    source: Annotated[str, typer.Argument(help="As tools have cited it, such as doc:42.")],
    user: Annotated[str | None, typer.Option(help="Who has lost access.")] = None,
    everyone: Annotated[bool, typer.Option("--everyone", help="All the tenant's users.")] = False,
    by: By = None,
    yes: Yes = False,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Withhold what was drawn from a source, from later model requests and from messages."""
    if everyone == (user is not None):
        raise UsageError("Give --user or --everyone, and not both.")
    whom = f"{user or 'everyone'} in tenant {tenant}"
    with existing_ledger(url, tenant) as ledger:
        if not yes:
            output.confirm(f"Withhold {source} from {whom}? This cannot be undone.")
        revoked = ledger.revoke(source, user=user, by=operator(by))
    if as_json:
        output.emit(revoked)
    else:
        output.say(f"Withheld from {whom}: runs {revoked.runs}, memories {revoked.memories}.")

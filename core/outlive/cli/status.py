"""`outlive status`: what is there, and what needs a person."""

import shlex
from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import AsJson, Url, existing_ledger
from outlive.db.location import SqliteFile
from outlive.ledger import Ledger
from outlive.operating.overview import Overview, overview
from outlive.operating.roles import Role
from outlive.operating.showing import ago, parse_span, span
from outlive.operating.troubles import Concern, Trouble
from outlive.runs import undo_requests

NEEDS_A_PERSON = 3

_NEXT = {
    Trouble.UNKNOWN: "effects list --state unknown",
    Trouble.FLAGGED: "effects list --flagged",
    Trouble.APPROVAL: "waits list --kind approval",
    Trouble.QUESTION: "waits list --kind question",
    Trouble.DEAD: "runs list --status running",
    Trouble.RETRYING: "runs list --status queued",
    Trouble.FAILED: "runs list --status failed",
}
_HELD_BACK = {"limited": "held back by a limit", "delayed": "not yet due"}


def status(
    check: Annotated[
        bool, typer.Option("--check", help=f"Exit with {NEEDS_A_PERSON} if a person is needed.")
    ] = False,
    older_than: Annotated[
        str, typer.Option(metavar="SPAN", help="Let --check pass what is younger, such as 5m.")
    ] = "0s",
    ignore: Annotated[
        list[Trouble] | None, typer.Option(help="Let --check pass this kind. May be repeated.")
    ] = None,
    url: Url = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant. By default all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Count runs, effects and waits by state, and say what needs a person.

    It needs no keys. `--check` fails if one of these kinds exists:

    - `unknown`: an effect's outcome is not known, or its process died while sending. Use `effects
      resolve`, or let its `reconcile` settle it.
    - `flagged`: a late result contradicted a verdict. Look into it, then `effects acknowledge`.
    - `approval`, `question`: a run waits for a person. Use `waits approve`, `answer` or `reject`.
    - `dead`: a run's process died and no other has taken over. A worker for its agent and version
      mends that within a lease, so give a monitor some slack with `--older-than`.
    - `unserved`: a run or a schedule is due, and no live worker serves it. A child that its parent
      is about to execute does not count.
    - `retrying`: a handler has failed on a notice and is being retried. `runs show` has the errors.
    - `failed`: a run failed in the last 24 hours, unless a guardrail, a limit, its deadline or its
      budget stopped it. Use `runs retry`, or ask for an undo again.

    The runs of handlers and undos are named as such, and have a `role` in `--json`. An undo that
    waits for a verdict or an approval is listed under that kind.

    It also lists the handlers, and counts the runs that are `limited` or `delayed`. None of that
    fails `--check`. A handler without a worker becomes `unserved` with its first notice, and
    limited runs do when no process has looked at their limit for a lease after that was due.

    With `--tenant` it shows only the workers that serve that tenant. Of a worker that serves all,
    it shows the agents of the tenant's handlers, schedules and latest 1,000 runs in each status.
    """
    grace = parse_span(older_than, "--older-than")
    with existing_ledger(url, tenant) as ledger:
        found = overview(ledger)
    if as_json:
        output.emit(found)
    else:
        scope = "all tenants" if tenant is None else f"tenant {tenant}"
        shards = f", {found.shards} shards" if found.shards > 1 else ""
        output.say(output.text(f"{ledger._store.database.location}{shards}, {scope}", "dim"))
        _print(found, _url_option(url, ledger), tenant)
    alarms = [one for one in found.concerns if one.kind not in (ignore or ())]
    if check and any(not grace or found.at - one.since >= grace for one in alarms):
        raise typer.Exit(NEEDS_A_PERSON)


def _url_option(url: str | None, ledger: Ledger) -> str:
    """What a suggested command needs to open the same ledger. A server's URL may hold a secret."""
    if url is None:
        return ""
    is_file = isinstance(ledger._store.database.location, SqliteFile)
    return f" --url {shlex.quote(url) if is_file else 'URL'}"


def _print(found: Overview, url_option: str, tenant: str | None) -> None:
    output.show()
    rows: list[tuple[output.Cell, ...]] = []
    for title, counts in (("Runs", found.runs), ("Effects", found.effects), ("Waits", found.waits)):
        rows += [
            ("" if place else title, output.state(state), count.count, ago(count.oldest))
            for place, (state, count) in enumerate(counts.items())
        ] or [(title, "none")]
    output.table(("", "state", "count", "oldest"), rows)

    if found.held_back:
        output.heading("Queued runs that start by themselves")
    for reason, held in found.held_back.items():
        said = f"{held.count:,} {_HELD_BACK[reason]}; the oldest was created {ago(held.oldest)}"
        output.say(f"  {reason}: {said}")

    nobody = "No worker is alive." if tenant is None else "No worker is alive for its agents."
    output.heading("Live workers" if found.workers else nobody)
    for worker in found.workers:
        serves = ", ".join(worker.serves)
        output.say(f"  {worker.name}, started {ago(worker.started_at)}, serves {serves}")

    if found.handlers:
        output.heading("Handlers")
    for handler in found.handlers:
        where = "" if handler.tenant is None else f" in tenant {handler.tenant}"
        lacking = "" if handler.served else "; no live worker serves it"
        output.say(f"  {handler.name}, told of {', '.join(handler.kinds)}{where}{lacking}")

    output.heading("Needs a person" if found.concerns else "Nothing needs a person.")
    for concern in found.concerns:
        where = "" if concern.tenant == "default" else f", in tenant {concern.tenant}"
        said = f": {concern.describe()}{where}; for {span(found.at - concern.since)}"
        output.say("  ", output.state(concern.kind), said)
        output.say(output.text(f"    {_next_command(concern, url_option)}", "dim"))


def _next_command(concern: Concern, url_option: str) -> str:
    if concern.kind is Trouble.UNSERVED:
        return "outlive worker MODULE:OBJECT"
    tenant = "" if concern.tenant == "default" else f" --tenant {shlex.quote(concern.tenant)}"
    command = _NEXT[concern.kind]
    if concern.role is Role.UNDO and command.startswith("runs "):
        command += f" --agent {undo_requests.AGENT}"
    elif concern.role is Role.HANDLER and concern.kind is not Trouble.DEAD:
        command += f" --agent {shlex.quote(concern.name or '')}"
    return f"outlive {command}{tenant}{url_option}"

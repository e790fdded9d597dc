"""`outlive threads`."""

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
from outlive.cli.retention import describe
from outlive.history.messages import Message, as_text
from outlive.operating.showing import ago, brief
from outlive.threads.model import Thread

app = typer.Typer(help="Read, fork and delete conversations.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="THREAD", help="Its id.")]
User = Annotated[str | None, typer.Option(help="Only this user's.")]


def _thread(thread: Thread) -> Sequence[output.Cell]:
    return thread.id, thread.user, ago(thread.updated_at), thread.run_id, brief(thread.preview)


def _message(message: Message) -> Sequence[output.Cell]:
    calls = (f"{call.name}({as_text(call.args)})" for call in message.calls)
    return message.id, message.role, brief(" ".join([message.text, *calls]).strip(), 200)


@app.command("list")
def list_(
    user: User = None,
    limit: Limit = 50,
    after: After = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """List threads, the last changed first."""
    with existing_ledger(url, tenant) as ledger:
        page = ledger.threads.list(user=user, limit=limit, after=after)
        columns = "thread", "user", "changed", "open run", "preview"
        output.listing(ledger, page, as_json, "threads", columns, _thread)


@app.command()
def messages(
    thread: Name,
    user: User = None,
    limit: Limit = 50,
    after: After = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """List a thread's messages, oldest first."""
    with existing_ledger(url, tenant) as ledger:
        page = ledger.threads.messages(thread, user=user, limit=limit, after=after)
        output.listing(ledger, page, as_json, "messages", ("message", "role", "text"), _message)


@app.command()
def fork(
    thread: Name,
    at: Annotated[
        str | None, typer.Option(metavar="MESSAGE", help="The first message to leave out.")
    ] = None,
    to: Annotated[
        str | None, typer.Option(help="The new thread's id. By default a new one.")
    ] = None,
    user: User = None,
    by: By = None,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Make a thread that begins as this one did."""
    with existing_ledger(url, tenant) as ledger:
        made = ledger.threads.fork(thread, at=at, to=to, user=user, by=operator_or_process(by))
    if as_json:
        output.emit(made)
    else:
        output.say(f"Thread {made.id} is a fork of {thread}.")


@app.command()
def delete(
    thread: Name,
    user: User = None,
    by: By = None,
    yes: Yes = False,
    url: Url = None,
    tenant: Tenant = "default",
    as_json: AsJson = False,
) -> None:
    """Cancel a thread's runs, and remove it with all that they have stored."""
    with existing_ledger(url, tenant) as ledger:
        if not yes:
            whose = ledger.threads.get(thread, user=user).user or "nobody"
            output.confirm(f"Delete {whose}'s thread {thread}? This cannot be undone.")
        removed = ledger.threads.delete(thread, user=user, by=operator_or_process(by))
    if as_json:
        output.emit(removed)
    else:
        output.say(f"Removed of thread {thread}: {describe(removed)}.")

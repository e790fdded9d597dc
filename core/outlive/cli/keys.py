"""`outlive keys`. Keys come from $OUTLIVE_KEYS only: other users can read a command line."""

from typing import Annotated

import typer

from outlive.cli import output
from outlive.cli.options import AsJson, By, Url, Yes, existing_ledger, operator_or_process
from outlive.db.keys import generate_key, require_keyring

app = typer.Typer(help="Make keys, see which are in use, and rotate them.", no_args_is_help=True)


@app.command()
def generate(
    id: Annotated[str | None, typer.Option(help="Its name. By default a random one.")] = None,
) -> None:
    """Print a new key, as $OUTLIVE_KEYS takes it. It is stored nowhere."""
    output.say(generate_key(id))


@app.command("list")
def list_(url: Url = None, as_json: AsJson = False) -> None:
    """Count stored values by the key that they are encrypted with."""
    with existing_ledger(url) as ledger:
        used, held = ledger.key_usage(), [key.id for key in ledger._keys or ()]
    ids = list(dict.fromkeys([*held, *used]))
    if as_json:
        output.emit([{"id": id, "values": used.get(id, 0), "held": id in held} for id in ids])
        return

    def place(id: str | None) -> output.Cell:
        if id not in held:
            return id and output.state("missing")
        return "first" if id == held[0] else "yes"

    rows = [(id or "(not encrypted)", used.get(id, 0), place(id)) for id in ids]
    output.table(("key", "values", "in $OUTLIVE_KEYS"), rows)


@app.command()
def rotate(by: By = None, yes: Yes = False, url: Url = None) -> None:
    """Rewrite every stored value under the first key of $OUTLIVE_KEYS, beside live traffic.

    It also encrypts a ledger that was plain. Give every process the key first. If it is
    interrupted, run it again.
    """
    with existing_ledger(url) as ledger:
        first = require_keyring(ledger._keys, "Rotation").primary.id
        if not yes:
            output.confirm(f"Encrypt everything with key {first}? Does every process have it?")
        count = ledger.reencrypt(by=operator_or_process(by))
        output.say(f"Rewrote {count} values. All are now under key {first}.")

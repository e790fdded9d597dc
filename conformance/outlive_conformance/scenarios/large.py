"""A large value is one object, which is there before its row and gone after it."""

import base64
import contextlib
import random

from outlive_conformance import child
from outlive_conformance.child import Agent
from outlive_conformance.errand import expect_refunds
from outlive_conformance.process import Killed
from outlive_conformance.scenario import scenario
from outlive_conformance.script import ask, refund
from outlive_conformance.stage import Stage

_PHOTO = base64.b64encode(random.Random(0).randbytes(150_000)).decode()
WITH_PHOTO = ask(f"Refund order 17. It came like this: {_PHOTO}", refund("17"))


# The first commit notes the upload, and the second accepts the message.
@scenario("P1", "P4", kills=["before-commit-2", "after-effect-1"], jobs=True)
def large_message(stage: Stage) -> None:
    """Killed between its object and its row, a large message is sent again and stored once."""
    agent, blobs = Agent(settle="keys"), stage.folder / "blobs"
    stage.model.scripts[WITH_PHOTO.text] = WITH_PHOTO
    stage.start(agent, spared=True, blobs=blobs).call(_use_the_store)
    while True:
        process = stage.start(agent)  # which learns of the store from the database
        with contextlib.suppress(Killed):
            outcome = process.call(child.send, WITH_PHOTO)
            break
        process.end()
        stage.expect(any(blobs.glob("*/*")), "The object was not written before its row.")
    expect_refunds(stage, "17")
    stage.expect(outcome.status == "completed", f"The run did not finish: {outcome}")

    stage.let_pass(3600)
    stage.ledger.prune(older_than=7200)
    shown = [message.text for message in stage.model.calls[-1].shown]
    stage.expect(WITH_PHOTO.text in shown, "The model was not shown the message as it was sent.")
    stage.expect(stage.ledger.runs.get(WITH_PHOTO.run_id).input, "Its input was pruned.")
    stage.expect(len([*blobs.glob("*/*")]) == 1, "The photo is not one object, after a pruning.")
    stage.ledger.erase(user=WITH_PHOTO.user)
    stage.expect(not any(blobs.glob("*/*")), "An object has outlasted its user's erasure.")


def _use_the_store(app: child.App) -> None:
    app.ledger.signal("begin")

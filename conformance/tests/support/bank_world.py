"""A world outside the agent's process, to which an adapter's tests add a scripted model."""

import asyncio
import os
import signal

from forking import until_killed

from outlive import Ledger, UsageError, current_run


class BankWorld:
    """Notes what happens in a file, which outlives a killed child."""

    def __init__(self, path, url):
        self.path, self.url, self.fatal = path, url, None
        self.asked = []  # each request to a model
        path.write_text("")

    @property
    def events(self):
        return self.path.read_text().splitlines()

    def note(self, event):
        with self.path.open("a") as file:
            file.write(f"{event}\n")
        if event == self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def ledger(self):
        return Ledger(self.url, lease=1)

    def killed(self, at, work):
        """Run `work(ledger)` in a child, which is killed as `at` is noted."""

        def doomed():
            self.fatal = at
            asyncio.run(work(self.ledger()))

        until_killed(doomed)

    def refunds(self, as_tool):
        """What makes the bank's tool, guarded by a ledger unless that is None."""

        def make(ledger, policy=None, **tool_options):
            def refund(order: str, cents: int) -> dict:
                self.note(f"refund {order} {cents}")
                return {"refunded": cents}

            guarded = refund if ledger is None else ledger.effect(**policy or {})(refund)
            return as_tool(guarded, **tool_options)

        return make


async def go(program, streamed=False):
    """Start or continue the one run of a test."""
    if not streamed:
        return await program.run("Go.", thread="t", run_id="r")
    stream = program.stream("Go.", thread="t", run_id="r")
    async for _ in stream:
        pass
    return stream.run


async def pause() -> str:
    try:
        run = current_run()
    except UsageError:  # the framework's own runner, to compare with
        return "Go on."
    return await run.ask.aio("Go on?")

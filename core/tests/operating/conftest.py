import os
import signal
import warnings

import pytest

from outlive import ReplayDiverged, current_run


class Shop:
    """Jobs that end in each state that an operator meets."""

    def __init__(self, ledger):
        self.credited, self.fatal = [], False

        @ledger.effect(intent="refund:{order}")
        def pay_back(order):
            if self.fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            raise TimeoutError("The bank did not answer.")

        @ledger.effect(approval=True)
        def give_credit(cents):
            self.credited.append(cents)

        @ledger.job
        def refund(order):
            run = current_run()
            run.plan.set("Refund the order", [{"id": "pay", "description": "Send the money"}])
            run.step("look up", lambda: {"order": order})
            receipt = pay_back(order)
            run.plan.mark("pay", "done")
            return receipt

        @ledger.job
        def flaky():
            if current_run().attempt == 1:
                raise RuntimeError("429")

        @ledger.job
        def fickle():
            current_run().step(f"way {min(current_run().attempt, 2)}", str)
            flaky.fn()

        self.refund, self.flaky, self.fickle = refund, flaky, fickle
        self.credit = ledger.job(lambda cents: give_credit(cents), name="credit")
        self.ask = ledger.job(lambda about="Which size?": current_run().ask(about), name="ask")
        self.listen = ledger.job(lambda: current_run().wait_for("shipped"), name="listen")
        self.echo = ledger.job(lambda input: input, name="echo")

    def diverge(self, run_id):
        for error in (RuntimeError, ReplayDiverged):
            with pytest.raises(error):
                self.fickle.run_sync(run_id=run_id)

    def kill_during_refund(self, order, **to):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            try:
                self.fatal = True
                self.refund.run_sync(order, **to)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.fixture
def shop(ledger):
    return Shop(ledger)

"""Things that go wrong for order 3 in a soak's workers, which import this module."""

from outlive import WaitFor
from outlive_conformance.service import Client


def _instead_of_the_refund(act):
    request = Client.request

    def faulty(self, op, **body):
        if op == "refund" and body["order_id"] == "3":
            act(lambda: request(self, op, **body))
        return request(self, op, **body)

    Client.request = faulty


def request_sent_twice():
    _instead_of_the_refund(lambda send: send())


def run_never_ends():
    def wait(send):
        raise WaitFor("an event that nobody signals")

    _instead_of_the_refund(wait)


def run_fails():
    """After its refund, so that the bank's count is right."""
    ask_model = Client.ask_model

    async def faulty(self, shown):
        if len(shown) > 1 and shown[0].text == "Refund order 3":
            raise RuntimeError("The model is away.")
        return await ask_model(self, shown)

    Client.ask_model = faulty

"""The scripted model. Asked again, it rewords its arguments and mints new call ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from outlive_conformance.protocol import Call, Envelope, Message

Use: TypeAlias = tuple[str, dict[str, Any]]
"""A tool's name and its arguments."""

FINISHED = "Finished."
"""How the model's last reply begins. The tools' results follow."""


@dataclass(frozen=True)
class Ask(Envelope):
    """A user's message, with the tools that the model uses for it: a tuple of them a reply."""

    rounds: tuple[tuple[Use, ...], ...] = ()

    @property
    def orders(self) -> list[str]:
        return [args["order_id"] for uses in self.rounds for tool, args in uses if tool == "refund"]


def refund(order_id: str, cents: int = 500) -> Use:
    return "refund", {"order_id": order_id, "cents": cents}


def ask(
    text: str,
    *rounds: Use | list[Use],
    thread: str = "t1",
    run_id: str = "r1",
    user: str = "ann",
    tenant: str = "default",
) -> Ask:
    """A list among the rounds is one reply with parallel calls."""
    uses = tuple(tuple(one) if isinstance(one, list) else (one,) for one in rounds)
    return Ask(text, thread, user, run_id, tenant, uses)


@dataclass(frozen=True)
class ModelCall:
    process: int
    about: str
    """The user's message."""
    round: int
    shown: tuple[Message, ...]
    reply: Message


class Model:
    def __init__(self) -> None:
        self.scripts: dict[str, Ask] = {}
        self.calls: list[ModelCall] = []

    def latest(self, shown: Sequence[Message]) -> int:
        """The position of the message to answer."""
        asked = [i for i, m in enumerate(shown) if m.role == "user" and m.text in self.scripts]
        if not asked:
            raise LookupError(f"The model was shown no message of the user's: {shown}")
        return asked[-1]

    def answer(self, process: int, shown: Sequence[Message]) -> Message:
        start = self.latest(shown)
        script, since = self.scripts[shown[start].text], shown[start:]
        results = {m.answers: m.text for m in since if m.role == "tool"}
        round = sum(bool(m.calls) and all(c.id in results for c in m.calls) for m in since)
        serial = len(self.calls) + 1
        if round < len(script.rounds):
            calls = tuple(
                Call(f"call_{serial}_{position}", tool, _reworded(tool, args, serial))
                for position, (tool, args) in enumerate(script.rounds[round])
            )
            reply = Message("model", calls=calls)
        else:
            reply = Message("model", " ".join([FINISHED, *results.values()]))
        self.calls.append(ModelCall(process, script.text, round, tuple(shown), reply))
        return reply


def _reworded(tool: str, args: dict[str, Any], serial: int) -> dict[str, Any]:
    return {**args, "note": f"Sorry, in wording {serial}"} if tool == "refund" else args

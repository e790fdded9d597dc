"""A world outside the agent's process: a scripted model, a log of what happened, and kills."""

import json
import os
import signal
import uuid
from collections.abc import Callable

import pytest
from forking import until_killed
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from outlive import Ledger

BRIEFING = "This task was interrupted"


class Scripted(BaseChatModel):
    script: Callable

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self.script(messages))])


class World:
    def __init__(self, folder, url):
        self.url, self._log, self._fatal = url, folder / "world.log", None
        self._log.touch()
        self.ledger = Ledger(url, lease=1 if url.startswith("postgres") else 15)

    def note(self, what, value=None):
        """Log an event. In a child of `crash`, the fatal one ends the process."""
        with self._log.open("a") as log:
            log.write(json.dumps([what, value]) + "\n")
        if self._fatal in (what, (what, value)):
            os.kill(os.getpid(), signal.SIGKILL)

    def seen(self, what):
        events = map(json.loads, self._log.read_text().splitlines())
        return [value for name, value in events if name == what]

    def crash(self, at, work):
        """Do `work` in a child process, which is killed when it notes `at`."""

        def doomed():
            self._fatal = at
            work()

        until_killed(doomed)

    def model(self, *turns, name="model", call_id=None):
        """Its nth reply to a message is `turns[n]`: a text, or a list of (tool, arguments).

        After those it repeats the last result. Call ids are new whenever it is asked.
        """

        def script(messages):
            said = [m.text if isinstance(m, HumanMessage) else None for m in messages]
            asked = max(
                at for at, text in enumerate(said) if text is not None and BRIEFING not in text
            )
            number = sum(isinstance(m, AIMessage) for m in messages[asked:])
            self.note(f"{name} saw", [[m.type, m.content] for m in messages])
            self.note(name, number)
            turn = turns[number] if number < len(turns) else f"Told: {messages[-1].text}"
            turn = turn(messages) if callable(turn) else turn
            usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
            if isinstance(turn, str):
                return AIMessage(turn, usage_metadata=usage)
            calls = [{"name": n, "args": a, "id": call_id or uuid.uuid4().hex} for n, a in turn]
            return AIMessage("", tool_calls=calls, usage_metadata=usage)

        return Scripted(script=script)

    def refund(self, **policy):
        """A tool around an effect, which notes "sent" inside the effect and "after" outside."""

        @self.ledger.effect(name="refund", **policy)
        def send(order, cents):
            self.note("sent", [order, cents])
            return f"refunded {cents} on {order}"

        def refund(order: str, cents: int = 500) -> str:
            """Refund an order."""
            receipt = send(order, cents)
            self.note("after", order)
            return receipt

        return refund

    def journal(self, run_id, kind):
        return [step for step in self.ledger.runs.steps(run_id) if step.kind == kind]


@pytest.fixture
def world(tmp_path, sqlite_url):
    world = World(tmp_path, sqlite_url)
    with world.ledger:
        yield world


@pytest.fixture
def either_world(tmp_path, url):
    world = World(tmp_path, url)
    with world.ledger:
        yield world

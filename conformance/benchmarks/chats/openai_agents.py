from typing import Any

import agents
from agents.testing import assistant_message
from harness import text

from chats import Ways, durably
from outlive import Ledger
from outlive_openai_agents import OutliveSession, durable


class Model(agents.Model):
    async def get_response(self, *_: Any, **__: Any) -> agents.ModelResponse:
        return agents.ModelResponse([assistant_message(text())], agents.Usage(requests=1), None)

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("The benchmark does not stream.")


def ways(ledger: Ledger) -> Ways:
    agent = agents.Agent(name="chat", model=Model())

    async def turn(thread: str) -> object:
        return await agents.Runner.run(agent, text(), session=OutliveSession(thread, ledger))

    return Ways(turn, durably(durable(agent, ledger)))

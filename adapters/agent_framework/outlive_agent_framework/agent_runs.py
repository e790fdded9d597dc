"""One run of an agent, wherever in a durable run it happens, taken through its own pauses."""

import copy
from collections.abc import AsyncIterator, Callable
from typing import Any

from agent_framework import (
    Agent,
    AgentResponse,
    AgentResponseUpdate,
    AgentSession,
    Message,
    ResponseStream,
    normalize_messages,
)

from outlive import UsageError
from outlive_agent_framework import providers, speaking, wiring
from outlive_agent_framework.pauses import Pauses
from outlive_agent_framework.places import Recording, Scope


class AgentRun(Scope):
    """It calls the framework as an application does: once, and again with each pause's answers.

    Args:
        recording: The attempt's.
        run: The framework's own method.
        agent: Its receiver, which is not changed.
        input: Its first argument.
        given: Its other arguments, but for `stream`.
    """

    def __init__(
        self,
        recording: Recording,
        run: Callable[..., Any],
        agent: Agent[Any],
        input: Any,
        given: dict[str, Any],
    ) -> None:
        self._input: list[Message] = normalize_messages(input)
        name = agent.name or "agent"
        super().__init__(recording, f"agent {name!r}", self._input)
        self.pauses = Pauses(self.replay, name)
        self.provided: set[str] = set()
        """The tools that its context providers have added."""
        # Pending approvals are kept in a session.
        self.session: AgentSession = given.get("session") or AgentSession()
        self.agent = copy.copy(agent)
        self.agent.context_providers = [
            providers.recorded(one, self, self.provided) for one in agent.context_providers
        ]
        try:
            options = wiring.local_options(agent, given.get("options"))
        except UsageError as error:
            self.attempt.stop(error)
        if self.session.service_session_id is not None:
            self.attempt.stop(UsageError(_AT_THE_PROVIDER.format(name)))
        self.speaker = speaking.speaker_of(self, agent, given.get("middleware"))
        self._run = run
        self._given = given | {"session": self.session, "options": options or None}

    def _start(self, *, stream: bool) -> Any:
        return self._run(self.agent, self._input, stream=stream, **self._given)

    async def _goes_on(self, response: AgentResponse[Any] | None) -> bool:
        # Middleware may end a run without a response. A stream then has its list of updates.
        if not isinstance(response, AgentResponse):
            return False
        if self.speaker is not None:
            await self.speaker.has_answered(response)
        if not response.user_input_requests:
            return False
        self._input = await self.pauses.answers(response.user_input_requests, self.place)
        return True

    async def response(self) -> AgentResponse[Any] | None:
        await self.open()
        with self.inside():
            while await self._goes_on(response := await self._start(stream=False)):
                pass
        return response  # type: ignore[no-any-return]

    def stream(self) -> ResponseStream[AgentResponseUpdate, AgentResponse[Any]]:
        response: AgentResponse[Any]

        async def updates() -> AsyncIterator[AgentResponseUpdate]:
            nonlocal response
            await self.open()
            while True:
                stream = self._start(stream=True)
                async for update in self.pulled(stream):
                    yield _without_requests(update)
                with self.inside():
                    if not await self._goes_on(response := await stream.get_final_response()):
                        return

        return ResponseStream(updates(), finalizer=lambda _: response)


_AT_THE_PROVIDER = (
    "The session of {} is kept by its provider, and so cannot be replayed. Give it a session "
    "without a service_session_id."
)


def _without_requests(update: AgentResponseUpdate) -> AgentResponseUpdate:
    """Each is a wait. A reader who saw it, such as a workflow, would ask a second time."""
    if update.user_input_requests:
        update = copy.copy(update)
        update.contents = [one for one in update.contents if not one.user_input_request]
    return update

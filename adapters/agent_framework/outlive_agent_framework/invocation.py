"""One attempt's call of the agent, from the top of the run."""

from typing import Any

from agent_framework import Agent, AgentResponse

from outlive import StepKind
from outlive.adapter import Attempt, Finished, Halt, Replay, Said, ToolPolicies, at
from outlive_agent_framework import messages, places, results, wiring
from outlive_agent_framework.run_history import RunHistory


async def invoke(
    agent: Agent[Any],
    policies: ToolPolicies,
    names: wiring.Names,
    attempt: Attempt,
    options: dict[str, Any],
) -> Finished:
    replay = Replay(attempt)
    saves_each_reply = agent.require_per_service_call_history_persistence
    history = RunHistory(replay, wiring.own_history(agent), saves_each_reply)
    await history.open()
    wired, options = wiring.with_history(agent, history), options | {"session": history.session}
    try:
        with places.recording(replay, policies, names, history) as recording, at(replay.root):
            response = await _respond(wired, attempt, options)
    except (Exception, Halt) as error:
        if not attempt.halted or replay.is_out_of_bounds:
            await history.note_failure()
            if isinstance(error, KeyError) and recording.malformed is not None:
                # `terminate_on_unknown_calls` ran none of its calls, and would fail every retry.
                key, said = (
                    places.discarded(recording.malformed),
                    Said(retracts=recording.latest_said),
                )
                about: dict[str, Any] = {"name": "discarded reply", "said": said}
                await attempt.record.aio(key, None, kind=StepKind.NOTE, **about)
        raise
    await replay.finish.aio()
    return Finished(response, response.text, results.dump(response), history.ending())


async def _respond(agent: Any, attempt: Attempt, options: dict[str, Any]) -> AgentResponse[Any]:
    input = messages.Codec().of_input(attempt.input)
    if attempt.emit is None:
        response = await agent.run(input, **options)
    else:
        async with agent.run(input, stream=True, **options) as stream:
            async for update in stream:
                attempt.emit(update)
            response = await stream.get_final_response()
    # Middleware may end a run without a response.
    return response if isinstance(response, AgentResponse) else AgentResponse()

"""An agent's context providers, as a replay meets them."""

import copy
from typing import Any

from agent_framework import (
    AgentSession,
    ContextProvider,
    InMemoryHistoryProvider,
    SessionContext,
    normalize_tools,
)

from outlive import StepKind
from outlive.adapter import Message, Said, at, call_path
from outlive_agent_framework import changes, encoding, items
from outlive_agent_framework.changes import Changes
from outlive_agent_framework.places import PROVIDER, Scope

_ORIGINAL = "outlive_original"


def recorded(provider: ContextProvider, scope: Scope, tools: set[str]) -> ContextProvider:
    """A copy for one run of an agent. The names of the tools that it adds go into `tools`."""
    if isinstance(provider, InMemoryHistoryProvider):
        return provider  # all that it reads and writes is rebuilt by the replay
    name = provider.source_id

    async def before_run(*, session: AgentSession, context: SessionContext, **rest: Any) -> None:
        """It runs again, for its tools and middleware. The model gets what it got at first."""
        key = scope.place.key("before", name)
        entry = scope.replay.entry(key, StepKind.NOTE, f"context of {name}", place=scope.place)
        made, before = Changes(session.state), _given(context, name)
        place = scope.place.within(f"{key} provider")
        place.repeats = scope.attempt.has_record(key)
        place.own_call = PROVIDER + key  # what it adds goes with the sources that it cites
        with at(place):
            await provider.before_run(session=session, context=context, **_as_built(rest))
        tools.update(getattr(tool, "name", "") for tool in normalize_tools(context.tools))
        if (found := await entry.recall.aio()) is None:
            now = _given(context, name)
            added = {part: now[part][len(before[part]) :] for part in now}
            stored = {"added": encoding.dump(added), "state": made.stored()}
            texts = [*added["instructions"], *items.texts_of(added["messages"])]
            results = [Message(role="tool", text=text, call_id=place.own_call) for text in texts]
            await entry.keep.aio(stored, said=Said(results, call_path(scope.place)))
            return
        added = encoding.load(found.value["added"])
        context.instructions[len(before["instructions"]) :] = added["instructions"]
        if added["messages"] or name in context.context_messages:
            context.context_messages[name] = [*before["messages"], *added["messages"]]
        changes.apply(session.state, found.value["state"], has_run=True)

    async def after_run(*, session: AgentSession, **rest: Any) -> None:
        """It runs once, since this is where a provider writes to its store."""
        has_run = False

        async def work() -> Any:
            nonlocal has_run
            has_run, made = True, Changes(session.state)
            await provider.after_run(session=session, **_as_built(rest))
            return made.stored()

        key = scope.place.key("after", name)
        stored = await scope.replay.once(key, f"after_run of {name}", work, place=scope.place)
        if not has_run:
            changes.apply(session.state, stored)

    other = copy.copy(provider)
    vars(other)[_ORIGINAL] = provider
    for hook in (before_run, after_run):
        own = getattr(provider, hook.__name__)
        if getattr(own, "__func__", None) is not getattr(ContextProvider, hook.__name__):
            vars(other)[hook.__name__] = hook
    return other


def _as_built(given: dict[str, Any]) -> dict[str, Any]:
    """A provider may look for itself among its agent's."""
    agent = copy.copy(given["agent"])
    agent.context_providers = [vars(one).get(_ORIGINAL, one) for one in agent.context_providers]
    return given | {"agent": agent}


def _given(context: SessionContext, source: str) -> dict[str, list[Any]]:
    return {
        "instructions": list(context.instructions),
        "messages": list(context.context_messages.get(source, ())),
    }

"""Where a thread's next turn begins: with which agent, and what its handoffs left in the context.

```python
support = durable(triage, ledger, continue_with="last_agent", options=options)
support.run_sync("I want another seat", thread="t1")  # triage hands off to seats
support.run_sync("14C, please", thread="t1")  # seats answers
```

By default each turn begins with `triage`. With `"last_agent"` it begins with the agent that the
thread was last handed to, whose input guardrails are then the ones that run.

The parts of the context that an `on_handoff` callback has changed then belong to the thread. Each
turn sets them in the context that `options` gives, as the turn before left them. All else is as
`options` made it, including what only a tool has changed.

- After a turn that failed or was cancelled, the next goes on from its last handoff, if it made one.
- Pruning the thread's runs changes nothing, and a fork goes on as the thread stood at the cut.
- If no `handoffs` lead to that agent any more, or only a `Handoff`'s own `on_invoke_handoff` does,
  the turn starts with the first agent and logs a warning. An unfinished run that began with the
  missing agent stops as diverged.
- If handoffs reach two agents of one name, `durable` raises `UsageError`.
"""

# This is kept beside the thread, since it must outlast the runs that pruning removes. Each entry is
# whole, so a turn reads only the last. The earlier ones are for forks.

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from agents import Agent, Handoff

from outlive import StepKind, UnreadableValue, UnstorableValue, UsageError
from outlive.adapter import (
    Cut,
    Flow,
    Replay,
    Store,
    ThreadRef,
    Transcript,
    Tx,
    attributes_of,
    values,
)
from outlive.history import threads
from outlive_openai_agents import private
from outlive_openai_agents.history import FRAMEWORK, HANDOFFS
from outlive_openai_agents.leftovers import START

_log = logging.getLogger("outlive")
_CONTINUES = "continues with"


class Team:
    """The agents that a turn can begin with."""

    def __init__(self, first: Agent[Any], continue_with: str) -> None:
        if continue_with not in ("starting_agent", "last_agent"):
            raise UsageError(
                f'continue_with must be "starting_agent" or "last_agent", not {continue_with!r}.'
            )
        self.first, self.continues = first, continue_with == "last_agent"
        self.named: dict[str, Agent[Any]] = {}
        for agent in _reached(first, set()):
            if self.named.setdefault(agent.name, agent) is not agent and self.continues:
                raise UsageError(
                    f"Two agents are called {agent.name!r}, so a thread could not tell which of "
                    'them to go on with. For continue_with="last_agent", rename one.'
                )


def _reached(agent: Agent[Any] | None, met: set[int]) -> Iterator[Agent[Any]]:
    if agent is not None and id(agent) not in met:
        met.add(id(agent))
        yield agent
        for each in agent.handoffs:
            target = private.handoff_target(each) if isinstance(each, Handoff) else each
            yield from _reached(target, met)


class Continuation:
    """One attempt's."""

    def __init__(self, team: Team, replay: Replay) -> None:
        self._team, self._replay, self._context = team, replay, replay.context
        self._attempt = attempt = replay.attempt
        self._beside = Transcript(attempt.store, HANDOFFS, attempt.thread, attempt.user)
        self._state: dict[str, Any] = {"agent": team.first.name, "changes": []}
        """As the thread has it at this point of the run."""
        self._paths: dict[tuple[Any, ...], None] = {}
        """The parts of the context that a handoff's callback has ever changed, in order."""

    async def begin(self) -> Agent[Any]:
        """The agent to start with. By then the context has what the thread has kept."""
        attempt, team = self._attempt, self._team
        if (found := attempt.recorded(_CONTINUES)) is not None:
            self._state = found.value
        # A run that has begun without that record began as a thread's first does.
        elif team.continues and not (attempt.has_record(START) or attempt.has_record("run/0")):
            for last in await self._beside.read.aio(1):
                self._state = {"agent": self._known(last["agent"]), "changes": last["changes"]}
                about: dict[str, Any] = {"kind": StepKind.NOTE, "name": _CONTINUES}
                await attempt.record.aio(_CONTINUES, self._state, **about)
        if (name := self._state["agent"]) not in team.named:
            self._replay.left_path(f"it began with agent {name!r}, which no handoff leads to now")
        for change in self._state["changes"] if self._context.value is not None else ():
            self._restore(change)
        return team.named.get(name, team.first)

    def _known(self, name: str) -> str:
        """An error here would end the conversation for good."""
        if name in self._team.named:
            return name
        thread, first = self._attempt.thread, self._team.first.name
        _log.warning(
            "Thread %r was handed to agent %r, which no handoff leads to now. It goes on with %r.",
            *(thread, name, first),
        )
        return first

    def _restore(self, change: Any) -> None:
        try:
            self._context.restore({"changes": [change]})
            self._paths[tuple(values.restore(change)[0])] = None
        except UnreadableValue as error:
            thread = self._attempt.thread
            _log.warning("Thread %r goes on without a part of its context: %s", thread, error)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a handoff's callback, or the record that stands for it."""
        observer, context = self._context.observer, self._context.value
        if context is None or not self._team.continues:
            yield
            return
        before = observer.see(context)
        yield
        self._paths.update(
            (one.path, None) for one in observer.between(before, observer.see(context))
        )

    async def handed(self, key: str, agent: Agent[Any], calls: Collection[str]) -> None:
        """At once, since the transcript will tell of the handoff however the run ends."""
        if self._team.continues:
            self._state = self._now(agent)
            write = self._writing({**self._state, "calls": list(calls)}, ahead=1)
            name = f"handed to {agent.name}"
            await self._attempt.record.aio(key, None, kind=StepKind.NOTE, name=name, also=write)

    def ending(self, agent: Agent[Any]) -> Callable[[Tx], None]:
        """Tools may have changed those parts since. It follows the run's last items."""
        if not self._team.continues or values.identical(state := self._now(agent), self._state):
            return lambda tx: None
        return self._writing(state, ahead=0)

    def _now(self, agent: Agent[Any]) -> dict[str, Any]:
        if self._context.value is None:
            return {**self._state, "agent": agent.name}
        found = {change[0]: change for change in map(self._part, self._paths) if change}
        changes = []
        for change in found.values():
            with contextlib.suppress(UnstorableValue):  # a live object is for `options` to make
                changes.append(values.capture(change))
        return {"agent": agent.name, "changes": changes}

    def _part(self, path: tuple[Any, ...]) -> tuple[tuple[Any, ...], str, Any] | None:
        """The change that gives a new context this part as it is now. A list goes as a whole."""
        value = self._context.value
        for depth, key in enumerate(path):
            if isinstance(value, list):
                return (*path[:depth], 0), "replace", list(value)
            parts = value if isinstance(value, Mapping) else attributes_of(value)
            if key not in parts:
                return (path, "remove", None) if depth == len(path) - 1 else None
            value = parts[key]
        return path, "set", value

    def _writing(self, entry: dict[str, Any], *, ahead: int) -> Callable[[Tx], None]:
        """The entry holds from the transcript's item `seq` on."""
        attempt = self._attempt
        thread = ThreadRef(attempt.tenant, FRAMEWORK, attempt.thread, attempt.user)

        def write(tx: Tx) -> None:
            seq = threads.lock_or_create(tx, thread).last_seq + ahead
            self._beside.appending([{**entry, "seq": seq}])(tx)

        return write


current: ContextVar[Continuation] = ContextVar("outlive_openai_continuation")


def forked(store: Store, thread: ThreadRef, to: ThreadRef, cut: Cut) -> Flow[Callable[[Tx], None]]:
    """What gives a fork the entries that held at its cut."""
    entries = yield from Transcript(store, HANDOFFS, thread.name).read.flow()
    if cut.dropped:
        last = int(cut.kept[-1].id.partition(".")[0]) if cut.kept else 0
        # The cut may fall between a reply's text and its call of the handoff.
        undone = {call.id for call in cut.dropped[0].calls}
        entries = [e for e in entries if e["seq"] <= last and undone.isdisjoint(e.get("calls", ()))]
    return Transcript(store, HANDOFFS, to.name, to.user).appending(entries)

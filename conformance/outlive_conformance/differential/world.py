"""All that lies outside a program: its models, its services, and the trouble that it meets."""

import contextlib
import functools
import inspect
import os
import pickle
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

from outlive import Applied, Effect, EffectPolicy, Ledger, NotApplied, current_effect, current_run
from outlive_conformance.differential.values import text

F = TypeVar("F", bound=Callable[..., Any])

ALWAYS = 1_000
"""The length of an outage that does not end."""
PAUSE = "May the program go on?"
GOAL = "Keep to the differential plan"
INPUT_TOKENS, OUTPUT_TOKENS = 10, 2
_MOST_REQUESTS = 12
_INJECTED = {"ctx", "tool_context", "runtime", "config", "state", "tool_call_id"}


class Fault(Exception):
    """Raised once, at the point that a case names."""


class Outage(ConnectionError):
    """A model or a service is down, as the program's script says."""

    status_code = 503


class Call(NamedTuple):
    tool: str
    args: dict[str, Any]


def call(tool: str, /, **args: Any) -> Call:
    return Call(tool, args)


Reply = str | Call | list[Call]
Step = Reply | Callable[[str], Reply]
"""A model's reply, or a function from the text of the request to one."""


@dataclass(frozen=True)
class Disturbance:
    kind: Literal["undisturbed", "approval", "paused", "failed", "killed"] = "undisturbed"
    at: str = ""
    """A point, or for an approval the effect."""
    nth: int = 1
    """Which pass of the point. A pause is at every pass, since a replay must meet it again."""

    def __str__(self) -> str:
        return ":".join(filter(None, [self.kind, self.at, str(self.nth) * (self.nth > 1)]))


class Note(NamedTuple):
    kind: str
    name: str = ""
    value: Any = None


class World:
    """Its notes are in a file too, so that they hold what a killed process did."""

    def __init__(self, log: Path, disturbance: Disturbance) -> None:
        self.disturbance = disturbance
        self.notes: list[Note] = []
        self.ledger: Ledger | None = None
        """That of the attempt in hand. Under the stock runner there is none."""
        self.policies: dict[str, EffectPolicy] = {}
        self._log, self._lock = log, threading.RLock()
        log.write_bytes(b"")

    def note(self, kind: str, name: str = "", value: Any = None) -> None:
        with self._lock, self._log.open("ab", buffering=0) as log:
            self.notes.append(Note(kind, name, value))
            log.write(pickle.dumps(self.notes[-1]))

    def noted(self, kind: str, name: str | None = None) -> list[Note]:
        return [n for n in self.notes if n.kind == kind and name in (None, n.name)]

    def reload(self) -> None:
        """Take up what another process noted."""
        self.notes = []
        with self._log.open("rb") as log, contextlib.suppress(EOFError):
            while True:
                self.notes.append(pickle.load(log))

    def point(self, name: str, *, may_pause: bool = True, may_fail: bool = True) -> None:
        """A place at which some case is killed, another fails and a third waits."""
        plan = self.disturbance
        with self._lock:
            self.note("point", name, (may_pause, may_fail))
            due = plan.at == name and len(self.noted("point", name)) == plan.nth
            if due and plan.kind in ("killed", "failed"):
                self.note("struck")
                if plan.kind == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise Fault(f"A fault at {name}.")
        if (plan.kind, plan.at) == ("paused", name):
            current_run().ask(PAUSE)

    def count(self, hook: str) -> None:
        """Count a hook as an application counts a metric: not while the run replays."""
        # Versions that lack `replaying` are compared too.
        if self.ledger is None or not getattr(current_run(), "replaying", False):
            self.note("hook", hook)

    def outage(self, service: str, times: int = 1) -> None:
        """Raise `Outage` the first `times` times that any process comes here."""
        with self._lock:
            if len(self.noted("outage", service)) < times:
                self.note("outage", service)
                raise Outage(f"{service} is down")

    async def step(self, name: str, function: Callable[[], Awaitable[Any]]) -> Any:
        """`current_run().step`, which under the stock runner is a plain call."""
        return await (current_run().step.aio(name, function) if self.ledger else function())

    def plan(self) -> None:
        """Give a durable run a plan, on which a continued run briefs its model."""
        if self.ledger is not None:
            current_run().plan.set(GOAL, ["pay", "report"])

    def reply(
        self, model: str, request: dict[str, Any], steps: Sequence[Step], down: int = 0
    ) -> str | list[Call]:
        """The nth step for the nth distinct request that the model answers, then the last.

        So a request that is repeated gets the reply that it got before. `request` has `messages`,
        each with a `role`. The first `down` requests meet an outage.
        """
        asked = text({**request, "messages": _without_briefing(request["messages"])})
        with self._lock:
            self.note("asked", model, asked)
            answered = [note.value for note in self.noted("answered", model)]
        number = [*dict.fromkeys([*answered, asked])].index(asked)
        if number >= _MOST_REQUESTS:
            raise RuntimeError(f"The model {model} is asked without end.")
        self.outage(model, down)
        self.point(f"model-{model}", may_pause=False)
        step = steps[min(number, len(steps) - 1)]
        reply = step(asked) if callable(step) else step
        self.note("answered", model, asked)
        return [reply] if isinstance(reply, Call) else reply

    def watched(self, function: F) -> F:
        """For a tool, node or task: its calls are compared, and its last moment is a point."""
        name = function.__name__

        @contextlib.contextmanager
        def watch(args: str) -> Iterator[list[Any]]:
            self.note("called", name, args)
            yield []
            self.point(f"in-{name}")
            self.note("returned", name, args)

        return _within(watch, function)

    def effect(self, function: F, **policy: Any) -> F:
        """A function that changes the world. Under the stock runner nothing guards it."""
        name, guarded = function.__name__, self._sending(function)
        if self.ledger is not None:
            guarded = self.ledger.effect(**self._policy(name), **policy)(guarded)

        @contextlib.contextmanager
        def around(args: str) -> Iterator[list[Any]]:
            self.point(f"before-{name}", may_pause=False, may_fail=False)
            yield []
            self.point(f"after-{name}")

        return _within(around, guarded)

    def foreign(self, function: F, **policy: Any) -> F:
        """A tool that others wrote, which `durable` guards through `effects=`."""
        name = function.__name__
        self.policies[name] = EffectPolicy(**self._policy(name), **policy)
        return self._sending(function)

    def _sending(self, function: F) -> F:
        name = function.__name__

        @contextlib.contextmanager
        def send(args: str) -> Iterator[list[Any]]:
            result: list[Any] = []
            yield result
            key = self.ledger and current_effect().key
            self.note("sent", name, (args, key, *result))
            self.point(f"inside-{name}", may_pause=False, may_fail=False)

        return _within(send, function)

    def _policy(self, name: str) -> dict[str, Any]:
        gated = self.disturbance == Disturbance("approval", name)
        return {"approval": gated, "reconcile": self._find, "settle_after": 0, "backoff": 0}

    def _find(self, effect: Effect) -> Applied | NotApplied:
        results = {note.value[1]: note.value[2] for note in self.noted("sent")}
        return Applied(results[effect.key]) if effect.key in results else NotApplied()


def _without_briefing(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An exception to P9: a continued run shows its model the plan, in one more user message."""
    found = (m for m in messages if m.get("role") == "user" and GOAL in text(m))
    briefing = next(found, None)
    return [message for message in messages if message is not briefing]


def _within(
    context: Callable[[str], contextlib.AbstractContextManager[list[Any]]], function: F
) -> F:
    """`function`, sync or async, in a context that is given its arguments and then its result."""
    signature = inspect.signature(function)

    def shown(*args: Any, **kwargs: Any) -> str:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return text({k: v for k, v in given.arguments.items() if k not in _INJECTED})

    @functools.wraps(function)
    def sync(*args: Any, **kwargs: Any) -> Any:
        with context(shown(*args, **kwargs)) as result:
            result.append(function(*args, **kwargs))
        return result[0]

    @functools.wraps(function)
    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        with context(shown(*args, **kwargs)) as result:
            result.append(await function(*args, **kwargs))
        return result[0]

    return cast(F, asynchronous if inspect.iscoroutinefunction(function) else sync)

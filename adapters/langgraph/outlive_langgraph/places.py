"""Gives each task and tool call of a run its place, wherever in the graph it starts."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage, ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool

from outlive import UsageError
from outlive.adapter import Attempt, Place, ToolPolicies, current_place, digest, inside_effect
from outlive_langgraph import guarding, private
from outlive_langgraph.checkpoints import settings
from outlive_langgraph.run_history import RunSaver

OWN = "__outlive_own"
"""In a run's config. LangGraph drops it for a graph that is invoked with a thread of its own."""

_KEY = "__outlive_scope"
_PER_CALL = 10**6
"""How many subgraphs and tasks one tool call can start."""


@dataclass(eq=False)
class Task:
    """One execution of a node or a `@task`."""

    id: str
    name: str
    config: RunnableConfig
    parent: "Scope | None"
    calls: list[ToolCall]
    """The tool calls in its input, which are committed."""
    checkpointed: bool
    """Its graph's checkpoints are the run's, so it has the same id on every attempt."""
    namespace: str
    checkpoint_id: str
    ended: Future[None] = field(default_factory=Future)
    tool_calls: list[Future[None]] = field(default_factory=list)
    """The end of each call that its `ToolNode` has begun."""


@dataclass(eq=False)
class Scope:
    """A task, or a tool call in one. It travels in the config, as LangGraph's own context does."""

    task: Task
    place: Place
    tool: str | None = None
    """The tool call that this is, or is inside."""
    position: int | None = 0
    """Which of its task's committed calls this is."""
    is_call: bool = False
    around: Place | None = field(default_factory=current_place.get)
    counts: dict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(itertools.count))


position_in_node: ContextVar[tuple[Task, int] | None] = ContextVar("outlive_call", default=None)


def current_scope() -> Scope | None:
    scope: Scope | None = settings(var_child_runnable_config.get()).get(_KEY)
    return scope


def locate() -> Place | None:
    """The scope's place, unless a step or an effect has begun inside it."""
    scope, entered = current_scope(), current_place.get()
    return scope.place if scope is not None and entered is scope.around else entered


def _count(what: str) -> int:
    """As LangGraph counts them in a plain node, and apart for each call or step inside one."""
    scope, place = current_scope(), locate()
    assert scope is not None and place is not None
    if place is scope.place and scope.position is not None:
        return scope.position * _PER_CALL + next(scope.counts[what])
    return int(place.key(what)[:15], 16)


def calls_in(input: Any, key: str = "messages") -> list[ToolCall]:
    """The tool calls that a node is given, in any of the forms that a `ToolNode` takes."""
    if isinstance(input, Mapping):
        input = [input["tool_call"]] if "tool_call" in input else input.get(key)
    elif not isinstance(input, list):
        input = getattr(input, key, None)
    if not isinstance(input, list) or not input:
        return []
    if isinstance(input[-1], dict) and input[-1].get("type") == "tool_call":
        return input
    return next((m.tool_calls for m in reversed(input) if isinstance(m, AIMessage)), [])


class Scopes:
    """`Recorder` calls it first thing, still in the frame of whatever starts."""

    def __init__(
        self,
        attempt: Attempt,
        saver: RunSaver,
        policies: ToolPolicies,
        answer: Callable[[Any, Any], Any],
    ) -> None:
        self._attempt, self._saver, self._policies, self._answer = attempt, saver, policies, answer
        self._names: dict[str, str] = {}
        self.tasks: dict[UUID, Scope] = {}
        self.tools: dict[UUID, tuple[Scope, bool]] = {}
        """Each with whether only its `ToolNode`'s own error handling stands around it."""

    def chain_starts(self, run_id: UUID, inputs: Any) -> None:
        if (config := private.starting_task()) is None:
            return
        given, about = config["configurable"], config["metadata"]
        parent, name = current_scope(), about["langgraph_node"]
        namespace, _, own = given["checkpoint_ns"].rpartition("|")
        task_id = own.rpartition(":")[2]
        if parent is not None and parent.task.id == task_id:
            return
        checkpoint_id = given["checkpoint_map"][namespace]
        checkpointed = OWN in given and (parent is None or parent.task.checkpointed)
        if parent is not None and private.is_functional(config):
            namespace = parent.task.namespace
        elif not self._saver.keeps(namespace) or given.get(private.DURABILITY) == "exit":
            checkpointed = False
        if given.get(private.DURABILITY) == "sync":
            # Each task waits for its own checkpoint, and this breaks a subgraph that has none.
            given[private.DURABILITY] = "async"
        if task_id not in self._names:
            # A graph without checkpoints starts over with new ids, so its tasks are counted.
            outer = None if checkpointed else locate()
            path = str(about["langgraph_path"])
            self._names[task_id] = outer.key("node", name, path) if outer else task_id
        calls = calls_in(inputs)
        task = Task(task_id, name, config, parent, calls, checkpointed, namespace, checkpoint_id)
        place = Place(self._names[task_id], call_id=parent.place.call_id if parent else None)
        scope = Scope(task, place, parent.tool if parent else None)
        self.tasks[run_id] = given[_KEY] = scope
        if OWN in given:
            private.take_over_task(config, self._answer, _count)

    def tool_starts(
        self,
        run_id: UUID,
        metadata: dict[str, Any] | None,
        inputs: dict[str, Any] | None,
        tool_call_id: str | None,
    ) -> None:
        (tool, config), parent = private.starting_tool(), current_scope()
        if tool is None:
            return
        wrapped = guarding.is_wrapped(tool)
        if not wrapped:
            self._check_unguarded(tool)
        if parent is None or config is None:
            return
        position = _position(parent, tool.name, tool_call_id, inputs)
        if position is None:
            name = self._attempt.require_place("A tool call").key("tool", tool.name)
        else:
            name = call_name(parent, position)
        # The thread's transcript knows the outermost call.
        place = Place(name, call_id=parent.place.call_id or tool_call_id)
        scope = Scope(parent.task, place, tool.name, position, is_call=True)
        config["configurable"] = {**config.get("configurable", {}), _KEY: scope}
        by_node = tool_call_id and (metadata or {}).get("lc_tool_call_id") == tool_call_id
        self.tools[run_id] = scope, bool(by_node) and not wrapped

    def _check_unguarded(self, tool: BaseTool) -> None:
        if inside_effect.get() or guarding.policy_for(tool, [self._policies]) is None:
            return
        problem = (
            f"{tool.name} counts as an effect, but is called where durable() cannot guard it: by "
            "a function, or by a graph that a function invokes. Give that agent an "
            "OutliveMiddleware, or call the tool inside a @ledger.effect or a ToolNode."
        )
        if tool.name in self._policies.effects or guarding.is_unhinted_mcp(tool):
            self._attempt.stop(UsageError(f"{problem} Nothing was sent."))
        warnings.warn(problem, stacklevel=1)


def call_name(node: Scope, position: int) -> str:
    return digest(node.place.name, "call", position).hex()


def _position(parent: Scope, name: str, call_id: str | None, args: Any) -> int | None:
    """Which of the task's committed calls this is. Threads may start them in any order."""
    if parent.is_call:
        return None
    if (known := position_in_node.get()) is not None and known[0] is parent.task:
        return known[1]
    alike = [
        (call["args"] != args, position)
        for position, call in enumerate(parent.task.calls)
        if (call["id"], call["name"]) == (call_id, name)
    ]
    return min(alike)[1] if alike else None

"""A workflow of one run's own. A `Workflow` holds state, and so do its executors.

Data is copied. Whatever is live, such as a client, a lock or a function, is shared.
"""

import asyncio
import copy
import dataclasses
import functools
import itertools
import typing
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from agent_framework import (
    AgentExecutor,
    AgentSession,
    Executor,
    FunctionalWorkflow,
    FunctionalWorkflowAgent,
    FunctionalWorkflowDefinition,
    FunctionTool,
    InProcRunnerContext,
    RawAgent,
    Workflow,
    WorkflowAgent,
    WorkflowExecutor,
)
from pydantic import BaseModel

from outlive import UsageError
from outlive.adapter import Replay, attributes_of, digest, set_attributes
from outlive_agent_framework import private, wiring
from outlive_agent_framework.engine import Engine
from outlive_agent_framework.executor_state import ENGINES_OWN, state_of
from outlive_agent_framework.executors import Recorder
from outlive_agent_framework.holdings import (
    SCALARS,
    attributes_used_by,
    holds_part,
    holds_signal,
    is_data,
    is_frameworks,
    methods_of,
    parts_of,
)

_FUNCTIONAL = (
    "A functional workflow (@workflow) keeps a record of its own, which is not durable. Make the "
    "function a @ledger.job, and call each @step through current_run().step(...)."
)
REFUSED: dict[type, str] = {
    WorkflowAgent: (
        "workflow.as_agent() turns requests for input into tool calls, which cannot wait. Give "
        "durable the workflow itself, or put it inside another with WorkflowExecutor."
    ),
    FunctionalWorkflow: _FUNCTIONAL,
    FunctionalWorkflowAgent: _FUNCTIONAL,
    FunctionalWorkflowDefinition: _FUNCTIONAL,
}


class Copier:
    """Makes one copy.

    Args:
        replay: What the copy is to record itself in. Without one, it is a plain workflow.
        is_fresh: Whether an executor was built for this attempt. That one is used as it is, so
            that a closure which holds it sees the run's state.
    """

    def __init__(
        self, replay: Replay | None = None, is_fresh: Callable[[Executor], bool] = lambda _: False
    ) -> None:
        self._replay, self._is_fresh = replay, is_fresh
        self._made: dict[int, Any] = {}
        self._originals: list[Any] = []  # so that no id is used twice
        self._shared: set[int] = set()
        self._classes: set[type] = set()
        self._sessions = itertools.count()
        self.engines: dict[int, Engine] = {}
        """By the id of the workflow's copy."""

    def copy(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) not in self._made:
            self._originals.append(value)
            self._made[id(value)] = self._copy(value)
        return self._made[id(value)]

    def _copy(self, value: Any) -> Any:
        for kind, advice in REFUSED.items():
            if isinstance(value, kind):
                raise UsageError(advice)
        if isinstance(value, Workflow):
            return self._workflow(value)
        if isinstance(value, Executor):
            return self._executor(value)
        if isinstance(value, RawAgent):
            return self._agent(value)
        if isinstance(value, AgentSession):
            return self._session(value)
        if isinstance(value, MethodType) and holds_part(value.__self__):
            return MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, functools.partial):
            keywords = {name: self._part(one) for name, one in value.keywords.items()}
            args = map(self._part, value.args)
            return functools.partial(self.copy(value.func), *args, **keywords)
        if isinstance(value, FunctionType):
            self._check(value)
            return value
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        if isinstance(value, list | dict | deque | set) or holds_part(value):
            return self._opened(value)
        if is_data(value):
            return copy.deepcopy(value, self._made)
        if _holds_data(value):
            return self._opened(value)
        self._shared.add(id(value))
        return value

    def _part(self, value: Any) -> Any:
        return self.copy(value) if holds_part(value) else value

    def _opened(self, value: Any) -> Any:
        made = self._made[id(value)] = copy.copy(value)
        if isinstance(value, dict):
            made.update({key: self.copy(item) for key, item in value.items()})
        elif isinstance(value, list | deque):
            for index, item in enumerate(value):
                made[index] = self.copy(item)
        set_attributes(made, {name: self.copy(one) for name, one in attributes_of(value).items()})
        return made

    def _workflow(self, workflow: Workflow) -> Workflow:
        made = self._made[id(workflow)] = copy.copy(workflow)
        executors = {id: self.copy(executor) for id, executor in workflow.executors.items()}
        groups = [self._edges(group) for group in workflow.edge_groups]
        context = InProcRunnerContext()
        if self._replay is not None:
            context = engine = Engine(
                self._replay, workflow.start_executor_id, groups, self._classes
            )
            groups = [engine.recording(group) for group in groups]
            self.engines[id(made)] = engine
            for executor in executors.values():
                if "execute" in vars(executor):
                    raise UsageError(
                        f"Executor {executor.id!r} is in two workflows, or in those of two runs. "
                        "Make one for each."
                    )
                executor.execute = Recorder(executor, engine, _repeats(executor), self._shared)
        shown = workflow.to_dict()
        Workflow.__init__(
            made,
            groups,
            executors,
            executors[workflow.start_executor_id],
            context,
            workflow.name,
            workflow.description,
            workflow.max_iterations,
            shown["output_executors"],
            shown["intermediate_executors"],
        )
        return made

    def _edges(self, group: Any) -> Any:
        for case in getattr(group, "cases", ()):
            self._check(getattr(case, "condition", None))
        made = copy.copy(group)
        for name, one in vars(group).items():
            if callable(one):
                setattr(made, name, self.copy(one))
        made.edges = [self._opened(edge) for edge in group.edges]
        return made

    def _executor(self, executor: Executor) -> Executor:
        made = executor if self._is_fresh(executor) else copy.copy(executor)
        self._made[id(executor)] = made
        for name, value in attributes_of(executor).items():
            if name not in ENGINES_OWN or isinstance(value, dict | FunctionType):
                set_attributes(made, {name: self.copy(value)})
            elif isinstance(value, asyncio.Lock):
                set_attributes(made, {name: asyncio.Lock()})
            if name in ENGINES_OWN and isinstance(value, dict):  # its handlers, by what they take
                self._classes.update(_local_classes(tuple(value)))
        for method in methods_of(executor):
            self._check(method)
        if isinstance(made, AgentExecutor):
            _check_participant(made.agent)
        if isinstance(made, WorkflowExecutor) and id(made.workflow) in self.engines:
            self.engines[id(made.workflow)].may_be_caught = False
        return made

    def _agent(self, agent: RawAgent[Any]) -> Any:
        """An agent's state is in its session. Only what it has in common with an executor follows.

        That is how a handoff's middleware tells its executor whom the model has chosen.
        """
        made = copy.copy(agent)
        for name, value in vars(agent).items():
            if type(value) is list:
                vars(made)[name] = [self._following(item) for item in value]
        if tools := getattr(agent, "default_options", {}).get("tools"):
            tools = [self._following(tool) for tool in tools]
            vars(made)["default_options"] = vars(agent)["default_options"] | {"tools": tools}
        return made

    def _following(self, item: Any) -> Any:
        def moved(one: Any) -> bool:
            if isinstance(one.__self__ if isinstance(one, MethodType) else one, Executor):
                return True
            return parts_of(one) is not None and self._made.get(id(one), one) is not one

        if moved(item):
            return self.copy(item)
        if not (held := {name: one for name, one in attributes_of(item).items() if moved(one)}):
            self._check_tool(item)
            return item
        made = copy.copy(item)
        set_attributes(made, {name: self.copy(one) for name, one in held.items()})
        return made

    def _check_tool(self, tool: Any) -> None:
        """Or middleware. An agent that is a tool is not copied, so its own tools cannot follow."""
        if not isinstance(tool, FunctionTool):
            self._check(tool)
        elif wiring.is_recorded(agent := private.agent_of(tool)):
            for inner in agent.default_options.get("tools") or ():
                self._check_tool(inner)
        elif tool.func is not None:
            owners = (one for one in attributes_of(tool).values() if isinstance(one, Executor))
            for function in (tool.func, *(MethodType(tool.func, one) for one in owners)):
                self._check(function)

    def _session(self, session: AgentSession) -> AgentSession:
        """A store that goes by the session's id must not show one run what another has said."""
        id = session.session_id
        if self._replay is not None and is_random(id):
            own = digest(self._replay.attempt.key.hex(), next(self._sessions))
            id = str(uuid.UUID(bytes=own[:16]))
        made = AgentSession(session_id=id, service_session_id=session.service_session_id)
        made.state.update(self.copy(session.state))
        return made

    def _check(self, function: Any) -> None:
        """Code that reaches a part past its copy would read and write what all runs share."""
        for held, name in attributes_used_by(function):
            if isinstance(held, Workflow) and name == "run":
                is_shared = not self._is_fresh(held.get_start_executor())
                what, advice = "runs a workflow", "Make that an attribute of its executor"
            elif isinstance(held, Executor):
                is_own = name in state_of(held) or hasattr(type(held), name)
                is_shared = is_own and not (hasattr(Executor, name) or self._is_fresh(held))
                what, advice = f"uses {name} of executor {held.id!r}", "Put that in the message"
            else:
                continue
            if is_shared:
                raise UsageError(
                    f"{function.__qualname__} {what}, which all runs would share. {advice}, or "
                    "give durable a function that builds the workflow and all its parts."
                )


def _local_classes(annotation: Any) -> Iterator[type]:
    parts = annotation if isinstance(annotation, tuple) else typing.get_args(annotation)
    for part in parts:
        yield from _local_classes(part)
    if isinstance(annotation, type) and "<locals>" in annotation.__qualname__:
        yield annotation


def is_random(text: str) -> bool:
    try:
        return uuid.UUID(text[-36:]).version == 4
    except ValueError:
        return False


def _holds_data(value: Any, depth: int = 4) -> bool:
    """Of what cannot be stored: a dataclass or model, and what holds no worse than functions."""
    if (parts := parts_of(value)) is None or not depth or holds_signal(value, 0):
        return False
    if dataclasses.is_dataclass(value) or isinstance(value, BaseModel):
        return True
    return all(
        isinstance(part, FunctionType) or is_data(part) or _holds_data(part, depth - 1)
        for part in parts
    )


def _check_participant(agent: Any) -> None:
    """An agent that is the application's own code is recorded as any executor is."""
    is_ready_made = isinstance(agent, RawAgent) or is_frameworks(type(agent))
    if is_ready_made and not wiring.is_recorded(agent):
        raise UsageError(
            f"A durable run cannot see what this {type(agent).__name__} sends, so it would be "
            "sent again after a crash. Call it from an executor of your own, in an effect if it "
            "acts."
        )


def _repeats(executor: Executor) -> bool:
    """Whether its state is only rebuilt by running it again, which its own records make cheap."""
    if isinstance(executor, AgentExecutor):
        return wiring.is_recorded(executor.agent)
    return any(holds_part(one, kinds=Workflow) for one in state_of(executor).values())

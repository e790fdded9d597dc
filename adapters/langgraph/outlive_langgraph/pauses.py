"""`interrupt()`, the human-in-the-loop middleware and breakpoints, as waits in the ledger.

Answer through `ledger.waits`, not with `Command(resume=)`. These waits expire after 48 hours.

`interrupt(value)` becomes a question with `value` as its `payload`, and returns the answer. If the
question is rejected or expires it raises `NoAnswer`, and from a tool the model is told.

- The wait appears once the other tasks of its step have stopped.
- An answer belongs to the place that asked and to the value shown. A value that differs on a replay
  is a new question, unless it differs only in a fresh id or time.
- `None` is refused as an answer, and so is one that does not fit `response_schema`.

`HumanInTheLoopMiddleware`, in either mode, gives an approval for each call. The call then runs,
with the approver's `args=` if there are any, or the model is told of the refusal.

- An edit is refused if it does not fit its tool, or if `allowed_decisions` excludes it.
- In batched mode, a call whose `allowed_decisions` has neither `reject` nor `respond` cannot be
  rejected, and `wait.rejectable` is false: cancel its run instead. If its wait expires, the run
  fails with `NoAnswer` and the call is not made.

`interrupt_before` and `interrupt_after` become an approval. The graph then goes on, with any
`update_state` that was made meanwhile. If it is rejected or expires before a `ToolNode`, the model
is told. Elsewhere, in a graph that a function invokes, or where a fork starts, the run fails.
"""

import itertools
import logging
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot
from pydantic import TypeAdapter, ValidationError

from outlive import NoAnswer, Refused, Wait, WaitKind, WaitStatus
from outlive.adapter import Attempt, DeferredWaits, Signature, inside_effect, reason_of, schema_of
from outlive_langgraph import private
from outlive_langgraph.checkpoints import id_of
from outlive_langgraph.places import Graph, calls_in, current_scope

log = logging.getLogger("outlive")

Fault: TypeAlias = Callable[[Any], str | None]
"""Says what is wrong with an answer, if anything."""


class _Declined(NoAnswer, Refused):
    """An effect that was still asking for leave has not been applied."""

    def __init__(self, wait: Wait) -> None:
        Refused.__init__(self, wait.refusal)
        self.wait = wait


class _Unfit(Exception):
    """Why the graph cannot take an answer."""


class Pauses:
    """Answers each `interrupt()` from the wait that has its place and shows its value."""

    def __init__(self, attempt: Attempt, fork: str | None) -> None:
        self._attempt, self._fork = attempt, fork
        self._waits = DeferredWaits(attempt)
        self.passed: set[str] = set()
        self.refusals: dict[str, str] = {}

    async def load(self) -> None:
        """`interrupt()` cannot be awaited, so its answers have to be at hand."""
        await self._waits.load()

    async def park_if_open(self) -> None:
        """Call once the graph has stopped."""
        if asked := await self._waits.open():
            self._attempt.park(asked)

    def answer(self, value: Any, schema: Any) -> Any:
        """What `interrupt(value)` returns, or None for as long as it has to interrupt."""
        key = self._attempt.require_place("interrupt()").key("interrupt")
        fault = _validator(schema)
        if isinstance(value, dict) and value.keys() == {"action_requests", "review_configs"}:
            reviews = zip(value["action_requests"], value["review_configs"], strict=True)
            decisions = [
                self._review(
                    f"{key} {at}", action, _allows(review["allowed_decisions"]), batch=True
                )
                for at, (action, review) in enumerate(reviews)
            ]
            return None if None in decisions else {"decisions": decisions}
        if isinstance(value, dict) and value.get("type") == "tool_approval":
            return self._review(key, value, fault)
        return self._question(key, value, fault, schema)

    def _taken(self, key: str, kind: WaitKind, take: Callable[[Wait], Any], **shown: Any) -> Any:
        """What `take` makes of the closed wait at `key`. If it raises `_Unfit`, it asks again."""
        place = self._attempt.require_place("interrupt()")
        # The effect could not start again if it had to wait for a question in its own body.
        spot = None if inside_effect.get() else self._attempt.trail.at(place, key, "interrupt()")
        for number in itertools.count():
            if (wait := self._waits.ask(f"{key} {number}", kind, spot=spot, **shown)) is None:
                break
            try:
                return take(wait)
            except _Unfit as why:
                shown["problem"] = wait.describe_problem(str(why))
            log.warning("The graph cannot take the answer to wait %s, so it asks again", wait.id)
        return None

    def _question(self, key: str, value: Any, fault: Fault, schema: Any) -> Any:
        def take(wait: Wait) -> Any:
            if wait.status is not WaitStatus.ANSWERED:
                raise _Declined(wait)
            if why := "it is null" if wait.answer is None else fault(wait.answer):
                raise _Unfit(why)
            return wait.answer

        scope = current_scope()
        known = schema if schema is None or isinstance(schema, dict) else schema_of(schema)
        # LangGraph takes None for no answer.
        accepts = {"not": {"type": "null"}} | (known or {})
        shown = {"payload": value, "tool": scope and scope.tool, "accepts": accepts}
        return self._taken(key, WaitKind.QUESTION, take, **shown)

    def _review(
        self, key: str, action: dict[str, Any], fault: Fault, *, batch: bool = False
    ) -> Any:
        name, args = action["name"], action["args"]

        def edit(args: Any) -> dict[str, Any]:
            return {"type": "edit", "edited_action": {"name": name, "args": args}}

        def take(wait: Wait) -> Any:
            choices: list[dict[str, Any]]
            if wait.status is WaitStatus.APPROVED:
                choices = [edit(wait.answer)]
                if wait.entered is None:
                    choices.insert(0, {"type": "approve"})
                elif wait.accepts and (why := signature.problem(args, wait.entered)):
                    raise _Unfit(why)
            elif wait.status is WaitStatus.ANSWERED:
                choices = [{"type": "respond", "message": wait.answer}]
            else:
                choices = [{"type": no, "message": wait.refusal} for no in ("reject", "respond")]
                if all(map(fault, choices)):
                    raise _Declined(wait)
            if all(map(fault, choices)):
                raise _Unfit(fault(choices[-1]))
            return next(choice for choice in choices if not fault(choice))

        # The model's own arguments may not fit the tool, and an edit may be what mends them.
        why_not = fault(edit(args))
        signature = _signature_of(name, editable=not why_not or "edited_action.args" in why_not)
        shown = {"payload": action, "tool": name, "args": args}
        if not (why_not and fault({"type": "approve"})):
            accepts = signature.accepts(args)
            # Only around a tool's own call does `_Declined` reach the model.
            if batch and all(fault({"type": no}) for no in ("reject", "respond")):
                accepts["x-rejectable"] = False
            return self._taken(key, WaitKind.APPROVAL, take, accepts=accepts, **shown)
        accepts = {"type": "string"} if fault({"type": "respond", "message": 0}) else {}
        if fault({"type": "respond", "message": ""}):
            accepts = {"not": {}}
        return self._taken(key, WaitKind.QUESTION, take, accepts=accepts or None, **shown)

    async def pass_breakpoints(self, graph: Graph, config: RunnableConfig, head: str) -> bool:
        """Whether the graph stands at a breakpoint. Parks the run until each has a decision.

        LangGraph passes a breakpoint whenever it is continued, also after a crash just before it,
        so this looks at where the graph stands and not at how it stopped.

        Args:
            graph: The run's.
            config: Names the run's last checkpoint.
            head: The checkpoint that it will go on from, which a person may have edited since.
        """
        state = await graph.aget_state(config, subgraphs=True)
        found = [one async for one in _breakpoints(graph, state, config)]
        for checkpoint, payload, only_tools in found:
            is_root = checkpoint == id_of(state.config)
            # A fork is asked about before LangGraph copies its checkpoint under a new id.
            is_copy = is_root and (state.metadata or {}).get("source") == "fork"
            key = f"breakpoint {self._fork if is_copy and self._fork else checkpoint}"
            self.passed.add(key)
            wait = self._waits.ask(key, WaitKind.APPROVAL, payload=payload)
            if wait is not None and wait.status is not WaitStatus.APPROVED:
                if not only_tools or head == self._fork:
                    raise NoAnswer(wait)
                self.refusals[head if is_root else checkpoint] = wait.refusal
        await self.park_if_open()
        return bool(found)


def _validator(schema: Any) -> Fault:
    def fault(answer: Any) -> str | None:
        try:
            if schema is not None and not isinstance(schema, dict):
                TypeAdapter(schema).validate_python(answer)
        except ValidationError as error:
            return reason_of(error)
        return None

    return fault


def _allows(kinds: Collection[str]) -> Fault:
    return lambda decision: None if decision["type"] in kinds else "that decision is not allowed"


def _signature_of(name: str, *, editable: bool) -> Signature:
    """A review only names its tool, which is in one of its graph's nodes."""
    scope = current_scope()
    nodes = [node.bound for node in scope.task.call.graph.nodes.values()] if scope else []
    tools = (node.tools_by_name.get(name) for node in nodes if isinstance(node, ToolNode))
    if (tool := next(filter(None, tools), None)) is None:
        return Signature(editable=editable)
    if isinstance(shown := tool.tool_call_schema, dict):
        return Signature(schema=shown, editable=editable)
    return Signature(tool.args_schema, schema_of(shown), editable=editable)


def has_breakpoints(graph: Graph) -> bool:
    graphs = [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))]
    return any(
        one.interrupt_before_nodes or one.interrupt_after_nodes
        for one in graphs
        if isinstance(one, Pregel)
    )


def _among(state: StateSnapshot, nodes: str | Collection[str]) -> list[str]:
    names = {task.name for task in state.tasks} - {"__start__"}
    return sorted(names if nodes == "*" else names.intersection(nodes))


async def _breakpoints(
    graph: Graph, state: StateSnapshot, config: RunnableConfig, *, wired: bool = True
) -> Any:
    """For each graph that stands at one: its checkpoint, what to show, and if only tools wait.

    Only the tools of a wired graph count, since any other `ToolNode` would not heed a refusal.
    """
    before, after = _among(state, graph.interrupt_before_nodes), []
    source = (state.metadata or {}).get("source")
    if graph.interrupt_after_nodes and state.parent_config and source == "loop":
        saver = config["configurable"][private.CHECKPOINTER]
        parent = {**state.parent_config["configurable"], private.CHECKPOINTER: saver}
        parent.pop("checkpoint_map", None)
        earlier = await private.own_state(graph, saver, {"configurable": parent})
        after = _among(earlier, graph.interrupt_after_nodes)
    if before or after:
        nodes = [graph.nodes[task.name].bound for task in state.tasks]
        tools = [node for node in nodes if isinstance(node, ToolNode)]
        payload: dict[str, Any] = {"before": before, "after": after}
        if tools:
            payload["tool_calls"] = calls_in(state.values, private.messages_key(tools[0]))
        yield id_of(state.config), payload, wired and bool(tools) and len(tools) == len(nodes)
    for task in state.tasks:
        node = graph.nodes[task.name]
        inner, reached = next(iter(node.subgraphs), None), wired and isinstance(node.bound, Pregel)
        if isinstance(task.state, StateSnapshot) and isinstance(inner, Pregel):
            async for found in _breakpoints(inner, task.state, config, wired=reached):
                yield found

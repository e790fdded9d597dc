"""`interrupt()`, the human-in-the-loop middleware and breakpoints, as waits in the ledger."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot
from pydantic import TypeAdapter, ValidationError

from outlive import NoAnswer, Refused, Wait, WaitKind, WaitStatus
from outlive.adapter import Attempt, DeferredWaits, inside_effect, values
from outlive_langgraph import private
from outlive_langgraph.checkpoints import id_of
from outlive_langgraph.places import Graph, calls_in, current_scope

log = logging.getLogger("outlive")


class _Declined(NoAnswer, Refused):
    """An effect that was still asking for leave has not been applied."""

    def __init__(self, wait: Wait) -> None:
        Refused.__init__(self, wait.refusal)
        self.wait = wait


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
        fits = _validator(schema)
        if isinstance(value, dict) and value.keys() == {"action_requests", "review_configs"}:
            reviews = zip(value["action_requests"], value["review_configs"], strict=True)
            decisions = [
                self._review(f"{key} {at}", action, _allows(review["allowed_decisions"]))
                for at, (action, review) in enumerate(reviews)
            ]
            return None if None in decisions else {"decisions": decisions}
        if isinstance(value, dict) and value.get("type") == "tool_approval":
            return self._review(key, value, fits)
        return self._question(key, value, fits)

    def _asking(self, key: str, kind: WaitKind, **shown: Any) -> Iterator[Wait]:
        """The closed waits at `key`. Going on past one asks again."""
        place = self._attempt.require_place("interrupt()")
        # The effect could not start again if it had to wait for a question in its own body.
        spot = None if inside_effect.get() else self._attempt.trail.at(place, key, "interrupt()")
        for number in itertools.count():
            if (wait := self._waits.ask(f"{key} {number}", kind, spot=spot, **shown)) is None:
                return
            yield wait
            log.warning("The graph cannot take the answer to wait %s, so it asks again", wait.id)

    def _question(self, key: str, value: Any, fits: Callable[[Any], bool]) -> Any:
        scope = current_scope()
        for wait in self._asking(key, WaitKind.QUESTION, payload=value, tool=scope and scope.tool):
            if wait.status is not WaitStatus.ANSWERED:
                raise _Declined(wait)
            if wait.answer is not None and fits(wait.answer):
                return wait.answer
        return None

    def _review(self, key: str, action: dict[str, Any], fits: Callable[[Any], bool]) -> Any:
        name, args = action["name"], action["args"]
        edit = {"type": "edit", "edited_action": {"name": name, "args": args}}
        may_run = fits({"type": "approve"}) or fits(edit)
        kind = WaitKind.APPROVAL if may_run else WaitKind.QUESTION
        for wait in self._asking(key, kind, payload=action, tool=name, args=args):
            choices: list[dict[str, Any]]
            if wait.status is WaitStatus.APPROVED:
                choices = [{"type": "edit", "edited_action": {"name": name, "args": wait.answer}}]
                if values.canonical(wait.answer) == values.canonical(args):
                    choices.insert(0, {"type": "approve"})
            elif wait.status is WaitStatus.ANSWERED:
                choices = [{"type": "respond", "message": wait.answer}]
            else:
                choices = [{"type": no, "message": wait.refusal} for no in ("reject", "respond")]
                if not any(map(fits, choices)):
                    raise _Declined(wait)
            if (decision := next(filter(fits, choices), None)) is not None:
                return decision
        return None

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


def _validator(schema: Any) -> Callable[[Any], bool]:
    def fits(answer: Any) -> bool:
        try:
            if schema is not None and not isinstance(schema, dict):
                TypeAdapter(schema).validate_python(answer)
        except ValidationError:
            return False
        return True

    return fits


def _allows(kinds: Collection[str]) -> Callable[[Any], bool]:
    return lambda decision: decision["type"] in kinds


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

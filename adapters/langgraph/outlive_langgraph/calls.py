"""A run's tool calls: those of a `ToolNode`, and those that a function makes."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolCall as Asked
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from outlive import StepKind, UnstorableValue
from outlive.adapter import (
    Flow,
    Message,
    Place,
    Results,
    Said,
    ToolCall,
    call_path,
    digest,
    flow,
    inside_effect,
    tool_raised,
    values,
)
from outlive_langgraph import guarding
from outlive_langgraph.messages import as_list
from outlive_langgraph.places import Scope, current_scope, identify
from outlive_langgraph.recording import Fallible, GraphEntry
from outlive_langgraph.run_history import Line, Until


class _Results(Results[Any]):
    def __init__(self, asked: Asked, *, with_its_task: bool = False) -> None:
        self._asked, self._with_its_task = asked, with_its_task

    def load(self, stored: Any) -> Any:
        return guarding.addressed(values.restore(stored), self._asked)

    def stands(self, value: Any) -> bool:
        if isinstance(value, GraphBubbleUp):
            return False
        if self._with_its_task and not self.is_failure(value):
            return False
        try:
            self.dump(value)
        except UnstorableValue:
            return False
        return True

    def refusal(self, text: str) -> Any:
        return guarding.told(self._asked, text)

    def amended(self, result: Any, text: str, about: str) -> Any:
        def amend(message: ToolMessage) -> ToolMessage:
            said, block = message.content, {"type": "text", "text": text}
            content = f"{said} {text}" if isinstance(said, str) else [*said, block]
            return message.model_copy(update={"content": content})

        return guarding.with_message(result, amend)

    def is_failure(self, result: Any) -> bool:
        return isinstance(result, ToolMessage) and result.status == "error"

    def text(self, result: Any) -> str | None:
        found = as_list(result)
        for one in as_list(result):
            if isinstance(one, Command) and isinstance(one.update, dict):
                found = [*found, *(m for update in one.update.values() for m in as_list(update))]
        own = (m for m in found[::-1] if isinstance(m, ToolMessage))
        return next((str(m.text) for m in own if m.tool_call_id == self._asked["id"]), None)


def _name_of(node: Scope, position: int) -> str:
    return digest(node.place.name, "call", position).hex()


def _line(name: str, tool: str, result: Any, said: Said | None = None) -> Line:
    """For people to read. A replay is not answered from it."""
    text = str(result.text) if isinstance(result, ToolMessage) else None
    return Line(f"tool {name}", StepKind.TOOL, tool, text, said=said)


class Batch:
    """The calls of one execution of a `ToolNode`."""

    def __init__(self, node: Scope, asked: list[Asked], *, has_middleware: bool) -> None:
        self.node, self.asked, self.has_middleware = node, asked, has_middleware
        self._ends: dict[int, Future[None]] = {}

    def _position(self, asked: Asked, ended: Future[None]) -> int:
        """Threads may start them in any order, and a model may give two the same id."""
        alike = [at for at, one in enumerate(self.asked) if one["id"] == asked["id"]]
        alike.sort(key=lambda at: self.asked[at]["args"] != asked["args"])
        spare = range(len(self.asked), len(self.asked) + len(self._ends) + 1)
        return next(at for at in (*alike, *spare) if self._ends.setdefault(at, ended) is ended)

    async def call(self, request: ToolCallRequest, proceed: Callable[[], Awaitable[Any]]) -> Any:
        ended = Future[None]()
        call = _Call(self, request.tool_call, self._position(request.tool_call, ended))
        try:
            try:
                return await call.make(proceed)
            finally:
                ended.set_result(None)
        except Exception:
            # The node would end now, and leave the others running with nobody to hear of them.
            await asyncio.sleep(0)
            for other in list(self._ends.values()):
                await Until(other).arun()
            raise


current_batch: ContextVar[Batch | None] = ContextVar("outlive_batch", default=None)
_current: ContextVar["_Call"] = ContextVar("outlive_call")


class _Call:
    """One call of a reply. Middleware may call its tool any number of times, or not at all."""

    def __init__(self, batch: Batch, asked: Asked, position: int) -> None:
        self._batch, self._node, self._asked, self._position = batch, batch.node, asked, position
        self._name = name = _name_of(batch.node, position)
        # The thread's transcript knows the outermost call.
        id, key = batch.node.place.call_id or asked["id"] or "", f"tool {name}"
        found = batch.node.run.attempt.recorded(key)
        if found is not None and isinstance(found.value, str | None):
            key += " again"
        self._call = ToolCall(key, asked["name"], id, inside=f"around {name}", own_id=asked["id"])
        self._places: dict[str, str] = {}
        """By the arguments that its tool has been called with."""

    async def make(self, proceed: Callable[[], Awaitable[Any]]) -> Any:
        node, asked, call = self._node, self._asked, self._call
        task, attempt = node.task, node.run.attempt
        # Nobody can have edited it yet, and nothing else in the node can stop before it is stored.
        is_alone = len(self._batch.asked) == 1 and task.checkpointed and attempt.number == 1
        results = _Results(asked, with_its_task=is_alone)

        async def run() -> Any:
            if (refusal := node.run.refusals.get(task.checkpoint_id)) is not None:
                return results.refusal(refusal)
            _current.set(self)
            try:
                result = await proceed()
            except GraphBubbleUp as steering:
                return steering
            if self._places or attempt.number == 1:
                return result
            return await node.replay.answered(call, result, results, place=node.here)

        result = await node.replay.call(call, run, results)
        if isinstance(result, GraphBubbleUp):
            raise result
        task.has_progress = True
        if not attempt.has_record(call.key):
            said = None
            if (text := results.text(result)) is not None:
                message = Message(role="tool", text=text, call_id=asked["id"])
                said = Said([message], call_path(node.here))
            task.journal(_line(self._name, asked["name"], result, said))
        return result

    def _place_for(self, request: str) -> str:
        """The same arguments again are a retry. Others are another call."""
        if request not in self._places:
            own, trail = digest(self._name, request).hex(), self._node.run.attempt.trail
            is_first = self._name not in self._places.values() and not trail.under(Place(own).id)
            self._places[request] = self._name if is_first else own
        return self._places[request]

    def handle(self, request: ToolCallRequest, work: Callable[[], Any]) -> Flow[Any]:
        node, asked, around = self._node, request.tool_call, self._node.here
        attempt, plain = node.run.attempt, not self._batch.has_middleware
        arguments = "" if plain else identify([asked["name"], asked["args"]])[0].hex()
        name, entry = self._place_for(arguments), None
        if plain:
            place = around.within(name)
        else:  # what middleware does next rests on each outcome, so each has its own record
            spot = attempt.trail.at(around, around.key("handler", arguments), repr(asked["name"]))
            entry = GraphEntry(attempt, spot, StepKind.NOTE, asked["name"])
            place = spot.inside().within(name)
        if (
            request.tool is None
            and attempt.trail.owes(place.id)
            and not (entry and attempt.has_record(entry.key))
        ):
            node.replay.left_path(f"the agent no longer has the tool {asked['name']!r}")
        position = self._position if name == self._name else None
        self._call.failure = None
        with Scope(node.task, place, asked["name"], position, request.tool).entered():
            if entry is None:
                return (yield from flow.call(work, inline=True))
            results, has_failed = _Results(asked), True
            around.begin_try(place)
            try:
                done = yield from entry.perform.flow(
                    work, results, place=place, cancellations=True, beside_pauses=True
                )
                has_failed = results.is_failure(done)
                return done
            except Exception as error:
                tool_raised(error)
                raise
            finally:
                around.end_try(place, failed=has_failed)


def handle(request: ToolCallRequest, handler: Callable[..., Any]) -> Flow[Any]:
    """Beneath all of a `ToolNode`'s middleware."""
    work = functools.partial(handler, request)
    if current_scope() is None:
        return flow.call(work, inline=True)
    return _current.get().handle(request, work)


async def with_their_effects(output: Any) -> Any:
    """A `ToolNode`'s fallback answers every call, also those that were done."""
    if type(output) is dict:
        return {key: await with_their_effects(value) for key, value in output.items()}
    if type(output) is list:
        return [await with_their_effects(item) for item in output]
    if (node := current_scope()) is None or not isinstance(output, ToolMessage):
        return output
    asked = Asked(name=output.name or "", args={}, id=output.tool_call_id)
    call = ToolCall("fallback", asked["name"], node.place.call_id or output.tool_call_id)
    return await node.replay.answered(call, output, _Results(asked))


def run_tool(
    scope: Scope,
    stock: Callable[..., Any],
    tool: BaseTool,
    /,
    tool_input: Any,
    *args: Any,
    **kw: Any,
) -> Flow[Any]:
    """Every call of a tool in a run comes here. A wired `ToolNode` has already placed its own."""
    if scope.called is tool:
        return (yield from flow.call(lambda: stock(tool, tool_input, *args, **kw), inline=True))
    run, here, id = scope.run, scope.here, kw.get("tool_call_id")
    shown = tool_input if isinstance(tool_input, dict) else {}
    position = _committed(scope, tool.name, id, shown)
    if position is None:
        own = {name: value for name, value in shown.items() if name in tool.args} or tool_input
        spot = yield from scope.match(
            f"tool {tool.name!r}", own, lambda: here.key("tool", tool.name)
        )
        place = spot.inside()
    else:
        place = here.within(_name_of(scope, position))
    place.call_id = place.call_id or id
    # So that what it cites is traced to its result, also where a node passes only the arguments.
    if (answered := position if id else _committed(scope, tool.name, ..., shown)) is not None:
        place.own_call = scope.task.calls[answered]["id"]
    by_node = id is not None and (kw.get("metadata") or {}).get("lc_tool_call_id") == id
    if by_node or not inside_effect.get():
        asked = Asked(name=tool.name, args=shown, id=id)
        tool = guarding.guarded_tool(tool, asked, run.store, run.policies, tells=by_node)
    work = functools.partial(stock, tool, tool_input, *args, **kw)
    with Scope(scope.task, place, tool.name, position, tool).entered():
        result = yield from Fallible(run.attempt, here, place.name, tool.name).around(work, place)
    scope.task.journal(_line(place.name, tool.name, result))
    return result


def _committed(scope: Scope, name: str, id: object, args: dict[str, Any]) -> int | None:
    """Which of the calls in its task's input this is, if any. An `id` of `...` fits each."""
    alike = [
        (any(args.get(key) != value for key, value in call["args"].items()), position)
        for position, call in enumerate(scope.task.calls)
        if id in (call["id"], ...) and call["name"] == name and scope.called is None
    ]
    return min(alike)[1] if alike else None

"""What a node is given when it runs again.

A run goes on from LangGraph's own checkpoints, and no task starts before its checkpoint is stored.
After a crash, a pause or a `RetryPolicy`, the unfinished node starts from its top. If it then takes
another path, the run stops as diverged before it sends anything.

- An effect, a step or a `@task` returns or raises what it did.
- A subgraph goes on from its checkpoints, or raises what it did. Its `stream` gives only the events
  that are new. If the node had left that stream early, and the subgraph would now send something,
  the run stops as diverged.
- A chat model gives the same reply to the same prompt, tools and schema, as one chunk if it is
  streamed. A prompt that differs is simply asked again. A reply is recorded when it is complete,
  but not one from `stream_events(version="v3")` or from a model that is no chat model.
- A call of a `ToolNode` returns its result. Each call that `wrap_tool_call` makes of its handler
  has its own.
- A tool that a function invokes, or a `with_retry()` chain, runs again without sending again, or
  raises what it did.
- A read of the store gives what it gave, if the run has written to the store since.

Tasks, subgraphs, tools and chains are matched by name and input, so they may start in any order. An
input that differs on a replay is another call. So make a time or a fresh id in a
`current_run().step(...)`, and take a subgraph's results from what it returns, since a replay does
not change its input in place again.

The ids of messages and a task's runtime are no part of an input. A config, the attributes of other
objects, a graph's nodes and the strings and numbers that a function closes over only tell apart
calls that are otherwise equal. If they vary, the first replay waits some seconds to find that out.

Each try of `with_retry()` or a `RetryPolicy` replays the one before, so a completed effect is not
sent again. A retry asks the model again unless something was sent on its reply. Inside a tool that
`effects=` or `strict=` guards, `with_retry()` makes one try, unless the policy has `idempotent_for`
or the chain is only a prompt, a model and a parser.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from langgraph.errors import GraphBubbleUp

from outlive import StepKind
from outlive.adapter import Attempt, Codec, Entry, Flow, Place, Replay, Spot, flow


class GraphEntry(Entry):
    @flow.operation
    def keep_error(self, error: Exception) -> Flow[None]:
        """LangGraph steers by raising these, and they are no failures."""
        if not isinstance(error, GraphBubbleUp):
            yield from super().keep_error.flow(error)


def keep_number(replay: Replay, spot: Spot, inside: Place) -> Flow[None]:
    """Before LangGraph stores anything under this number, or another input could be given it."""
    if not replay.attempt.has_record(key := f"start of {spot.key}"):
        yield from replay.entry(key, StepKind.NOTE, spot.label, place=inside).keep.flow(None)


class Unkept(Codec[Any]):
    def stands(self, value: Any) -> bool:
        return False


class Fallible(GraphEntry):
    """For work that is done again on a replay, unless it raised: its caller may have paid since."""

    def __init__(self, attempt: Attempt, around: Place, inside: str, name: str) -> None:
        spot = attempt.trail.at(around, f"error of {inside}", repr(name))
        super().__init__(attempt, spot, StepKind.STEP, name, inside=inside)
        self._began = time.monotonic()

    @flow.operation
    def recall(self) -> Flow[Any]:
        yield from super().recall.flow()
        if self.replaces:
            yield from self.forget_error()
        return None

    def around(self, work: Callable[[], Any], place: Place) -> Flow[Any]:
        return self.perform.flow(
            work, Unkept(), place=place, cancellations=True, beside_pauses=True
        )

    def failed(self, error: Exception | asyncio.CancelledError) -> Flow[None]:
        """For work that is no single call, and so cannot be given to `around`."""
        if isinstance(error, asyncio.CancelledError):
            return self.keep_cancellation(error, self._began)
        return self.keep_error.flow(error)

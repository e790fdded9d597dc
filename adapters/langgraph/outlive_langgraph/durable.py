"""`durable`: a compiled graph whose runs go on from their own checkpoints."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from langchain.agents.middleware import PIIDetectionError
from langchain.agents.middleware.model_call_limit import ModelCallLimitExceededError
from langchain.agents.middleware.tool_call_limit import ToolCallLimitExceededError
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.pregel import Pregel

from outlive import Durable, Ledger, Run, UsageError
from outlive.adapter import Attempt, DurableSettings, Finished, LedgerLike, as_ledger, store_of
from outlive_langgraph import messages, nested_agents, probe, results, seams
from outlive_langgraph.checkpoints import FRAMEWORK
from outlive_langgraph.history import OutliveSaver
from outlive_langgraph.invocation import Invocation, Wired
from outlive_langgraph.memory import OutliveStore
from outlive_langgraph.needs import SEAMS
from outlive_langgraph.pauses import has_breakpoints
from outlive_langgraph.places import Graph
from outlive_langgraph.run_history import for_tenant
from outlive_langgraph.wiring import Wiring


class DurableGraph(Durable):
    """What `durable` returns. `run.output` is what `invoke` returns."""

    framework = FRAMEWORK
    _refused_options: ClassVar[Mapping[str, str]] = {
        "input": "a run's input is the one that was committed.",
        "durability": "each checkpoint has to be stored before the next step starts.",
        "checkpoint_during": "each checkpoint has to be stored before the next step starts.",
        "control": "a worker drains its runs itself.",
        "interrupt_before": "every attempt must stop at the same places. Give it to compile().",
        "interrupt_after": "every attempt must stop at the same places. Give it to compile().",
    }
    _final_errors = (
        GraphRecursionError,
        ModelCallLimitExceededError,
        ToolCallLimitExceededError,
        PIIDetectionError,
    )

    def __init__(
        self,
        graph: Graph,
        ledger: LedgerLike = None,
        *,
        name: str | None = None,
        **settings: Unpack[DurableSettings],
    ) -> None:
        check_seams()
        if not isinstance(graph, Pregel):
            hint = " Call its compile() first." if hasattr(graph, "compile") else ""
            raise UsageError(f"durable takes a compiled graph, not a {type(graph).__name__}.{hint}")
        ledger = as_ledger(ledger)
        super().__init__(ledger, name or _name_of(graph), **settings)
        wiring = Wiring(store_of(ledger), self.policies)
        self.graph = wiring.graph(graph)
        """The wired copy, for `get_state` and its like. It sees the ledger's own tenant.

        To read another tenant's threads, call `durable` with `ledger.scoped(tenant)`.
        """
        if elsewhere := {*self.policies.effects, *self.policies.read_only} - wiring.tools:
            held = nested_agents.tool_names(graph) & elsewhere
            self.policies.check_names(wiring.tools | held)
        self.graph.checkpointer = saver = _saver_for(graph, ledger)
        if graph.store is None:
            self.graph.store = OutliveStore(ledger)
        self._wired = Wired(
            self.graph, saver, store_of(ledger), self.policies, has_breakpoints(self.graph)
        )
        _warn_of_remote_graphs(graph)
        seams.install()

    def _prepare_input(self, input: Any) -> Any:
        return messages.prepare(self.graph, input)

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        return await Invocation(self._wired, attempt, options).finish()

    async def _load_output(self, run: Run) -> Any:
        saver = for_tenant(self._wired.saver, run.tenant)
        return await results.load(self.graph, saver, run.thread, run.output)


def durable(
    graph: Graph,
    ledger: LedgerLike = None,
    *,
    name: str | None = None,
    **settings: Unpack[DurableSettings],
) -> DurableGraph:
    """Give a compiled graph, a `create_agent` or an `@entrypoint` durable runs.

    The graph is left as it is. Its copy uses an `OutliveSaver` with the serializer of the graph's
    own saver, and an `OutliveStore` if the graph has no store. A string as input is one user
    message if the state has `messages`. Other input is passed as it is.

    Workers find the graph by `name`, which is required unless the graph has one from
    `compile(name=)`, `create_agent(name=)` or an `@entrypoint`.

    `options(run)` returns keyword arguments of `ainvoke` and `astream`. `run.data` is the `data=`
    that the run was sent with, by default `{}`.

    ```python
    def options(run):
        return {
            "context": Context(db=pool, locale=run.data["locale"]),
            "config": {"configurable": {"checkpoint_id": run.data.get("fork_from")}},
            "stream_mode": "messages",  # used by support.stream(...)
        }
    ```

    The context is built anew for each attempt, so what a tool must keep belongs in the state.
    `durability`, `control`, `interrupt_before`, `interrupt_after` and another `thread_id`,
    `user_id` or `checkpoint_ns` are refused.

    A `checkpoint_id` of the root graph forks the thread there, with new input or with `None`. A
    fork is a new run, and so is any run with `None` as its input: it asks its own questions and
    sends its own effects, except those whose intent is spent. To continue a run, use `resume`.

    `effects=`, `strict=` and the default for MCP tools reach every tool of the run, also in an
    agent that a tool or a node invokes. `effects=` and `read_only=` may name such a tool if the
    graph's functions refer to it or to its agent. Otherwise give that agent an `OutliveMiddleware`.
    Under `strict=True`, a function that invokes an agent is an effect like any other tool, so name
    it in `read_only=` if that is all it does. `graph.as_tool()` needs no such entry.

    To see what a function invokes, the first `durable` in a process wraps a few methods of
    `Pregel`, `BaseChatModel`, `BaseTool`, `RunnableRetry` and `SummarizationMiddleware` on their
    classes, as tracers do. Outside a durable run they are the stock methods.
    """
    return DurableGraph(graph, ledger, name=name, **settings)


def check_seams() -> None:
    SEAMS.check(lambda trial: probe.program(trial, DurableGraph))


def _warn_of_remote_graphs(graph: Graph) -> None:
    for name, inner in graph.get_subgraphs(recurse=True):
        if not isinstance(inner, Pregel):
            warnings.warn(
                f"Node {name!r} runs a {type(inner).__name__} elsewhere, so Outlive cannot guard "
                "its tools: after a crash it is invoked again. If it changes anything, invoke it "
                "inside a @ledger.effect.",
                stacklevel=4,
            )


def _name_of(graph: Graph) -> str:
    """An `@entrypoint` is named by its one node."""
    name = next(iter(graph.nodes)) if len(graph.nodes) == 1 else graph.get_name()
    if name == "LangGraph":
        raise UsageError(
            "This graph has no name of its own, so a worker could not tell its runs from another "
            'graph\'s. Give it one, as in durable(graph, ledger, name="support").'
        )
    return name


def _saver_for(graph: Graph, ledger: Ledger) -> OutliveSaver:
    own = graph.checkpointer
    if not isinstance(own, BaseCheckpointSaver):
        return OutliveSaver(ledger)
    kept = isinstance(own, OutliveSaver) and store_of(own.ledger).database.is_same(
        store_of(ledger).database
    )
    if not kept and not isinstance(own, InMemorySaver):
        warnings.warn(
            f"Durable runs keep their checkpoints in {ledger!r}, and do not see the threads in "
            f"the graph's {type(own).__name__}. `outlive import` copies them.",
            stacklevel=4,
        )
    return OutliveSaver(ledger, serde=own.serde)

"""What `durable` must know of an agent before it runs: whether it can, and what its tools are."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard

from agent_framework import (
    Agent,
    AgentMiddlewareLayer,
    BackgroundAgentsProvider,
    BaseChatClient,
    FunctionTool,
    HistoryProvider,
    InMemoryHistoryProvider,
    MiddlewareFailure,
    RawAgent,
)
from agent_framework.exceptions import AgentContentFilterException, ChatClientContentFilterException

from outlive import UsageError
from outlive.adapter import ToolPolicies
from outlive_agent_framework import private
from outlive_agent_framework.history import OutliveHistoryProvider


def is_guardrails_stop(error: BaseException) -> bool:
    """A retry would ask again until it passed. With a cause, the check itself has failed."""
    if isinstance(error, MiddlewareFailure):
        return error.__cause__ is None
    return isinstance(error, AgentContentFilterException | ChatClientContentFilterException)


def is_recorded(agent: object) -> TypeGuard[Agent[Any]]:
    """Whether its model and its tools are called from this process, where a run can see them."""
    has_layers = isinstance(agent, AgentMiddlewareLayer) and isinstance(agent, RawAgent)
    return has_layers and isinstance(getattr(agent, "client", None), BaseChatClient)


def check_agent(agent: object) -> Agent[Any]:
    if not is_recorded(agent):
        raise UsageError(
            f"durable needs an Agent whose client is a BaseChatClient, or a Workflow. It cannot "
            f"see what this {type(agent).__name__} sends. Call it from a tool or a job, in an "
            "effect if it acts and in current_run().step(...) if it does not."
        )
    own_history(agent)
    return agent


def own_history(agent: Agent[Any]) -> HistoryProvider | None:
    """The provider that the run's thread takes the place of."""
    found = [p for p in agent.context_providers if isinstance(p, HistoryProvider)]
    loading = [provider for provider in found if provider.load_messages]
    if loading[1:] or not all(
        type(one) in (InMemoryHistoryProvider, OutliveHistoryProvider) for one in loading
    ):
        raise UsageError(
            f"A durable agent's history is its thread in the ledger, so it cannot also load from "
            f"{type(loading[-1]).__name__}. Remove that provider, or give it load_messages=False "
            "to keep a copy there."
        )
    return loading[0] if loading else None


def with_history(agent: Agent[Any], history: HistoryProvider) -> Agent[Any]:
    """A copy whose history is that of the run. It shares the agent's client and connections."""
    own, wired = own_history(agent), copy.copy(agent)
    providers = agent.context_providers
    wired.context_providers = [history if one is own else one for one in providers]
    if own is None:
        wired.context_providers.insert(0, history)
    return wired


def local_options(agent: Agent[Any], options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options of one run, with which the provider keeps no history. Or else a refusal."""
    if any(isinstance(one, BackgroundAgentsProvider) for one in agent.context_providers):
        raise UsageError(
            "BackgroundAgentsProvider keeps its tasks in this process, so a continued run would "
            "start them again. Offer those agents with as_tool(), or run them as durable agents."
        )
    given = {name: value for name, value in (options or {}).items() if value is not None}
    effective, client = agent.default_options | given, agent.client
    continuing = getattr(client, "SERVICE_CONTINUATION_OPTION_NAMES", ())
    for name in ("store", "background", "conversation_id", *continuing):
        if effective.get(name):
            raise UsageError(
                f"{agent.name or 'An agent'} sets {name}, but history that the provider keeps "
                "cannot be replayed. Leave it out, and use thread=."
            )
    return given | ({"store": False} if getattr(client, "STORES_BY_DEFAULT", False) else {})


def check_middleware(middleware: Iterable[Any]) -> None:
    if any(getattr(one, "auto_hide_untrusted", False) for one in middleware):
        raise UsageError(
            "Untrusted results are hidden behind random names, which a continued run could not "
            "resolve: a tool would be sent the name itself. Set auto_hide_untrusted=False."
        )


class Names:
    """Checks that `effects=` and `read_only=` name real tools, as soon as all of those are known.

    Args:
        policies: What names them.
        agents: Those that the run starts with. The agents in their tools are found from them.
        late: These get more tools when they run.
    """

    def __init__(self, policies: ToolPolicies, agents: Iterable[Any], *, late: bool = False):
        self._policies = policies
        self._known: set[str] = set()
        self._seen: set[str] = set()
        self._unlisted: set[str] = set()
        for agent in agents:
            self._add_agent(agent, late=late)
        self._check()

    def listed(self, agent: Agent[Any], tools: Iterable[Any]) -> None:
        """An agent is about to offer its model these."""
        if agent.id in self._seen and self._policies.effects.keys() | self._policies.read_only:
            self._add_tools(tools)
            self._known.update(*map(private.mcp_names, agent.mcp_tools))
            self._unlisted.discard(agent.id)
            self._check()

    def _add_agent(self, agent: Any, *, late: bool = False) -> None:
        if not is_recorded(agent) or agent.id in self._seen:
            return
        self._seen.add(agent.id)
        local_options(agent, None)
        providers = (p for p in agent.context_providers if not isinstance(p, HistoryProvider))
        if late or agent.mcp_tools or any(providers):
            self._unlisted.add(agent.id)
        self._add_tools(agent.default_options.get("tools") or ())

    def _add_tools(self, tools: Iterable[Any]) -> None:
        for tool in tools:
            if isinstance(tool, FunctionTool) and tool.name not in self._known:
                self._known.add(tool.name)
                self._add_agent(private.agent_of(tool))
                for each in _held_by(tool.func):
                    self._add_agent(each)
                if _adds_tools(tool.func):
                    named = tools_named_by(tool.func)
                    self._add_tools(named.values())
                    self._known.update(named)

    def _check(self) -> None:
        if not self._unlisted:
            self._policies.check_names(self._known)


def tools_named_by(fn: Any) -> dict[str, Any]:
    """The tools and functions that its code names, alone or in a list, by their names as tools."""
    held = list(_held_by(fn))
    held += [one for each in held if isinstance(each, list | tuple) for one in each]
    functions = {one.__name__: one for one in held if inspect.isfunction(one)}
    return functions | {one.name: one for one in held if isinstance(one, FunctionTool)}


def _held_by(fn: Any) -> Iterator[Any]:
    """What a function's code names, such as an agent that it runs or a tool that it adds."""
    while isinstance(fn, functools.partial):
        yield from (*fn.args, *fn.keywords.values())
        fn = fn.func
    yield from getattr(getattr(fn, "__self__", None), "__dict__", {}).values()
    with contextlib.suppress(TypeError, ValueError):  # no function, or a variable not yet set
        found = inspect.getclosurevars(inspect.unwrap(fn))
        yield from (*found.nonlocals.values(), *found.globals.values())


def _adds_tools(fn: Any) -> bool:
    """What any other function names is called past the framework, and so past `effects=`."""
    code = getattr(inspect.unwrap(fn), "__code__", None) if callable(fn) else None
    return code is not None and "add_tools" in code.co_names

"""A harness for each framework. None is imported until it is used.

These offer more than `Harness` asks, for the tests of the rules. `durable` also takes `agents=`,
which become tools that take a `request`, and `tool_errors=`. `stock` gives the framework's own
runner over a ledger's history.

**The controls.** Scenarios that need no ledger also run without Outlive, on the backends `memory`
and `stock`. Their failures are measurements, and do not change the exit status. A scenario that
passes wholly in memory does, because it shows nothing. `stock` is this, and is not measured on
PostgreSQL:

| | Stores in | After a kill |
|---|---|---|
| ADK | `DatabaseSessionService` on SQLite, resumable | Resumed by invocation id |
| Agents SDK | `SQLiteSession`, with `RunState` in a file | Sent again, or the state reloaded |
| LangGraph | `AsyncSqliteSaver`, `durability="sync"` | `ainvoke(None)` |
| Agent Framework | `FileHistoryProvider` and `FileSessionStore` | Sent again |
| Pydantic AI | A file of messages, saved at each step | Run on from the saved messages |

Pydantic AI has no store of its own. Its `StepPersistence` is in a package that pins one release of
the framework, so the control saves messages in the same way itself.

In memory, one or two of `refund-once`'s eight cases pass. They are killed before the refund, and
start again from nothing.
"""

import os
import pkgutil
import sys
from importlib import metadata
from typing import Literal, NamedTuple, TypeAlias

from outlive import UsageError
from outlive.adapter import ModelUsage
from outlive.base.extras import install_command
from outlive_conformance.protocol import Harness

ToolErrors: TypeAlias = Literal["tell", "raise"] | None
"""Whether a tool's exception goes to the model or fails the run. None is the framework's habit."""

USED = ModelUsage("scripted", 100, 20, cached_tokens=60, reasoning_tokens=5)
"""What each scripted reply reports, in its framework's terms."""


class _Known(NamedTuple):
    harness: str
    needs: tuple[str, ...]
    stock_needs: tuple[str, ...]


KNOWN = {
    "adk": _Known("adk:Adk", ("google-adk",), ("aiosqlite", "greenlet")),
    "openai-agents": _Known("openai_agents:OpenAiAgents", ("openai-agents",), ()),
    "langgraph": _Known(
        "langgraph:LangGraph", ("langgraph", "langchain"), ("langgraph-checkpoint-sqlite",)
    ),
    "agent-framework": _Known("agent_framework:AgentFramework", ("agent-framework-core",), ()),
    "pydantic-ai": _Known("pydantic_ai:PydanticAi", ("pydantic-ai-slim",), ()),
}


def has(*distributions: str) -> bool:
    return all(any(metadata.distributions(name=name)) for name in distributions)


def installed() -> list[str]:
    return [name for name, known in KNOWN.items() if has(*known.needs)]


def has_stock(framework: str) -> bool:
    return framework not in KNOWN or has(*KNOWN[framework].stock_needs)


def check(framework: str) -> str:
    if framework in KNOWN and framework not in installed():
        raise UsageError(f"{framework} is not installed. Run: {install_command(framework)}")
    if framework not in KNOWN and ":" not in framework:
        raise UsageError(
            f"There is no framework {framework!r}. Name one of {', '.join(KNOWN)}, or a harness "
            "of your own as module:Class."
        )
    return framework


def load(framework: str) -> Harness:
    if framework in KNOWN:
        framework = f"{__name__}.{KNOWN[framework].harness}"
    else:
        sys.path.insert(0, os.getcwd())
    harness: Harness = pkgutil.resolve_name(framework)()
    return harness

"""ADK's private names, but those of `seams.py`.

`needs.py` lists them for the check that `durable` makes, and `tests/test_private.py` tries them.
"""

import contextlib
import copy
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from google.adk.agents import Context, InvocationContext, LlmAgent
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow import BaseNode
from google.genai import types

from outlive_adk import needs


def revision_of(session: Session) -> int | None:
    """The revision that a handle holds; None if Outlive did not give it out.

    It travels where ADK's own services keep theirs, which `BufferedSessionService` copies.
    """
    marker = getattr(session, "_storage_update_marker", None) or ""
    return int(marker.removeprefix("outlive:")) if marker.startswith("outlive:") else None


def set_revision(session: Session, revision: int) -> None:
    session._storage_update_marker = f"outlive:{revision}"


def skip_table_setup(service: BaseSessionService, *, legacy: bool) -> None:
    """Keep a `DatabaseSessionService` from adding indexes to a database that it only reads."""
    from google.adk.sessions.migration import _schema_check_utils as schema

    version = schema.SCHEMA_VERSION_0_PICKLE if legacy else schema.SCHEMA_VERSION_1_JSON
    vars(service).update(_tables_created=True, _db_schema_version=version)


def json_safe(state: dict[str, Any]) -> dict[str, Any]:
    """State as ADK's persistent services store it, which no public function gives."""
    return dict(needs.json_safe_state(state))


def is_tombstone(part: types.Part) -> bool:
    """Whether a rewind saved this part to remove an artifact. ADK alone defines the marker."""
    return bool(needs.is_rewind_tombstone(part))


def reference_depth() -> int:
    """How many references in a row ADK's own artifact services follow."""
    return int(needs.REFERENCE_DEPTH)


def node_completed() -> object:
    """How a workflow's checkpoint says that a node has finished."""
    return needs.COMPLETED.value


def invocation_of(context: Context) -> InvocationContext:
    """The very object that ADK's flow reads. The public method gives a copy."""
    return context._invocation_context


def set_invocation(context: Context, invocation: InvocationContext) -> None:
    context._invocation_context = invocation


def running_context() -> Context | None:
    """The context of the node or tool whose code is running. No plugin is told of a node."""
    context: Context | None = needs.running_context.get()
    return context


def sync_calls_through(
    run: Callable[[Callable[..., Any], dict[str, Any]], Awaitable[Any]] | None,
) -> contextlib.AbstractContextManager[None]:
    """Choose how sync tools and nodes are called. The public option offers only a small pool."""
    scope: contextlib.AbstractContextManager[None] = needs.use_sync_runner(run)
    return scope


def nodes_under(root: BaseNode) -> Iterator[BaseNode]:
    yield from needs.walk_nodes(root)


def children_of(node: BaseNode) -> Iterator[BaseNode]:
    return node._iter_static_children()


def node_of(tool: Any) -> BaseNode | None:
    """The workflow or node that a tool runs."""
    return tool.node if isinstance(tool, needs.NodeTool) else None


def error_of_child(error: Exception) -> Exception:
    """What the node raised, if this is the error in which `run_node` wraps that."""
    inner: Exception = vars(error)["error"] if isinstance(error, needs.ChildFailed) else error
    return inner


def model_of(summarizer: object) -> str | None:
    """The name of the model that ADK's own summarizer asks, which its event does not give."""
    return getattr(getattr(summarizer, "_llm", None), "model", None)


def schema_of(tool: BaseTool) -> dict[str, Any] | None:
    """The JSON schema of a tool's parameters, as its model is shown it."""
    declared = tool._get_declaration()
    if declared is None or declared.parameters is None:
        return declared and declared.parameters_json_schema  # type: ignore[return-value]
    return declared.parameters.json_schema.model_dump(mode="json", by_alias=True, exclude_none=True)


def is_abort(event: Event) -> bool:
    return bool(needs.is_abort_event(event))


def is_confirmation_of_node(call_id: str | None, path: str) -> bool:
    """A node's confirmation looks like any other request for input, apart from its id."""
    return bool(call_id == needs.confirmation_id(path))


async def before_tool_callbacks(
    agent: LlmAgent, tool: BaseTool, args: dict[str, Any], context: Context
) -> Any:
    """Run an agent's callbacks as ADK does, which adapts to the names of their parameters."""
    return await needs.callback_pipeline._run_callbacks(
        agent.canonical_before_tool_callbacks,
        needs.callback_pipeline._stop_on_non_none,
        tool=tool,
        args=args,
        tool_context=context,
        callback_type=needs.BEFORE_TOOL,
    )


def check_mcp() -> None:
    """Left until an MCP tool is met, since importing those takes long and needs another package."""
    caller = "google.adk.tools.mcp_tool:McpTool._run_async_impl"
    needs.SEAMS.insist(caller, uses="_call_tool_on_session")


def sending_through(tool: BaseTool, send: Callable[[Callable[[], Any]], Any]) -> BaseTool:
    """A copy of an MCP tool whose requests go through `send`.

    Above this method ADK resends by itself, and turns errors into ordinary results.
    """
    call = getattr(tool, "_call_tool_on_session")  # noqa: B009
    twin = copy.copy(tool)
    vars(twin)["_call_tool_on_session"] = lambda *a, **k: send(lambda: call(*a, **k))
    return twin

"""What the adapter relies on in ADK, which is checked before anything is guarded.

`private.py` and `seams.py` say what each is for.
"""

from typing import Any

from outlive.adapter import Seams

SEAMS = Seams({"google-adk": ("2.15", "2.17")})


def _need(path: str, takes: str | None = None, *, uses: str = "") -> Any:
    return SEAMS.need(f"google.adk.{path}", takes, uses=uses)


def _before(version: str) -> str:
    """The underscore that a name lost in this release."""
    return "" if SEAMS.at_least("google-adk", version) else "_"


# Stores
json_safe_state = _need("sessions._session_util:make_json_safe_state", "state")
is_rewind_tombstone = _need("artifacts.artifact_util:_is_rewind_tombstone", "artifact")
REFERENCE_DEPTH = _need("artifacts.artifact_util:_MAX_ARTIFACT_REFERENCE_DEPTH")
_need("sessions._session_write_buffer:_copy_version", uses="_storage_update_marker")

# What is wrapped
NodeRunner = _need("workflow._node_runner:NodeRunner")
_need("workflow._node_runner:NodeRunner._execute_node", "self, ctx, node_input")
Scheduler = _need("workflow._dynamic_node_scheduler:DynamicNodeScheduler", uses="_enable_replay")
_need(
    "workflow._dynamic_node_scheduler:DynamicNodeScheduler._execute_step",
    "self, ctx, node, node_input, *, run_id, node_name",
)
ContentsProcessor = _need("flows.llm_flows.context._contents:_ContentLlmRequestProcessor")
_need(
    "flows.llm_flows.context._contents:_ContentLlmRequestProcessor.run_async",
    "self, invocation_context, llm_request",
)
callback_pipeline = _need("utils._callback_pipeline")
_need("utils._callback_pipeline:_invoke_callback", "_callback")
_need("plugins:PluginManager._run_callbacks", "self, callback_name", uses="plugins")
_need("plugins:PluginManager._run_notification_callbacks", "self, callback_name", uses="plugins")

# Nodes
_need("agents:Context", uses="_invocation_context callback_info")
running_context = _need("utils._sync_runner:_SYNC_CALLABLE_CONTEXT")
use_sync_runner = _need(f"utils._sync_runner:{_before('2.16')}use_sync_callable_runner", "runner")
walk_nodes = _need("workflow._base_node:_walk_static_nodes", "root")
_need("workflow:BaseNode._iter_static_children", "self")
NodeTool = _need("tools._node_tool:NodeTool", uses="node")
ChildFailed = _need("workflow._errors:DynamicNodeFailError", uses="error")
_need("workflow._errors:NodeInterruptedError")
COMPLETED = _need("workflow._node_status:NodeStatus.COMPLETED")
confirmation_id = _need(
    "workflow.utils._workflow_hitl_utils:confirmation_interrupt_id", "node_path"
)
is_abort_event = _need(f"events._abort_events:{_before('2.17')}is_abort_event", "event")

# Models, tools and callbacks
_need("agents:LlmAgent.canonical_model_async", "self, ctx")
_need("apps.llm_event_summarizer:LlmEventSummarizer", uses="_llm")
_need("tools.base_tool:BaseTool._get_declaration", "self")
_need("utils._callback_pipeline:_run_callbacks", "callbacks, _stop_condition, *, callback_type")
_need("utils._callback_pipeline:_stop_on_non_none")
BEFORE_TOOL = _need("agents._callback_metadata:CallbackType.BEFORE_TOOL")

"""What the adapter relies on in the SDK, which `durable` checks. `private.py` says what for."""

from outlive.adapter import Seams

SEAMS = Seams({"openai-agents": ("0.26", "0.30")})
_need = SEAMS.need

# Sessions
CompactionSnapshot = _need(
    "agents.memory.session:_CompactionSnapshot", "items, complete, replace_suffix"
)
_need("agents:RunState", uses="_context")

# Models
_need("agents:Model._get_request_settings")
_need("agents:Model._cleanup_on_run_end", "self, owner")
_need("agents:ModelBehaviorError", uses="_terminal_usage")
_need("agents.run_internal.run_loop:get_model", "agent, run_config")
apply_retry_attempt_usage = _need(
    "agents.run_internal.model_retry:apply_retry_attempt_usage",
    "usage, failed_attempts, reported_usage",
)
attach_normalized_usage = _need("agents.usage:_attach_normalized_usage", "target, usage")
requests_without_usage = _need("agents.usage:_requests_for_response_without_usage", "response")
response_usage_to_usage = _need("agents.usage:_response_usage_to_usage", "response_usage")

# Tools and handoffs
FailureHandler = _need("agents.tool:_FailureHandlingFunctionToolInvoker", uses="_invoke_tool_impl")
FAILURE_HANDLED = _need("agents.tool:_DEFAULT_FAILURE_HANDLED_ATTR")
invoke_with_metadata = _need(
    "agents.tool:_invoke_function_tool_with_metadata",
    "*, function_tool, context, arguments",
    uses="on_invoke_tool",
)
_need("agents.tool:_FunctionToolInvocationResult", uses="output is_sdk_generated_error")
evaluate_approval = _need(
    "agents.util._approvals:evaluate_function_tool_approval",
    "function_tool, context, arguments, call_id",
)
_need("agents.tool_context:ToolContext", uses="_custom_data")
_need("agents:FunctionTool", uses="_is_agent_tool _mcp_tool_binding")
_need("agents:Agent.get_all_tools", "self, run_context")
_need(
    "agents:Agent.as_tool",
    uses="_is_agent_tool run_config hooks session conversation_id previous_response_id",
)
_need("agents:handoff", uses="_agent_ref on_handoff")

# Local tools
LOCAL_CALLS = {
    "execute_shell_calls": ("shell_tool", "calls"),
    "execute_local_shell_calls": ("local_shell_tool", "calls"),
    "execute_custom_tool_calls": ("custom_tool", "calls"),
    "execute_apply_patch_calls": ("apply_patch_tool", "calls"),
    "execute_computer_actions": ("computer_tool", "actions"),
}
"""For each executor, the field of a planned call that has its tool, and the argument of those."""
for _name, (_, _listed) in LOCAL_CALLS.items():
    _need(
        f"agents.run_internal.tool_planning:{_name}",
        f"*, public_agent, {_listed}, context_wrapper, hooks, config",
    )
_need(
    "agents.run_internal.turn_resolution:_execute_tool_plan",
    "*, plan, bindings, hooks, context_wrapper, run_config, parallel",
    uses=" ".join(LOCAL_CALLS),
)
PLANNED = "shell_calls local_shell_calls custom_tool_calls apply_patch_calls computer_actions"
_need("agents.run_internal.tool_planning:ToolExecutionPlan", uses=PLANNED)
_ACTIONS, _EXECUTION = "agents.run_internal.tool_actions", "agents.run_internal.tool_execution"
_need(f"{_ACTIONS}:ComputerAction._execute_action_and_capture", "computer, tool_call")
_need(f"{_ACTIONS}:ComputerAction.execute", uses="_execute_action_and_capture")
coerce_shell_call = _need(f"{_EXECUTION}:coerce_shell_call", "tool_call")
coerce_patch_operations = _need(
    f"{_EXECUTION}:coerce_apply_patch_operations", "tool_call, *, context_wrapper"
)
normalize_patch_result = _need(f"{_EXECUTION}:normalize_apply_patch_result", "result")
normalize_patch_call = _need(f"{_EXECUTION}:normalize_apply_patch_fallback_call", "tool_call")
is_patch_name = _need(f"{_EXECUTION}:is_apply_patch_name", "name, tool")
TELLS_PARTIAL_PATCH = SEAMS.at_least("openai-agents", "0.28")
"""Beside an editor's error, the model hears of the operations that came before it."""
evaluate_approval_setting = _need("agents.util._approvals:evaluate_needs_approval_setting")

# Sandboxes
_MANAGER = "agents.sandbox.runtime_session_manager:SandboxRuntimeSessionManager"
_SESSION = "agents.sandbox.session:BaseSandboxSession"
SandboxManager = _need(_MANAGER, uses="_sandbox_config _sandbox_concurrency_guard active_runs lock")
_need(
    f"{_MANAGER}._create_resources",
    "self, *, agent, capabilities, is_resumed_state",
    uses="session_state",
)
_need(f"{_MANAGER}.ensure_session", uses="_create_resources ensure_started")
_need(f"{_MANAGER}.cleanup", uses="cleanup")
_need("agents.sandbox.runtime_session_manager:_SandboxSessionResources", uses="_started")
_need("agents.sandbox.runtime:prepare_sandbox_agent", "*, agent, session, capabilities")
_need("agents.sandbox.runtime:SandboxRuntime.prepare_agent", uses="prepare_sandbox_agent")
_need("agents.sandbox.session:SandboxSession", uses="_inner")
_need(_SESSION, uses="_pre_stop_hooks")
_need(f"{_SESSION}._workspace_state_preserved_on_start", "self")
_need(f"{_SESSION}._set_start_state_preserved", "self, workspace")
_need(f"{_SESSION}._aclose_dependencies", "self")

# MCP
KEEPS_MCP_SOURCE = SEAMS.at_least("openai-agents", "0.28")
if KEEPS_MCP_SOURCE:
    McpPolicyInvoker = _need("agents.mcp.util:_MCPPolicyInvoker", uses="_invoke")
    mcp_invocation = _need("agents.mcp.util:_mcp_invocation_tool")
    _need("agents.mcp.util:_MCPToolSource.resolve", "self")
    _need("agents.mcp:MCPUtil.to_function_tool", uses="_mcp_server_ref")
_need("agents.mcp:MCPUtil.to_function_tool", uses="_mcp_tool_binding server tool")

HAS_TURN_DECISIONS = SEAMS.at_least("openai-agents", "0.30")
if HAS_TURN_DECISIONS:
    _need("agents:Model.with_turn_decision", "event, *, end_turn", uses="_agents_control")
    _need("agents.items:_StreamResponseControl", uses="end_turn checkpoint_reason rejected")
    _need("agents:ModelResponse._ordered_output", "self")
    _need(
        "agents:ModelResponse._from_provider_output",
        "*, output, usage, response_id, end_turn, restored_program_output",
    )

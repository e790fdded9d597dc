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

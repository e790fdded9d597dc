"""What the adapter relies on in LangGraph and LangChain, which is checked before it guards.

`private.py` and `seams.py` say what each is for.
"""

import inspect

from outlive.adapter import Seams

SEAMS = Seams(
    {
        "langgraph": ("1.2", "1.3"),
        "langgraph-prebuilt": ("1.1", "1.2"),
        "langgraph-checkpoint": ("4.4", "4.4"),
        "langchain": ("1.5", "1.7"),
        "langchain-core": ("1.8", "1.9"),
    }
)
_need = SEAMS.need

# Graphs and their tasks
ensure_config = _need("langgraph._internal._config:ensure_config")
_need("langgraph._internal._runnable:RunnableCallable", uses="func afunc")
_need(
    "langgraph._internal._scratchpad:PregelScratchpad",
    uses="resume interrupt_counter get_null_resume subgraph_counter call_counter",
)
_need(
    "langgraph.types:interrupt",
    "value, *, response_schema",
    uses="resume interrupt_counter get_null_resume",
)
_prepare = _need("langgraph.pregel:Pregel._aprepare_state_snapshot")
SNAPSHOT_TAKES_SAVER = (
    inspect.isfunction(_prepare) and "saver" in inspect.signature(_prepare).parameters
)
_need(
    "langgraph.pregel:Pregel._aprepare_state_snapshot",
    "self, config, saved, *, saver" if SNAPSHOT_TAKES_SAVER else "self, config, saved",
)
for _name in "stream", "astream":
    _need(f"langgraph.pregel:Pregel.{_name}", "self, input, config")
_need("langgraph.pregel:Pregel.invoke", uses="stream")
_need("langgraph.pregel:Pregel.ainvoke", uses="astream")

# Models
_MODEL = "langchain_core.language_models:BaseChatModel"
for _name in "_generate_with_cache", "_agenerate_with_cache":
    _need(f"{_MODEL}.{_name}", "self, messages, stop, run_manager")
for _name in "stream", "astream", "stream_events", "astream_events":
    _need(f"{_MODEL}.{_name}", "self, input, config")
_need(f"{_MODEL}._get_ls_params_with_defaults", "self")
_need(f"{_MODEL}._should_stream", "self, *, async_api")
_need(f"{_MODEL}._convert_input", "self, model_input")
_need("langchain.agents:create_agent", uses="model_node wrap_model_call_handler")
for _name in "invoke", "ainvoke", "batch", "abatch":
    _need(f"langchain_core.runnables.retry:RunnableRetry.{_name}")

for _name in "_create_summary", "_acreate_summary":
    _need(
        f"langchain.agents.middleware:SummarizationMiddleware.{_name}",
        "self, messages_to_summarize",
    )

# Tools
_need("langchain_core.tools:BaseTool.run", "self, tool_input", uses="_run")
_need("langchain_core.tools:BaseTool.arun", "self, tool_input", uses="_arun")
_need("langchain_core.tools:convert_runnable_to_tool", uses="invoke_wrapper runnable")
_need("langgraph.prebuilt:ToolNode", uses="_wrap_tool_call _awrap_tool_call _messages_key")
_need("langgraph.prebuilt:ToolNode", uses="_func _afunc _handle_tool_errors")
_need("langgraph.prebuilt:ToolNode", uses="_execute_tool_sync _execute_tool_async")

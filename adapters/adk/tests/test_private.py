"""Each private name of ADK's that the adapter relies on is still there, and means the same."""

import datetime as dt

from google.adk.agents import Context, LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.artifacts import artifact_util
from google.adk.events import Event, _abort_events
from google.adk.runners import InMemoryRunner
from google.adk.sessions import Session, _session_write_buffer
from google.adk.sessions.database_session_service import DatabaseSessionService
from google.adk.tools import FunctionTool
from google.adk.tools.mcp_tool import McpTool
from google.adk.workflow import Workflow
from google.genai import types

from outlive_adk import private


def test_adk_copies_the_revision_from_handle_to_handle():
    first, second = (Session(id="s", app_name="shop", user_id="ann") for _ in range(2))
    private.set_revision(first, 17)
    assert private.revision_of(second) is None
    _session_write_buffer._copy_version(first, second)
    assert private.revision_of(second) == 17


def test_adk_still_gives_state_its_json_form():
    assert private.json_safe({"day": dt.date(2026, 1, 2)}) == {"day": "2026-01-02"}


def test_adk_still_defines_the_tombstone_and_the_depth_of_references():
    assert private.is_tombstone(artifact_util._new_rewind_tombstone())
    assert not private.is_tombstone(types.Part(text=""))
    assert private.reference_depth() >= 1


async def test_the_stock_service_can_be_kept_from_creating_tables(tmp_path):
    async with DatabaseSessionService(f"sqlite+aiosqlite:///{tmp_path}/stock.db") as stock:
        assert hasattr(stock, "_db_schema_version")
        private.skip_table_setup(stock, legacy=False)
        await stock.prepare_tables()
    assert not (tmp_path / "stock.db").exists()


async def test_adk_still_shows_its_nodes_and_lets_their_sync_code_be_moved():
    seen = []

    def first(ctx: Context):
        seen.append(private.running_context() is ctx)
        invocation = private.invocation_of(ctx).model_copy()
        private.set_invocation(ctx, invocation)
        seen.append(private.invocation_of(ctx) is invocation)
        return {}

    def second():
        raise AssertionError("It was not confirmed.")

    async def run(function, arguments):
        seen.append("moved")
        return function(**arguments)

    tool = FunctionTool(second, require_confirmation=True)
    flow = Workflow(name="flow", edges=[("START", first, tool)])
    resumable = ResumabilityConfig(is_resumable=True)
    runner = InMemoryRunner(app=App(name="a", root_agent=flow, resumability_config=resumable))
    with private.sync_calls_through(run):
        events = await runner.run_debug("go", quiet=True)
    assert seen == ["moved", True, True]
    assert {"flow", "first", "second"} <= {node.name for node in private.nodes_under(flow)}
    assert [node.name for node in private.children_of(flow)] == ["first", "second"]
    assert events[-1].actions.agent_state["nodes"]["first"]["status"] == private.node_completed()
    (asking,) = [event for event in events if event.get_function_calls()]
    assert private.is_confirmation_of_node(asking.get_function_calls()[0].id, asking.node_info.path)


async def test_adk_still_wraps_workflows_marks_aborts_and_sends_mcp_requests_in_one_place():
    flow = Workflow(name="flow", description="A tool.", input_schema=types.Blob)
    (tool,) = await LlmAgent(name="a", tools=[flow]).canonical_tools()
    assert private.node_of(tool).name == "flow"
    assert private.is_abort(Event(error_code=_abort_events._INVOCATION_ABORTED))
    assert callable(McpTool._call_tool_on_session)


def test_adk_still_shows_a_tools_schema_and_a_summarizers_model(world):
    def book(when: dt.datetime):
        """Book the room."""

    assert private.schema_of(FunctionTool(book))["properties"]["when"]["format"] == "date-time"
    assert private.model_of(LlmEventSummarizer(llm=world.agent("brief").model)) == "brief"

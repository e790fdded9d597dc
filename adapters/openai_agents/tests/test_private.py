"""Each test fails when the SDK moves a private name that `private.py` uses."""

import dataclasses
import inspect

import pytest
from agents import Agent, OpenAIResponsesCompactionSession, Runner, SessionABC, SQLiteSession
from agents.extensions.memory import EncryptedSession
from agents.memory.session import _CompactionSnapshot
from agents.testing import ScriptedModel, assistant_message

from outlive_openai_agents import OutliveSession, private


@pytest.mark.parametrize(
    ("caller", "name"),
    [
        (OpenAIResponsesCompactionSession, "_atomic_replace_items"),
        (OpenAIResponsesCompactionSession, "_get_compaction_snapshot"),
        (EncryptedSession, "_get_compaction_snapshot"),
        (EncryptedSession, "_pop_item_with_validation"),
        (SQLiteSession.pop_item, "_pop_item_with_validation"),
        (SessionABC._take_history_window, "_windowed_get_items"),
    ],
)
def test_the_sdk_still_asks_for_each_session_hook(caller, name):
    assert name in inspect.getsource(caller)


@pytest.mark.parametrize("name", ["_get_compaction_snapshot", "_pop_item_with_validation"])
def test_a_session_hook_takes_the_arguments_of_the_stock_one(name):
    ours, stock = (inspect.signature(getattr(cls, name)) for cls in (OutliveSession, SQLiteSession))
    assert list(ours.parameters) == list(stock.parameters)


def test_a_compaction_snapshot_has_the_fields_that_are_filled_in():
    names = [field.name for field in dataclasses.fields(_CompactionSnapshot)]
    assert names == ["items", "complete", "replace_suffix"]


def test_the_only_public_method_inherited_from_the_stock_session_is_pop_item():
    public = [name for name in dir(SQLiteSession) if name == "__del__" or name[0] != "_"]
    methods = [name for name in public if callable(getattr(SQLiteSession, name))]
    inherited = [n for n in methods if getattr(OutliveSession, n) is getattr(SQLiteSession, n)]
    assert inherited == ["pop_item"]


async def test_the_context_is_found_in_a_state_and_left_out_of_its_snapshot():
    agent, context = Agent(name="a", model=ScriptedModel([[assistant_message("Hi.")]])), {"k": "v2"}
    state = (await Runner.run(agent, "Hello", context=context)).to_state()
    assert private.context_of(state) == context
    assert "'v2'" in str(state.to_json())
    assert "'v2'" not in str(private.snapshot_without_context(state))

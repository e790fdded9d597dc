"""A LangGraph or LangChain whose seams have moved is refused by name, and its stores still work."""

import functools
import subprocess
import sys

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langgraph.func import entrypoint

from outlive import ConfigurationError
from outlive_langgraph import OutliveMiddleware, durable, seams
from outlive_langgraph.needs import SEAMS


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(SEAMS, "_passed", False)


@pytest.fixture
def untested(unchecked, monkeypatch):
    monkeypatch.setitem(SEAMS.tested, "langchain-core", ("0.1", "0.2"))


@entrypoint()
def nothing(input):
    pass


@pytest.mark.parametrize("guard", [functools.partial(durable, nothing), OutliveMiddleware])
def test_a_seam_that_is_gone_or_takes_other_arguments_is_refused(guard, unchecked, monkeypatch):
    monkeypatch.delattr(BaseChatModel, "_generate_with_cache")
    monkeypatch.setattr(BaseTool, "run", lambda self, tool_input: self._perform())
    monkeypatch.setattr("langgraph.types.interrupt", lambda question: None)
    told = r"langgraph 1.* \(tested: 1.2 to .*interrupt no longer takes.*cache is gone.*uses _run"
    with pytest.raises(ConfigurationError, match=told):
        guard(":memory:")


@pytest.mark.slow
def test_an_untested_release_passes_only_if_it_still_calls_what_is_wrapped(untested, monkeypatch):
    def around(wrapper):
        return functools.wraps(wrapper)(lambda *args, **given: wrapper.__wrapped__(*args, **given))

    seams.install()
    with monkeypatch.context() as moved:
        for owner, name in (BaseChatModel, "_generate_with_cache"), (BaseTool, "arun"):
            moved.setattr(owner, name, around(getattr(owner, name)))
        told = r"\._generate_with_cache no longer records.*arun no longer guards"
        with pytest.raises(ConfigurationError, match=told):
            OutliveMiddleware(":memory:")
    OutliveMiddleware(":memory:")


MOVED = """
import sys, outlive_langgraph  # so that the framework has loaded its own modules
for name in [name for name in sys.modules if name.startswith("outlive_langgraph")]:
    del sys.modules[name]
from langgraph._internal import _constants, _runnable
from langgraph.checkpoint.serde import types
from langgraph.func import entrypoint
del _constants.CONFIG_KEY_CALL, _runnable.RunnableCallable, types._TranscriptWrite
import outlive_langgraph

@entrypoint(checkpointer=outlive_langgraph.OutliveSaver(":memory:"))
def total(number, *, previous=None):
    return number + (previous or 0)

print([total.invoke(2, {"configurable": {"thread_id": "t"}}) for _ in range(2)])
outlive_langgraph.durable(total, ":memory:")
"""


@pytest.mark.slow
def test_the_package_and_its_saver_outlast_a_moved_name():
    done = subprocess.run([sys.executable, "-c", MOVED], capture_output=True, text=True)
    assert done.stdout == "[2, 4]\n", done.stderr
    assert "ConfigurationError" in done.stderr and "CONFIG_KEY_CALL is gone" in done.stderr

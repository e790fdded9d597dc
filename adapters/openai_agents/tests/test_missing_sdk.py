import importlib
import sys

import pytest


def test_importing_without_the_sdk_names_the_command_that_installs_it(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("outlive_openai_agents")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "agents", None)
    with pytest.raises(ImportError, match=r"pip install .*\[openai-agents\]"):
        importlib.import_module("outlive_openai_agents")

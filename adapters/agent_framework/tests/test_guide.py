"""The code of the manual's page, block after block."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[3] / "docs" / "frameworks" / "agent-framework.md"


@pytest.fixture
def play(world, tmp_path, monkeypatch):
    """Runs blocks in one scope, with a scripted model in the place of the real one."""
    monkeypatch.chdir(tmp_path)
    model = world.model("support", [("refund", {"order_id": "17", "cents": 2500})], "Done.")
    monkeypatch.setattr("agent_framework.openai.OpenAIChatClient", lambda **_: model)
    scope = {"__name__": "__main__"}

    def run(*blocks):
        for block in blocks:
            exec(block, scope)
        return scope["run"]

    yield run
    scope["ledger"].close()


def blocks():
    return re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)


def test_the_guides_refund_waits_for_its_approval(play, capsys):
    agent, approval, _ = blocks()
    agent = agent.replace("@tool\n", '@tool(approval_mode="always_require")\n')
    assert play(agent.rpartition("print(run")[0]).status == "waiting"
    assert capsys.readouterr().out == ""
    assert play(approval).text == "Done."
    assert capsys.readouterr().out == "Refunding 2500 cents\n"


def test_the_guides_workflow_refunds_the_amount_that_is_answered(play, capsys):
    agent, _, workflow = blocks()
    play(agent, workflow)
    assert capsys.readouterr().out.splitlines()[2:] == ["Refunding 700 cents", "Refunded."]

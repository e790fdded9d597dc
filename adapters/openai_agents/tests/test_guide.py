"""The guide's fragments work as continuations of its first program."""

import re
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[3] / "docs/frameworks/openai-agents.md"
FIRST, APPROVAL, OPTIONS, OWN_RUNNER = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S)


@pytest.fixture
def play(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = world.model("model", [("refund", {"order_id": "17", "cents": 2500})], "Done.")
    scope = {"model": model, "__name__": "__main__"}

    def play(program):
        exec(program.replace("tools=", "model=model, tools="), scope)
        return scope

    yield play
    scope["ledger"].close()


def test_the_refund_waits_for_its_approval(play, capsys):
    asking = FIRST.replace("@function_tool", "@function_tool(needs_approval=True)")
    play(asking.partition("print(run.")[0])
    assert capsys.readouterr().out == ""
    assert play(APPROVAL)["run"].text == "Done."
    assert capsys.readouterr().out == "Refunding 2500 cents\n"


def test_the_options_give_the_run_its_context(play):
    run = play(FIRST + OPTIONS)["support"].run_sync("Refund order 17", user="bob")
    assert run.output.context_wrapper.context == {"user": "bob", "refunded": []}


def test_an_own_runner_does_not_repeat_the_refund(play, capsys):
    assert play(FIRST + OWN_RUNNER)["result"].final_output == "Done."
    assert capsys.readouterr().out.count("Refunding") == 1

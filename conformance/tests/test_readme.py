"""The README's code runs as it stands, and the manual's links lead somewhere."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from agents import Agent, function_tool
from google.adk.agents import LlmAgent
from langchain.agents import create_agent

from outlive_conformance.harnesses import adk, langgraph, openai_agents
from outlive_conformance.protocol import Blueprint, Call, Message

ROOT = Path(__file__).parents[2]


async def reply(shown):
    if shown[-1].role == "tool":
        return Message("model", "Refunded.")
    return Message("model", calls=(Call("call_1", "refund", {"order_id": "17", "cents": 500}),))


MODELS = {
    "outlive_adk": lambda: adk._Model(model="scripted", ask=reply),
    "outlive_openai_agents": lambda: openai_agents._Model(Blueprint("support", reply, [])),
    "outlive_langgraph": lambda: langgraph._Model(ask=reply),
}


@pytest.mark.parametrize("package", MODELS)
def test_the_readmes_code_refunds_once_however_often_it_runs(
    package, tmp_path, monkeypatch, capsys
):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    program = "".join(b for b in blocks if f"from {package} " in b or "from outlive_" not in b)
    refunds = []
    bank = SimpleNamespace(refund=lambda *args: refunds.append(args) or {"receipt": 1})
    given = {fn.__name__: fn for fn in (LlmAgent, Agent, function_tool, create_agent)}
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        scope = {**given, "bank": bank, "model": MODELS[package](), "__name__": "readme"}
        exec(program, scope)
        scope["ledger"].close()
    assert (capsys.readouterr().out, refunds) == ("completed Refunded.\n" * 2, [("17", 500)])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []

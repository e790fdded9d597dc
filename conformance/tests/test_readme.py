"""The manual's first programs run as they stand, and its links lead somewhere."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from outlive_conformance.harnesses import (
    adk,
    agent_framework,
    langgraph,
    openai_agents,
    pydantic_ai,
)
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
    "outlive_pydantic_ai": lambda: pydantic_ai._model(Blueprint("support", reply, [])),
    "outlive_agent_framework": lambda: agent_framework._Model(Blueprint("support", reply, [])),
}


def programs(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("package", MODELS)
def test_the_readmes_code_refunds_once_however_often_it_runs(
    package, tmp_path, monkeypatch, capsys
):
    blocks = programs(ROOT / "README.md")
    program = "".join(b for b in blocks if f"from {package} " in b or "from outlive_" not in b)
    refunds = []
    bank = SimpleNamespace(refund=lambda *args: refunds.append(args) or {"receipt": 1})
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        scope = {"bank": bank, "model": MODELS[package](), "__name__": "__main__"}
        exec(program, scope)
        scope["ledger"].close()
    assert (capsys.readouterr().out, refunds) == ("completed Refunded.\n" * 2, [("17", 500)])


# What gives each page's agent the scripted model, and what its first example then prints.
PAGES = {
    "adk": ('model="gemini-2.5-flash", tools=', "Refunding 500 cents", "Refunded."),
    "openai-agents": ("tools=", "Refunding 500 cents", "Refunded."),
    "langgraph": (None, "Refunding order 17", "{'order_id': '17', 'receipt': 'r-881'}"),
    "agent-framework": (
        'client=OpenAIChatClient(model="gpt-5"), tools=',
        "Refunding 500 cents",
        "Refunded.",
    ),
    "pydantic-ai": (None, "Refunding 0 cents", '{"refund":"Refunded."}'),
}


@pytest.mark.parametrize("page", PAGES)
def test_a_frameworks_page_begins_with_a_whole_program_that_refunds_once(
    page, tmp_path, monkeypatch, capsys
):
    real_model, refunding, answer = PAGES[page]
    program = programs(ROOT / "docs" / f"{page}.md")[0]
    if real_model:
        assert program.count(real_model) == 1
        keyword = "client" if real_model.startswith("client=") else "model"
        program = program.replace(real_model, f"{keyword}=model, tools=")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        model = MODELS[f"outlive_{page.replace('-', '_')}"]() if real_model else None
        scope = {"model": model, "__name__": "__main__"}
        exec(program, scope)
        scope["ledger"].close()
    assert capsys.readouterr().out.splitlines() == [refunding, answer, answer]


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

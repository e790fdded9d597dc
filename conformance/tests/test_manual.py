"""The manual's commands print what it shows, and its reference has every public name."""

import ast
import importlib
import re

import manual
import public_api
import pytest
from manual import DOCS, PAGES, programs

from outlive_conformance.harnesses import adk, agent_framework, openai_agents
from outlive_conformance.protocol import Blueprint, Call, Message


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(manual.is_playable, PAGES)], ids=manual.name)
def test_a_page_runs_as_printed(page, tmp_path):
    faults = manual.play(page, tmp_path)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("terminal", "faults"),
    [
        ("$ cat a\none\n...\n$ sh -c 'kill -9 $$'\nKilled\n", 0),
        ("$ cat a\nthree\n", 1),
        ("$ cat b\n...\n", 1),
        ("$ exit\n$ true\n", 1),
    ],
)
def test_a_page_that_shows_what_does_not_happen_is_caught(tmp_path, terminal, faults):
    files = '```text title="a"\none\n```\n```text title="a, continued"\ntwo\n```\n'
    (tmp_path / "page.md").write_text(f"{files}```console\n{terminal}```\n")
    assert len(manual.play(tmp_path / "page.md", tmp_path)) == faults


def test_the_readme_the_tutorial_and_every_recipe_are_played():
    pages = [manual.ROOT / "README.md", DOCS / "tutorial.md", *DOCS.glob("recipes/*.md")]
    assert [page.name for page in pages if not manual.is_playable(page)] == []


def test_every_fragment_is_python_and_imports_only_what_exists():
    missing = []
    for page in PAGES:
        for node in (node for text in programs(page) for node in ast.walk(ast.parse(text))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("outlive"):
                module = importlib.import_module(node.module)
                missing += [(page.name, a.name) for a in node.names if not hasattr(module, a.name)]
    assert missing == []


async def reply(shown):
    if shown[-1].role == "tool":
        return Message("model", "Refunded.")
    return Message("model", calls=(Call("call_1", "refund", {"order_id": "17", "cents": 500}),))


MODELS = {
    "adk": lambda: adk._Model(model="scripted", ask=reply),
    "openai-agents": lambda: openai_agents._Model(Blueprint("support", reply, [])),
    "agent-framework": lambda: agent_framework._Model(Blueprint("support", reply, [])),
}
# What gives each page's agent the scripted model, and what its first example then prints.
FRAMEWORKS = {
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


@pytest.mark.parametrize("page", FRAMEWORKS)
def test_a_frameworks_page_begins_with_a_whole_program_that_refunds_once(
    page, tmp_path, monkeypatch, capsys
):
    real_model, refunding, answer = FRAMEWORKS[page]
    program = programs(DOCS / "frameworks" / f"{page}.md")[0]
    if real_model:
        assert program.count(real_model) == 1
        keyword = "client" if real_model.startswith("client=") else "model"
        program = program.replace(real_model, f"{keyword}=model, tools=")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        scope = {"model": MODELS[page]() if real_model else None, "__name__": "__main__"}
        exec(program, scope)
        scope["ledger"].close()
    assert capsys.readouterr().out.splitlines() == [refunding, answer, answer]


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in DOCS.glob("reference/*.md"))
    shown = set(re.findall(r"^::: (\S+)", text, re.MULTILINE))
    missing = [
        f"{module}.{name}"
        for module in public_api.MODULES
        for name in getattr(importlib.import_module(module), "__all__", ())
        if module not in shown and f"{module}.{name}" not in shown
    ]
    assert missing == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_readme_leads_somewhere():
    """`make docs` checks those of the site, which the README is no part of."""
    links = re.findall(
        r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", (manual.ROOT / "README.md").read_text()
    )
    broken = [
        (path, anchor)
        for path, anchor in links
        if not (target := manual.ROOT / path).exists() or (anchor and anchor not in anchors(target))
    ]
    assert links
    assert broken == []

"""The adapters are laid out alike, and reach core only where it is meant to be reached."""

import ast
import functools
import re
from pathlib import Path

import pytest

import outlive
from outlive import adapter
from outlive.adapter import memory

ROOT = Path(__file__).parents[2]
PACKAGES = sorted(ROOT.glob("adapters/*/outlive_*"))
ARCHITECTURE = ROOT / "docs/architecture.md"
DOORS = ("outlive.adapter", "outlive.history", "outlive.tokens")


def core_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name for name in names if name.startswith("outlive."))


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_an_adapter_imports_only_the_public_api_and_what_core_offers_to_adapters(package):
    public = {f"outlive.{name}" for name in outlive.__all__}
    imported = {name for path in package.glob("*.py") for name in core_imports(path)}
    assert "outlive.adapter.Attempt" in imported
    assert sorted(name for name in imported - public if not name.startswith(DOORS)) == []


def test_the_adapter_for_pydantic_ai_needs_no_more_than_the_kits_overview_names():
    page = set(re.findall(r"\w+", f"{adapter.__doc__} {memory.__doc__}"))
    paths = list((ROOT / "adapters/pydantic_ai/outlive_pydantic_ai").glob("*.py"))
    imported = {name for path in paths for name in core_imports(path)}
    beyond = imported - {f"outlive.{name}" for name in outlive.__all__}
    assert all(name.startswith("outlive.adapter.") for name in beyond)
    assert sorted({name.rpartition(".")[2] for name in beyond} - page) == []


def test_the_architecture_page_lists_exactly_the_files_that_the_large_adapters_share():
    large = [p for p in PACKAGES if p.parent.name in ("adk", "openai_agents", "langgraph")]
    common = set.intersection(*({p.name for p in package.glob("*.py")} for package in large))
    rows = ARCHITECTURE.read_text().splitlines()
    cells = (row.split("|")[1] for row in rows if row.startswith("| `"))
    listed = {name for cell in cells for name in cell.split("`") if name.endswith(".py")}
    assert listed == common - {"__init__.py"}


def test_every_path_that_the_architecture_page_gives_exists():
    paths = re.findall(r"`([\w.]+/[\w./]*)`", ARCHITECTURE.read_text())
    assert "kernel/replay.py" in paths
    bases = ROOT, ROOT / "core/outlive"
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []


def test_the_architecture_page_names_exactly_the_targets_of_make():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)`", ARCHITECTURE.read_text())) == set(targets)


def test_the_guide_to_another_framework_quotes_the_adapter_that_is_tested():
    guide = (ROOT / "docs/frameworks/another.md").read_text()
    quotes = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    words = " ".join((ROOT / "docs/examples/loop_adapter.py").read_text().split())
    assert quotes
    assert [quote for quote in quotes if " ".join(quote.split()) not in words] == []


def underscore_names(paths, *, defined):
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Attribute) and (not defined or isinstance(node.ctx, ast.Store)):
            # Another object's attribute is no definition, and one's own is no use of core's.
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            if is_own or not defined:
                yield node.attr, is_own
        elif defined and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, True
        elif isinstance(node, ast.ImportFrom) and not defined:
            yield from ((alias.name, False) for alias in node.names if node.module == "outlive")


@functools.cache
def names_of_core():
    paths = (ROOT / "core/outlive").rglob("*.py")
    return {name for name, _ in underscore_names(paths, defined=True)}


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_an_adapter_uses_no_private_name_of_core_but_the_hooks_of_a_subclass(package):
    hooks = {"_execute", "_prepare_input", "_load_output", "_is_final", "_final_errors"}
    cores = names_of_core()
    private = {name for name in cores - hooks if name.startswith("_") and not name.endswith("__")}
    assert {"_store", "_policies"} <= private
    own = {name for name, _ in underscore_names(package.glob("*.py"), defined=True)}
    # `private.py` reaches into the framework, whose names may happen to be core's too.
    paths = [path for path in package.glob("*.py") if path.name != "private.py"]
    used = underscore_names(paths, defined=False)
    of_core = {"_store", "_declared", "_program"}
    found = {
        n for n, is_own in used if n in private and (n not in own or (n in of_core and not is_own))
    }
    assert sorted(found) == []

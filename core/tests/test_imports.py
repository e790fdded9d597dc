"""No module of Outlive is part of an import circle, not even for a type checker's sake."""

import graphlib

import grimp
import pytest

PACKAGES = [
    "outlive",
    "outlive_adk",
    "outlive_langgraph",
    "outlive_openai_agents",
    "outlive_agent_framework",
]


@pytest.fixture(scope="module")
def imports():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    return {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}


def test_the_modules_can_be_put_in_order(imports):
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("outlive.kernel.durable") < order.index("outlive.ledger")

"""LangGraph's own tests that take a checkpointer, with `OutliveSaver` as that checkpointer."""

import sys

import common

_FAILS_WITH_STOCK = "It fails with the stock savers too, on the installed dependencies."
LEFT_OUT = {
    "*::test_weather_subgraph[*": _FAILS_WITH_STOCK,
    "*test_pregel_async.py::test_imp_exception[*": _FAILS_WITH_STOCK,
    "*-rollback_keeping_entries]": (
        "It expects a deleted run's messages to stay. Its twin that expects them gone is run."
    ),
}

if __name__ == "__main__":
    root = common.fetch_sdist("langgraph")
    tests = [
        f"tests/{path.name}"
        for path in sorted(root.glob("tests/test_*.py"))
        if "sync_checkpointer" in path.read_text() or path.name == "test_pregel_transcript.py"
    ]
    needed = {"pytest-mock": ">=3.14", "redis": ">=5", "syrupy": ">=4"}
    status = common.run_suite(
        "LangGraph",
        root,
        tests,
        plugin="langgraph_plugin",
        left_out=LEFT_OUT,
        # Their async tests run under anyio, and most of their snapshots belong to other tests.
        pytest_args=["-p", "no:asyncio", "-o", "addopts=", "--snapshot-warn-unused", "--tb=short"],
        packages=[common.fetch_package(name, versions) for name, versions in needed.items()],
    )
    sys.exit(status)

"""Runs a framework's own tests for its stores against Outlive, on both databases.

`make upstream` runs every other file of this folder as a script, except those named `*_plugin.py`.
The folder is then first on `sys.path`, so no file may have the name of a package (`langgraph.py`).

    root = common.fetch_sdist("some-framework")
    sys.exit(common.run_suite("Some", root, ["tests/test_store.py"], plugin="some_plugin",
                              left_out={"*::test_reads_own_tables*": "It reads the stock tables."}))

The plugin puts Outlive in the stock store's place, with a ledger from `tenant()`.
"""

import fnmatch
import functools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from outlive import Ledger
from outlive_conformance import postgres
from outlive_conformance.nursery import OFFLINE

HERE = Path(__file__).resolve().parent
DOWNLOADS = HERE.parents[1] / ".upstream"


def fetch_sdist(distribution: str) -> Path:
    """The unpacked source of the installed version, fetched once from pip's configured index."""
    installed = version(distribution)
    root = DOWNLOADS / f"{distribution}-{installed}"
    if root.is_dir():
        return root
    DOWNLOADS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DOWNLOADS) as name:
        folder = Path(name)
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", name]
        wanted = ["--no-binary", distribution, f"{distribution}=={installed}"]
        if subprocess.run([*pip, *wanted]).returncode:
            sys.exit(f"The source of {distribution} {installed} could not be fetched.")
        [archive] = folder.glob("*.tar.gz")
        with tarfile.open(archive) as source:
            source.extractall(folder / "source", filter(_is_plain, source))
        [unpacked] = (folder / "source").iterdir()
        unpacked.rename(root)
    return root


def fetch_package(name: str, versions: str) -> Path:
    """A folder with a version of `name` that the tests need and the environment does not have."""
    root = DOWNLOADS / f"{name}-for-tests"
    if not root.is_dir():
        DOWNLOADS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as folder:
            target = Path(folder) / name
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
            if subprocess.run([*pip, str(target), name + versions]).returncode:
                sys.exit(f"{name}{versions} could not be fetched.")
            target.rename(root)
    return root


def _is_plain(member: tarfile.TarInfo) -> bool:
    """Python before 3.11.4 has no extraction filter to keep members inside the folder."""
    path = Path(member.name)
    return member.isfile() and not path.is_absolute() and ".." not in path.parts


def databases() -> Iterator[tuple[str, str]]:
    """The name and URL of an empty database of each kind, which lasts until the next is taken."""
    with tempfile.TemporaryDirectory() as folder:
        yield "SQLite", f"sqlite:///{folder}/outlive.db"
    if not postgres.is_available():
        sys.exit("These tests need PostgreSQL: install the server, or set OUTLIVE_TEST_POSTGRES.")
    with postgres.throwaway_database() as url:
        yield "PostgreSQL", url


def run_suite(
    title: str,
    root: Path,
    tests: Sequence[str],
    *,
    plugin: str,
    left_out: Mapping[str, str],
    pytest_args: Sequence[str] = (),
    packages: Sequence[Path] = (),
) -> int:
    """Run `tests` (paths under `root`) on each database, print the counts, give the exit status.

    `left_out` maps patterns of test ids, in which only `*` is special, to reasons. A pattern that
    matches nothing is a failure, and so is a run that passes nothing. The script's own arguments
    go to pytest. `packages` are folders from `fetch_package`, which come before the environment's.
    """
    lines, good = [], True
    for database, url in databases():
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder) / "report.json"
            environment = {
                **{name: v for name, v in os.environ.items() if not name.startswith("OUTLIVE_")},
                **OFFLINE,
                "PYTHONPATH": os.pathsep.join(map(str, [HERE, *packages])),
                "OUTLIVE_UPSTREAM_URL": url,
                "OUTLIVE_UPSTREAM_LEFT_OUT": json.dumps(list(left_out)),
                "OUTLIVE_UPSTREAM_REPORT": str(report),
            }
            # -P: the installed framework is under test, never its source in `root`.
            command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
            command += ["-p", "common", "-p", plugin, *pytest_args, *tests, *sys.argv[1:]]
            status = subprocess.run(command, cwd=root, env=environment).returncode
            found = json.loads(report.read_text()) if report.exists() else {}
        outcomes = Counter(found.get("outcomes", {}).values())
        matched = Counter(found.get("left_out", {}).values())
        stale = [pattern for pattern in left_out if not matched[pattern]]
        good &= status == 0 and outcomes["passed"] > 0 and not stale
        counts = ", ".join(f"{n} {outcome}" for outcome, n in sorted(outcomes.items())) or "no test"
        lines.append(f"{title} on {database}: {counts}, {matched.total()} left out")
    reasons: Counter[str] = Counter()
    for pattern, reason in left_out.items():
        reasons[reason] += matched[pattern]
    lines += [f"  {n:4} left out: {reason}" for reason, n in reasons.items()]
    lines += [f"  No test matches {pattern!r}, which is listed as left out." for pattern in stale]
    print("", *lines, sep="\n")
    return 0 if good else 1


# The rest runs inside pytest, where this module is a plugin too.
_left_out: dict[str, str] = {}
_outcomes: dict[str, str] = {}
_tenants: list[str] = []  # those that the current test has asked for


@functools.cache
def _ledger() -> Ledger:
    return Ledger(os.environ["OUTLIVE_UPSTREAM_URL"])


def tenant(name: str) -> Ledger:
    """For a plugin: one tenant of the database that all tests of this run share."""
    _tenants.append(name)
    return _ledger().scoped(name)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    _tenants.clear()


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    for pattern in json.loads(os.environ["OUTLIVE_UPSTREAM_LEFT_OUT"]):
        glob = pattern.replace("[", "[[]").replace("?", "[?]")
        for test in fnmatch.filter([item.nodeid for item in items], glob):
            _left_out.setdefault(test, pattern)
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in _left_out])
    items[:] = [item for item in items if item.nodeid not in _left_out]


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        untouched = report.passed and not _tenants
        _outcomes[report.nodeid] = "that never reach Outlive" if untouched else report.outcome


def pytest_sessionfinish() -> None:
    _ledger().close()
    found = {"left_out": _left_out, "outcomes": _outcomes}
    Path(os.environ["OUTLIVE_UPSTREAM_REPORT"]).write_text(json.dumps(found))

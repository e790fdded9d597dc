"""Installs Outlive as a user would, in fresh environments outside the checkout: `make installs`.

Each extra goes in alone, from the built wheel, and all together from the repository's git URL. The
cases are shared between the oldest and the newest Python found. Then core and each framework go in
alone at the lowest versions allowed, since together they lift each other's, and are tested there.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from outlive_conformance import postgres

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "docs" / "examples"
UV = str(Path(sys.executable).with_name("uv"))

FRAMEWORKS = {
    "adk": "outlive_adk",
    "openai-agents": "outlive_openai_agents",
    "langgraph": "outlive_langgraph",
    "agent-framework": "outlive_agent_framework",
    "pydantic-ai": "outlive_pydantic_ai",
}
IMPORTS = {
    "console": "from outlive.console import create_app",
    "agui": "from outlive.agui import create_app",
    "a2a": "from outlive.a2a import OutliveTaskStore",
    "postgres": "from outlive import Ledger; Ledger(sys.argv[1]).runs.list()",
    "s3": "from outlive import Ledger; Ledger(blobs='s3://bucket')",  # it connects to nothing
    **{extra: f"import {package}" for extra, package in FRAMEWORKS.items()},
}
IN_THE_WHEEL = [
    "outlive/db/migrations/versions/0001_first.py",
    "outlive/db/migrations/versions/0002_second.py",
    "outlive/console/templates/",
    *(f"{name}/py.typed" for name in ("outlive", "outlive_conformance", *FRAMEWORKS.values())),
]
# These go in after the rest, so that they neither supply nor lift what Outlive should have named.
TESTING = ["pytest", "pytest-asyncio", "pytest-timeout"]
ALSO_TESTING = {
    "": ["a2a-sdk[http-server]", "httpx", "hypothesis", "numpy", "psycopg-pool"],
    "adk": ["aiosqlite", "greenlet", "mcp"],
}
CORE_EXTRAS = ["postgres", "s3", "console", "agui", "a2a"]
# What leans most on each of core's dependencies.
CORE_TESTS = [
    *("test_a2a.py", "test_database.py", "test_encryption.py", "test_migrations.py"),
    *("test_pipeline.py", "test_recall.py", "test_schedules.py", "test_waits.py"),
    *("test_agui.py", "operating/test_cli.py", "operating/test_console.py"),
]


class Case(NamedTuple):
    python: str
    extra: str
    source: str
    lowest: bool = False

    def __str__(self) -> str:
        origin = "git" if self.source.startswith("git+") else "the wheel"
        bounds = ", lowest versions" if self.lowest else ""
        python = ".".join(map(str, version_of(self.python)))
        return f"{self.extra or 'core'} from {origin} on Python {python}{bounds}"


class Failed(Exception):
    pass


def call(*command: str | Path, cwd: Path = ROOT, succeeds: bool = True, **more: str) -> str:
    unset = ("VIRTUAL_ENV", "PYTHONPATH", "OUTLIVE_URL", "OUTLIVE_KEYS")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    env.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", NO_GCE_CHECK="true")
    env.update(more)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    if (done.returncode == 0) != succeeds:
        shown = " ".join(map(str, command))
        raise Failed(f"{shown} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def version_of(python: str) -> tuple[int, ...]:
    told = call(python, "-c", "import sys; print(*sys.version_info[:2])")
    return tuple(map(int, told.split()))


def pythons() -> list[str]:
    """The oldest and the newest that Outlive supports, among those on the PATH and pyenv's."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    named = (shutil.which(f"python3.{minor}") for minor in range(11, 20))
    found = [sys.executable, *map(str, pyenv.glob("versions/3.*/bin/python"))]
    found += [path for path in named if path and "shims" not in path]
    usable = sorted((v, path) for path in found if (v := version_of(path)) >= (3, 11))
    return [path for _, path in dict.fromkeys([usable[0], usable[-1]])]


def install(case: Case, folder: Path) -> Path:
    python = folder / "env/bin/python"
    call(UV, "venv", "--quiet", "--python", case.python, folder / "env", cwd=folder)
    extras = [case.extra] if case.extra else CORE_EXTRAS if case.lowest else []
    wanted = [f"outlive[{','.join(extras)}] @ {case.source}"]
    if case.lowest:  # the bounds are direct requirements only when read from the project
        wanted += ["--resolution", "lowest-direct", "-r", str(ROOT / "pyproject.toml")]
        wanted += [f"--extra={extra}" for extra in extras]
    call(UV, "pip", "install", "--quiet", "--python", python, *wanted, cwd=folder)
    return python


def check_lowest(case: Case, server_url: str) -> None:
    """The checkout's tests, on the installed wheel: core's on both databases, or an adapter's."""
    with tempfile.TemporaryDirectory(prefix="outlive-install-") as name:
        folder = Path(name)
        python = install(case, folder)
        held = folder / "held.txt"
        found = call(UV, "pip", "freeze", "--quiet", "--python", python, cwd=folder).splitlines()
        held.write_text("\n".join(line for line in found if "==" in line))
        more = [*TESTING, *ALSO_TESTING.get(case.extra, ())]
        call(UV, "pip", "install", "--quiet", "--python", python, "-c", held, *more, cwd=folder)
        if case.extra:
            own = ROOT / "adapters" / case.extra.replace("-", "_") / "tests"
            seams = [path for n in ("private", "needs") for path in own.glob(f"test_{n}.py")]
            chosen = f"not postgres and (test_private or test_needs or {case.extra})"
            tests: list[str | Path] = [
                *seams,
                ROOT / "conformance/tests/test_rules.py",
                "-k",
                chosen,
            ]
        else:
            tests = [ROOT / "core/tests" / name for name in CORE_TESTS]
        pytest = python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
        call(*pytest, *tests, cwd=folder, OUTLIVE_TEST_POSTGRES=server_url)


def check(case: Case, server_url: str) -> None:
    with tempfile.TemporaryDirectory(prefix="outlive-install-") as name:
        folder = Path(name)
        python, outlive = install(case, folder), folder / "env/bin/outlive"
        frameworks = [extra for extra in FRAMEWORKS if case.extra in (extra, "all")]
        # Together, the demo is enough to show that each framework works.
        alone = [case.extra.replace("-", "_")] if case.extra in FRAMEWORKS else []
        shutil.copy(EXAMPLES / "support_chat.py", folder)
        for example in ("job", *(f"support_{extra}" for extra in alone)):
            call(python, shutil.copy(EXAMPLES / f"{example}.py", folder), cwd=folder)
        with postgres.scratch_database(server_url) as url:
            for extra, code in IMPORTS.items():
                present = case.extra in (extra, "all")
                if present or not case.extra:
                    told = call(
                        python, "-c", f"import sys; {code}", url, cwd=folder, succeeds=present
                    )
                    if not present and not ("pip install" in told and f"[{extra}]" in told):
                        raise Failed(f"Without {extra}, the error names no command:\n{told}")
        if case.extra == "embed":
            call(python, "-c", "import fastembed, outlive; outlive.LocalEmbedder()", cwd=folder)
        if frameworks or not case.extra:
            told = call(outlive, "demo", cwd=folder, succeeds=bool(frameworks))
            if not frameworks and "pip install" not in told:
                raise Failed(f"Without a framework, the demo names no command:\n{told}")


def report(case: Case, server_url: str) -> bool:
    began = time.monotonic()
    try:
        (check_lowest if case.lowest else check)(case, server_url)
    except Failed as failure:
        print(f"FAILED {case}\n{failure}", flush=True)
        return False
    print(f"ok     {case} ({time.monotonic() - began:.0f} s)", flush=True)
    return True


def main() -> None:
    extras = [*FRAMEWORKS, "", *CORE_EXTRAS, "embed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="Only these, such as core, adk or all.")
    only = parser.parse_args().extras
    if (binaries := postgres.find_binaries()) is None:
        sys.exit("This needs PostgreSQL's binaries (Debian: apt-get install postgresql).")
    with tempfile.TemporaryDirectory() as dist, postgres.Server(binaries) as server:
        call(UV, "build", "--quiet", "--out-dir", dist)  # the wheel is made from the sdist
        (wheel,) = Path(dist).glob("*.whl")
        packed = zipfile.ZipFile(wheel).namelist()
        if lacking := [n for n in IN_THE_WHEEL if not any(p.startswith(n) for p in packed)]:
            sys.exit(f"The wheel lacks {', '.join(lacking)}.")
        found, git = pythons(), f"git+{ROOT.as_uri()}"
        # The longest come first, so that both workers end together.
        cases = [Case(found[0], extra, wheel.as_uri(), lowest=True) for extra in ("", *FRAMEWORKS)]
        cases += [Case(found[-1], "all", git)]
        in_turn = zip(itertools.cycle(reversed(found)), extras, strict=False)
        cases += [Case(python, extra, wheel.as_uri()) for python, extra in in_turn]
        cases = [case for case in cases if not only or (case.extra or "core") in only]
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda case: report(case, server.url), cases))
    print(f"installs: {sum(results)} passed, {results.count(False)} failed")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()

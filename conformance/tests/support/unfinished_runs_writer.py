"""Starts every program and stops it on the way, in a database of each kind."""

import json

import unfinished_runs_adk  # noqa: F401
import unfinished_runs_agent_framework  # noqa: F401
import unfinished_runs_jobs  # noqa: F401
import unfinished_runs_langgraph  # noqa: F401
import unfinished_runs_openai_agents  # noqa: F401
import unfinished_runs_pydantic_ai  # noqa: F401
from release_files import KINDS, dumped_to
from unfinished_runs import PROGRAMS
from unfinished_runs_driver import leave_unfinished


def write(folder):
    for kind in KINDS:
        with dumped_to(folder / f"unfinished.{kind}.gz", kind) as url:
            wrong = [name for name in PROGRAMS if not leave_unfinished(url, name)]
            assert not wrong, f"These did not stop as they say: {wrong}"
    (folder / "unfinished.json").write_text(json.dumps(sorted(PROGRAMS), indent=1) + "\n")

"""`python -m outlive_conformance.differential --framework adk --program loop --backend sqlite`"""

import argparse
import contextlib
import gc
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from sqlalchemy import make_url

from outlive_conformance import postgres
from outlive_conformance.databases import Files, Schemas, Sites
from outlive_conformance.differential.cases import compare
from outlive_conformance.differential.program import FRAMEWORKS, load


def _arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m outlive_conformance.differential",
        description="Compare programs on `durable` with their runs on the framework's own runner.",
    )
    add = parser.add_argument
    add("--framework", action="append", help="or a package of your own; default: all five")
    add("--program", action="append", help="a name or a pattern; default: all")
    add("--case", default="*", help="a name or a pattern, such as 'killed:*'")
    add("--backend", choices=["sqlite", "postgres"], default="sqlite")
    add("--list", action="store_true", help="name the programs, and run none")
    add("--verbose", action="store_true", help="show each case, and what the frameworks log")
    return parser


@contextlib.contextmanager
def _sites(backend: str) -> Iterator[Sites]:
    if backend == "sqlite":
        with tempfile.TemporaryDirectory(prefix="outlive-differential-") as folder:
            yield Files(Path(folder))
    else:
        with postgres.throwaway_database() as url:
            yield Schemas(make_url(url))


def main() -> int:
    parser = _arguments()
    given = parser.parse_args()
    os.environ.update(
        OPENAI_AGENTS_DISABLE_TRACING="1",
        LANGSMITH_TRACING="false",
        LANGCHAIN_TRACING_V2="false",
        NO_GCE_CHECK="true",
    )
    everything: list[bool] = []
    with _sites(given.backend) as sites:
        for name in given.framework or FRAMEWORKS:
            framework, programs = load(name)
            gc.freeze()  # the frameworks' modules would be most of every collection
            if not given.verbose:
                logging.disable()
                warnings.simplefilter("ignore")
            chosen = [p for p in programs if any(fnmatchcase(p, g) for g in given.program or "*")]
            if given.list:
                print(f"{name}: {' '.join(chosen)}")
                continue
            verdicts: dict[str, list[bool]] = {}
            for program in chosen:
                for result in compare(framework, programs[program], sites, given.case):
                    verdicts.setdefault(program, []).append(bool(result.differences))
                    if result.differences or given.verbose:
                        print(name, result, flush=True)
            cases = [differs for some in verdicts.values() for differs in some]
            print(
                f"{name}: {sum(map(any, verdicts.values()))} of {len(verdicts)} programs and "
                f"{sum(cases)} of {len(cases)} cases differ from stock."
            )
            everything += cases
    if not everything and not given.list:
        parser.error("no case matches; --list names the programs")
    return int(any(everything))


if __name__ == "__main__":
    raise SystemExit(main())

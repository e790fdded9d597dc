"""`outlive conformance`. Every command loads this module, so it imports the suite late."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlive import UsageError
from outlive.base.extras import install_command

if TYPE_CHECKING:
    from outlive_conformance.report import Report

Names = list[str] | None


def conformance(
    framework: Annotated[
        Names,
        typer.Option(
            help="adk, openai-agents, langgraph, agent-framework, pydantic-ai, job, or your "
            "harness as module:Class. Repeat it for several. By default job, and all that are "
            "installed."
        ),
    ] = None,
    url: Annotated[
        Names,
        typer.Option(
            help="Your database. The suite works in schemas of its own, or in a folder beside a "
            "SQLite file, and removes them. By default it uses throwaway databases."
        ),
    ] = None,
    backend: Annotated[
        Names,
        typer.Option(
            help="sqlite, postgres, sharded, the controls memory, stock, dbos and dbos-postgres, "
            "or your harness's own. By default sqlite and postgres, or the kind of each --url."
        ),
    ] = None,
    scenario: Annotated[Names, typer.Option(help="Only these scenarios. See --list.")] = None,
    case: Annotated[Names, typer.Option(help="Replay a case, as a failure names it.")] = None,
    controls: Annotated[
        bool,
        typer.Option("--controls", help="Also measure the in-memory and stock backends, and DBOS."),
    ] = False,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep", help="Also kill at every crash point, and again during some recoveries."
        ),
    ] = False,
    sample: Annotated[
        float, typer.Option(min=0, max=1, help="The share of crash points that a sweep tries.")
    ] = 1,
    seed: Annotated[int, typer.Option(help="Chooses a sweep's sample and second kills.")] = 0,
    jobs: Annotated[int | None, typer.Option(min=1, help="How many cases to run at once.")] = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write JSON here.")] = None,
    junit: Annotated[Path | None, typer.Option(dir_okay=False, help="Write JUnit here.")] = None,
    markdown: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write Markdown here.")
    ] = None,
    list_: Annotated[bool, typer.Option("--list", help="Name the scenarios, and stop.")] = False,
) -> None:
    """Kill real agents mid-run, recover them, and check Outlive's promises."""
    from outlive_conformance import harnesses
    from outlive_conformance.jobs import JOB
    from outlive_conformance.progress import progress
    from outlive_conformance.report import Report
    from outlive_conformance.scenario import CONTROLS, DBOS_ON_POSTGRES, Case, Cell, everything
    from outlive_conformance.suite import Suite, cells

    if list_:
        for name, one in everything().items():
            typer.echo(f"{name:20} {' '.join(one.promises):9} {one.claim}")
        return
    for path in filter(None, (json, junit, markdown)):
        if not path.parent.is_dir():
            raise UsageError(f"The folder {path.parent} does not exist. Create it first.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"{path} cannot be written. Name another file.")
    if sample != 1 and not sweep:
        raise UsageError("--sample is a share of a sweep. Add --sweep.")
    named = dict.fromkeys(framework or [*harnesses.installed(), JOB])
    frameworks = [name if name == JOB else harnesses.check(name) for name in named]
    if not framework and frameworks == [JOB]:
        raise UsageError(f"No framework is installed. Run: {install_command('all')}")
    backends = [name for name in CONTROLS if controls and name != DBOS_ON_POSTGRES]
    backends = list(dict.fromkeys([*backends, *(backend or _ledgers(url or []))]))
    _check_backends(frameworks, backends)

    work: list[Cell | tuple[Cell, Case]] = []
    for chosen in map(Case.parse, case or ()):
        work += [(cell, chosen) for cell in cells(frameworks, backends, [chosen.scenario])]
    if scenario or not case:
        work += cells(frameworks, backends, dict.fromkeys(scenario) if scenario else None)
    results = []
    suite = Suite(*url or (), jobs=jobs, thorough=sweep or bool(case))
    with sigterm_as_interrupt(), suite, progress() as shown:
        for result in suite.run(work, sweep=sweep, seed=seed, sample=sample, planned=shown.plan):
            results.append(result)
            shown.advance(result)

    report = Report(results, frameworks, backends, *suite.where)
    _print(report, details=bool(case))
    for target, render in ((json, report.json), (junit, report.junit), (markdown, report.markdown)):
        if target is not None:
            target.write_text(render(), encoding="utf-8")
    if not report.passed:
        raise typer.Exit(1)


@contextlib.contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """So that a job that is cancelled still drops its schemas and stops its servers."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, usual)
        yield


def _ledgers(urls: list[str]) -> Iterator[str]:
    from outlive.db.location import SqliteFile, locate
    from outlive_conformance import postgres

    if urls:
        for place in map(locate, urls):
            is_file = isinstance(place, SqliteFile)
            yield "sqlite" if is_file else "sharded" if getattr(place, "shards", 0) else "postgres"
        return
    yield "sqlite"
    if postgres.is_available():
        yield "postgres"
    else:
        typer.echo(
            "PostgreSQL is SKIPPED: it needs the `postgres` extra, and its server's binaries or "
            "--url.",
            err=True,
        )


def _check_backends(frameworks: list[str], backends: list[str]) -> None:
    from outlive_conformance import harnesses
    from outlive_conformance.jobs import JOB
    from outlive_conformance.scenario import ALL_LEDGERS, CONTROLS

    known = (*ALL_LEDGERS, *CONTROLS)
    for name in backends:
        if name not in known and set(frameworks) <= {*harnesses.KNOWN, JOB}:
            raise UsageError(f"There is no backend {name!r}. There are: {', '.join(known)}.")
    if "stock" in backends and not all(map(harnesses.has_stock, frameworks)):
        raise UsageError(f"A stock backend is missing. Run: {install_command('demo')}")


def _print(report: "Report", *, details: bool) -> None:
    from rich.console import Console

    Console().print(*report.tables())
    for result in report.results if details else report.failures:
        if result.status == "failed":
            typer.echo(f"{result.explain(*report.where)}\n{result.output if details else ''}")
    for cell in report.toothless:
        typer.echo(f"{cell.scenario} shows nothing on {cell.framework}: it passes in memory too.")
    typer.echo(report.summary())

"""Outlive against each stock backend, with every write synced: `make bench ARGS="--help"`."""

import argparse
import contextlib
import multiprocessing
import os
import platform
import signal
import sqlite3
import sys

import harness

from outlive_conformance import postgres

SUITES = {
    "adk": "ADK's session services",
    "openai_agents": "the OpenAI Agents SDK's sessions",
    "graphs": "LangGraph's savers",
    "af_stores": "Agent Framework's history providers and checkpoint storage",
    "steps": "steps, jobs and effects, against DBOS",
    "tool_turns": "a durable turn with one tool call, against DBOS's OpenAI and ADK integrations",
    "turns": "what a durable run adds to a turn, and its bytes, beside the released code",
    "million": "100,000 stored rows against 1,000,000",
    "growth": "pruning, lists, plans and polling, each at one size and at ten times that",
    "backlog": "a worker beside 10,000 waiting runs, and its memory over 20,000",
    "composing": "a claim behind 10,000 queued runs, and a parent of 100 and of 1,000 children",
    "streams": "how soon live text reaches a reader, idle readers, and the bytes that stay",
    "shards": "an idle worker, a pickup and a run on 64 shards against one",
    "workers": "recovery after a kill, and throughput with more workers",
    "console": "each page of the console beside 100,000 runs",
    "startup": "the time that `import outlive` takes",
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="make bench",
        description=__doc__,
        epilog="\n".join(f"  {name:15}{about}" for name, about in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="suite", help="by default, all those below")
    parser.add_argument("--row", default="", help="only the rows whose name contains this")
    parser.add_argument("--database", choices=harness.DATABASES, help="by default, both")
    parser.add_argument("--rounds", type=int, default=5, help="at least 5, the default")
    given = parser.parse_args()
    if unknown := set(given.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}")
    if given.rounds < 5:
        parser.error("a median needs at least 5 rounds")
    return given


def main() -> int:
    given = arguments()
    databases = [given.database] if given.database else harness.DATABASES
    os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")
    os.environ.update(LANGCHAIN_TRACING_V2="false", NO_GCE_CHECK="true")
    for name in [name for name in os.environ if name.startswith(("OUTLIVE_KEYS", "DBOS"))]:
        del os.environ[name]
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}", end=", ")
    print(f"SQLite {sqlite3.sqlite_version}, median of {given.rounds} rounds", flush=True)
    harness.check_stock_sqlite_syncs()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    failed = False
    with contextlib.ExitStack() as stack:
        server = ""
        if "postgres" in databases:
            if (binaries := postgres.find_binaries()) is None:
                sys.exit("Install the PostgreSQL server, or pass --database sqlite.")
            server = stack.enter_context(postgres.Server(binaries, durable=True)).url
        for suite in given.suites or SUITES:
            for database in databases:
                # A process each, so that no suite pays for another's heap or threads.
                child = multiprocessing.get_context("fork").Process(
                    target=harness.run, args=(suite, database, server, given.rounds, given.row)
                )
                child.start()
                child.join()
                failed |= child.exitcode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

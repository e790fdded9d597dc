"""Whether keyword recall stays fast as other users' memories pile up.

    python conformance/benchmarks/memory_scale.py [--users 1000] [--turns] [--postgres URL]

Two stores are filled, one with a tenth of the other's users. They are then asked in turn, so that
any other load on the machine weighs on both. Words follow Zipf's law, in memories and in queries.
With --turns the memories are the turns of conversations, whose ranking does more.

Among 100,000 memories the median is 1.9 ms on SQLite and 2.6 ms on PostgreSQL. Among 100,000 turns
it is 6.5 and 11.4 ms, and among 1,000,000 turns 6.7 and 11.1 ms. The turns were measured on busy
cores, where the benchmark had priority on PostgreSQL.
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import tempfile
import time

from outlive import Ledger
from outlive.adapter import flow, store_of
from outlive.adapter.memory import Conversation, Draft, Library, Turn
from outlive_conformance import postgres

ROUNDS = 4  # every user adds to their memories in each, so that no user's rows lie together

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aiou"]
WORDS = ["".join(three) for three in itertools.product(SYLLABLES, repeat=3)][::5][:30_000]
WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def sentence(chance: random.Random, shortest: int, longest: int) -> str:
    return " ".join(chance.choices(WORDS, cum_weights=WEIGHTS, k=chance.randint(shortest, longest)))


def converse(ledger: Ledger, user: str, name: str, texts: list[str]) -> None:
    library = Library(store_of(ledger))
    named = {f"{name}.{n}": text for n, text in enumerate(texts)}
    turns = [Turn(ref, ref, Draft(text, ref=ref)) for ref, text in named.items()]
    flow.run(library.take_in(library.shelf("default", user), Conversation(name, None, turns)))


def fill(ledger: Ledger, users: int, each: int, as_turns: bool) -> None:
    chance = random.Random(users)
    for turn, user in itertools.product(range(ROUNDS), range(users)):
        texts = [sentence(chance, 6, 18) for _ in range(turn, each, ROUNDS)]
        if as_turns:
            converse(ledger, f"user-{user}", str(turn), texts)
        else:
            ledger.memory.remember_many(texts, user=f"user-{user}")


def measure(
    database: str, urls: list[str], users: int, each: int, queries: int, as_turns: bool
) -> None:
    sizes = [users // 10, users]
    with Ledger(urls[0]) as small, Ledger(urls[1]) as large:
        started = time.perf_counter()
        fill(small, sizes[0], each, as_turns)
        fill(large, sizes[1], each, as_turns)
        rate = sum(sizes) * each / (time.perf_counter() - started)
        chance, hits = random.Random(0), 0
        times: list[list[float]] = [[], []]
        for _ in range(queries):
            query = sentence(chance, 3, 8)
            for ledger, size, taken in zip((small, large), sizes, times, strict=True):
                user, started = f"user-{chance.randrange(size)}", time.perf_counter()
                hits += len(ledger.memory.recall(query, user=user, limit=10))
                taken.append((time.perf_counter() - started) * 1000)
    medians = [statistics.median(taken) for taken in times]
    print(
        f"{database}: {rate:,.0f} memories stored a second; {hits / queries / 2:.1f} hits a query; "
        f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
    )
    for size, taken, median in zip(sizes, times, medians, strict=True):
        slow = statistics.quantiles(taken, n=20)[-1]
        print(
            f"  {size * each:>9,} memories: median {median:.2f} ms, 95th percentile {slow:.2f} ms"
        )
    print(f"  ratio of the medians: {medians[1] / medians[0]:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("--each", type=int, default=1000, help="memories for each user")
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--turns", action="store_true", help="store them as conversations")
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    parser.add_argument("--postgres", help="a server's URL; by default a throwaway is started")
    options = parser.parse_args()
    if options.users < 10 or options.queries < 2:
        parser.error("it takes at least 10 users and 2 queries")
    sizes = (options.users, options.each, options.queries, options.turns)
    if options.only != "postgres":
        with tempfile.TemporaryDirectory() as folder:
            measure("SQLite", [f"{folder}/small.db", f"{folder}/large.db"], *sizes)
    if options.only != "sqlite":
        with contextlib.ExitStack() as stack:
            server = options.postgres
            if not server:
                if not (binaries := postgres.find_binaries()):
                    parser.error("install PostgreSQL, or pass --postgres or --only sqlite")
                server = stack.enter_context(postgres.Server(binaries)).url
            urls = [stack.enter_context(postgres.scratch_database(server)) for _ in range(2)]
            measure("PostgreSQL", urls, *sizes)


if __name__ == "__main__":
    main()

"""How much of what a question needs is among the first ten memories recalled, on LoCoMo.

    python conformance/benchmarks/recall.py locomo10.json [--embed] [--rerank] [--postgres URL]

LoCoMo (Maharana et al., 2024) is at github.com/snap-research/locomo. Each conversation is one
user, and each turn one memory, "<speaker>: <text>". For the questions of categories 1 to 4,
recall@10 is the share of a question's evidence turns among the top ten, averaged over questions.

The manual's figures are for conversations 26, 41, 44 and 49, and recall is the same on both
databases. Whole sessions go in through ADK's `add_session_to_memory`. Stored as Agents SDK threads,
through `remember_thread`, they give the same recall by keywords and with the embedder. Times are
medians on two busy cores, with one thread for each model, and include embedding the query.

The signals and their weights were chosen on those four. Choosing the weights on three and scoring
the fourth, in turn, gives 0.780 by keywords, 0.796 with the embedder and 0.823 with the reranker.
By conversation, those three range from 0.721 to 0.815, 0.728 to 0.844, and 0.763 to 0.873.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from google.adk.events import Event
from google.adk.memory import BaseMemoryService, InMemoryMemoryService
from google.adk.sessions import Session
from google.genai import types

from outlive import Ledger, LocalEmbedder, LocalReranker
from outlive_adk import OutliveMemoryService
from outlive_conformance import postgres
from outlive_openai_agents import OutliveSession

Sample = dict[str, Any]
Recall = Callable[[str, str], list[Any]]
"""From a user and a question to the ids of turns, best first."""


def sessions(sample: Sample) -> Iterator[tuple[str, datetime, list[dict[str, str]]]]:
    talk = sample["conversation"]
    for name in filter(re.compile(r"session_\d+").fullmatch, talk):
        yield (
            name,
            datetime.strptime(talk[f"{name}_date_time"], "%I:%M %p on %d %B, %Y"),
            talk[name],
        )


def questions(sample: Sample) -> Iterator[tuple[str, set[str]]]:
    for asked in sample["qa"]:
        # Some labels hold several ids in one string.
        evidence = set(re.findall(r"D\d+:\d+", " ".join(asked.get("evidence", ()))))
        if asked["category"] <= 4 and evidence:
            yield asked["question"], evidence


def text_of(turn: dict[str, str]) -> str:
    return f"{turn['speaker']}: {turn['text']}"


def score(label: str, samples: list[Sample], recall: Recall) -> None:
    shares: list[list[float]] = []
    times = []
    for sample in samples:
        shares.append([])
        for question, evidence in questions(sample):
            started = time.perf_counter()
            found = recall(sample["sample_id"], question)
            times.append((time.perf_counter() - started) * 1000)
            shares[-1].append(len(evidence.intersection(found[:10])) / len(evidence))
    mean = statistics.mean(itertools.chain(*shares))
    each = " ".join(f"{statistics.mean(some):.3f}" for some in shares)
    print(f"{mean:.3f}  ({each})  {statistics.median(times):7.1f} ms  {label}", flush=True)


def separate_memories(ledger: Ledger, samples: list[Sample]) -> Recall:
    for sample in samples:
        turns = (turn for _, _, some in sessions(sample) for turn in some)
        batch = [{"text": text_of(turn), "ref": turn["dia_id"]} for turn in turns]
        ledger.memory.remember_many(batch, user=sample["sample_id"])
    return lambda user, query: [one.ref for one in ledger.memory.recall(query, user=user)]


def adk_sessions(service: BaseMemoryService, samples: list[Sample], loop: asyncio.Runner) -> Recall:
    for sample in samples:
        for name, when, turns in sessions(sample):
            events = [
                Event(
                    id=turn["dia_id"],
                    author=turn["speaker"],
                    timestamp=when.timestamp(),
                    content=types.Content(role="user", parts=[types.Part(text=text_of(turn))]),
                )
                for turn in turns
            ]
            session = Session(
                id=name, app_name="locomo", user_id=sample["sample_id"], events=events
            )
            loop.run(service.add_session_to_memory(session))

    def recall(user: str, query: str) -> list[Any]:
        answer = loop.run(service.search_memory(app_name="locomo", user_id=user, query=query))
        return [memory.id for memory in answer.memories]

    return recall


def threads(ledger: Ledger, samples: list[Sample], loop: asyncio.Runner) -> Recall:
    """The OpenAI Agents SDK's, which keep the least: no speaker's name, and no time."""
    labels = {}
    for sample in samples:
        user, first, ids = sample["sample_id"], sample["conversation"]["speaker_a"], []
        for name, when, turns in sessions(sample):
            items = [
                {
                    "role": "user" if one["speaker"] == first else "assistant",
                    "content": text_of(one),
                }
                for one in turns
            ]
            loop.run(OutliveSession(f"{user}/{name}", ledger).add_items(items))
            ledger.memory.remember_thread(f"{user}/{name}", user=user, happened_at=when)
            ids += [turn["dia_id"] for turn in turns]
        stored = ledger.memory.list(user=user, limit=len(ids))
        labels.update(zip((memory.id for memory in stored), ids, strict=True))
    return lambda user, query: [labels[one.id] for one in ledger.memory.recall(query, user=user)]


def remembering(local: LocalEmbedder, samples: list[Sample]) -> Any:
    """Asked once for each turn, so every database gets the same vectors. A query is not spared."""
    turns = {text_of(turn) for s in samples for _, _, some in sessions(s) for turn in some}
    known = {text: local.embed_documents([text])[0] for text in turns}
    return lambda texts: [known.get(text) or local.embed_query(text) for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="LoCoMo's JSON file, or a part of it")
    parser.add_argument("--embed", action="store_true", help="also with the local embedder")
    parser.add_argument("--rerank", action="store_true", help="also with both local models")
    parser.add_argument("--postgres", help="a server's URL; by default a throwaway is started")
    options = parser.parse_args()
    samples = json.loads(options.file.read_text())
    ways: dict[str, dict[str, Any]] = {"keywords": {}}
    if options.embed or options.rerank:
        ways["hybrid"] = {"embed": remembering(LocalEmbedder(threads=1), samples)}
    if options.rerank:
        ways["reranked"] = {**ways["hybrid"], "rerank": LocalReranker()}

    print(f"{len(samples)} conversations, {sum(len([*questions(s)]) for s in samples)} questions")
    print("recall@10 (of each conversation), and the median time of a query")
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(asyncio.Runner())
        stock = adk_sessions(InMemoryMemoryService(), samples, loop)
        score("whole sessions, ADK's InMemoryMemoryService", samples, stock)
        urls = {"SQLite": f"{stack.enter_context(tempfile.TemporaryDirectory())}/recall.db"}
        server = options.postgres
        if not server and (binaries := postgres.find_binaries()):
            server = stack.enter_context(postgres.Server(binaries)).url
        if server:
            urls["PostgreSQL"] = stack.enter_context(postgres.scratch_database(server))
        else:
            print("PostgreSQL is not installed, so it is not measured.")
        for (how, models), (database, url) in itertools.product(ways.items(), urls.items()):
            with Ledger(url, **models) as ledger:
                own, label = ledger.scoped(how), f"{how}, {database}"
                whole = adk_sessions(OutliveMemoryService(own), samples, loop)
                score(f"whole sessions, {label}", samples, whole)
                if how == "reranked":
                    break  # each line takes the reranker many minutes
                score(f"remember_thread, {label}", samples, threads(own, samples, loop))
                own = ledger.scoped(f"{how}, separate")
                score(f"separate memories, {label}", samples, separate_memories(own, samples))


if __name__ == "__main__":
    main()

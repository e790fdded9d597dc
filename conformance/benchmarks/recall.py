"""How much of what a question needs is among the first ten memories recalled, on LoCoMo.

    python conformance/benchmarks/recall.py locomo10.json [--embed] [--postgres URL]

LoCoMo (Maharana et al., 2024) is at github.com/snap-research/locomo. Each conversation is one
user, and each turn one memory, "<speaker>: <text>". For the questions of categories 1 to 4,
recall@10 is the share of a question's evidence turns among the top ten, averaged over questions.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import re
import statistics
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from google.adk.events import Event
from google.adk.memory import BaseMemoryService, InMemoryMemoryService
from google.adk.sessions import Session
from google.genai import types

from outlive import Ledger, LocalEmbedder
from outlive_adk import OutliveMemoryService
from outlive_conformance import postgres

Sample = dict[str, Any]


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


def separate_memories(ledger: Ledger, samples: list[Sample]) -> float:
    shares = []
    for sample in samples:
        user, turns = sample["sample_id"], (t for _, _, some in sessions(sample) for t in some)
        ledger.memory.remember_many(
            [{"text": text_of(turn), "ref": turn["dia_id"]} for turn in turns], user=user
        )
        for question, evidence in questions(sample):
            found = {memory.ref for memory in ledger.memory.recall(question, user=user, limit=10)}
            shares.append(len(found & evidence) / len(evidence))
    return statistics.mean(shares)


async def whole_sessions(service: BaseMemoryService, samples: list[Sample]) -> float:
    shares = []
    for sample in samples:
        user = sample["sample_id"]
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
            session = Session(id=name, app_name="locomo", user_id=user, events=events)
            await service.add_session_to_memory(session)
        for question, evidence in questions(sample):
            answer = await service.search_memory(app_name="locomo", user_id=user, query=question)
            found = {memory.id for memory in answer.memories[:10]}
            shares.append(len(found & evidence) / len(evidence))
    return statistics.mean(shares)


def remembering(local: LocalEmbedder) -> Any:
    """The local embedder, asked once for each text: every database gets the same vectors."""
    one = functools.cache(lambda text: local.embed_documents([text])[0])
    return lambda texts: [one(text) for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="LoCoMo's JSON file, or a part of it")
    parser.add_argument("--embed", action="store_true", help="also with the local embedder")
    parser.add_argument("--postgres", help="a server's URL; by default a throwaway is started")
    options = parser.parse_args()
    samples = json.loads(options.file.read_text())
    embed = remembering(LocalEmbedder()) if options.embed else None

    print(f"{len(samples)} conversations, {sum(len([*questions(s)]) for s in samples)} questions")
    stock = asyncio.run(whole_sessions(InMemoryMemoryService(), samples))
    print(f"{stock:.3f}  whole sessions, ADK's InMemoryMemoryService")
    with contextlib.ExitStack() as stack:
        urls = {"SQLite": f"{stack.enter_context(tempfile.TemporaryDirectory())}/recall.db"}
        server = options.postgres
        if not server and (binaries := postgres.find_binaries()):
            server = stack.enter_context(postgres.Server(binaries)).url
        if server:
            urls["PostgreSQL"] = stack.enter_context(postgres.scratch_database(server))
        else:
            print("PostgreSQL is not installed, so it is not measured.")
        for database, url in urls.items():
            for how, embedder in [("keywords", None), ("hybrid", embed)][: 1 + options.embed]:
                with Ledger(url, embed=embedder) as ledger:
                    own = ledger.scoped(how)
                    share = separate_memories(own, samples)
                    print(f"{share:.3f}  separate memories, {how}, {database}", flush=True)
                    share = asyncio.run(whole_sessions(OutliveMemoryService(own), samples))
                    print(f"{share:.3f}  whole sessions, {how}, {database}", flush=True)


if __name__ == "__main__":
    main()

"""Ranking: BM25F over a memory, its neighbours and its conversation, joined with any similarity.

A query is plain text, in which no character is syntax. A word's rarity is counted among that user's
memories in that space. Of equal scores the newer memory leads. The scores are the same on SQLite
and PostgreSQL, and in an encrypted ledger, whose index has keyed words.

- Case and accents are ignored. English and Russian are stemmed, and English function words are
  dropped from a query that has other words. Chinese, Japanese, Korean and Thai are matched by pairs
  of characters.
- The date in `happened_at`, or of a message, is searched as "8 May 2023".
- A turn of a conversation is also found by the words of the turns around it, at half weight for
  each step and up to two steps away. So "Which airline?" finds the answer that followed.
- Half the BM25 score of its whole conversation is added to a turn's.

Where there are turns, the best 50 matches (100 with a reranker) are then weighed. A memory that
stands alone counts as a conversation of one turn, by whoever is named.

| A turn that | Factor |
|---|--:|
| Is by someone whom the query names: its author, or a label such as "Ann: " at its start | 1.5 |
| Does not end in a question mark | 1.2 |
| Follows a question | 1.1 |
| Opens its conversation | 1.1 |
| Has *n* words, counted up to 50 | *n*<sup>0.1</sup> |
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from outlive.db import Row, Tx
from outlive.db.keys import Key
from outlive.memory import postings, reading
from outlive.memory.tables import SLOTS

# Anserini's defaults for BM25, which suit short passages.
_K1 = 0.9
_B = 0.4
# A turn is often unintelligible alone ("Yes, in May"). Its words count half with each step away.
_NEARBY = ((0, 1.0), (-1, 0.5), (1, 0.5), (-2, 0.25), (2, 0.25))
# What a query asks for is often spread over a conversation, which counts as one more text.
_CONVERSATION = 0.5

Scores: TypeAlias = dict[tuple[int, int], float]
"""By shelf and slot."""


def by_keywords(
    tx: Tx, shelves: Sequence[Row], terms: Sequence[int], keys: Sequence[Key]
) -> Scores:
    """Scores for the memories that match, and for the slots around them, which may be empty."""
    size, words = sum(shelf.size for shelf in shelves), sum(shelf.words for shelf in shelves)
    if not size:
        return {}
    per_word = _B * size / words
    found = {shelf.id: postings.lookup(tx, shelf, terms, keys) for shelf in shelves}
    have = {term: sum(len(one.get(term, ())) for one in found.values()) for term in terms}
    scores: Scores = {}
    has_turns = any(shelf.has_turns for shelf in shelves)
    in_conversations: dict[int, Scores] = {term: defaultdict(float) for term in terms}
    for shelf in shelves:
        nearby = _NEARBY if shelf.has_turns else _NEARBY[:1]
        totals: dict[int, float] = defaultdict(float)
        for term in terms:  # in one order, so that sums are rounded alike on every database
            rarity = _rarity(have[term], size)
            counts: dict[int, float] = defaultdict(float)
            for slot, count, length in sorted(found[shelf.id].get(term, ())):
                relative = count / (1 - _B + per_word * length)
                for step, weight in nearby:
                    counts[slot + step] += weight * relative
                if has_turns:
                    in_conversations[term][shelf.id, slot // SLOTS] += relative
            for slot, weighted in counts.items():
                totals[slot] += rarity * weighted / (_K1 + weighted)
        scores.update(((shelf.id, slot), total) for slot, total in totals.items())
    if not (whole := _of_conversations(list(in_conversations.values()))):
        return scores
    return {
        (shelf, slot): score + _CONVERSATION * whole.get((shelf, slot // SLOTS), 0)
        for (shelf, slot), score in scores.items()
    }


def _rarity(have: int, size: int) -> float:
    return math.log(1 + (size - have + 0.5) / (have + 0.5)) * (_K1 + 1)


def _of_conversations(counts_by_term: Sequence[Scores]) -> Scores:
    """BM25 among those that match, since the index does not say how many others there are."""
    size = len({at for counts in counts_by_term for at in counts})
    totals: Scores = defaultdict(float)
    for counts in counts_by_term:
        rarity = _rarity(len(counts), size)
        for at, count in counts.items():
            totals[at] += rarity * count / (_K1 + count)
    return totals


def _standardized(scores: Scores, size: int) -> tuple[Scores, float]:
    """In deviations from the mean of `size` scores, of which those not given are 0; and that 0."""
    mean = sum(scores.values()) / size
    variance = sum(score * score for score in scores.values()) / size - mean * mean
    spread = math.sqrt(variance) if variance > 1e-12 else 1
    return {at: (score - mean) / spread for at, score in scores.items()}, -mean / spread


def joined(keywords: Scores, similarity: Scores, size: int) -> Scores:
    """The mean of both scores, standardized. A memory without a vector stands on its words."""
    if not similarity:
        return keywords
    in_context: Scores = {}
    for (shelf, slot), own in similarity.items():
        near = [(w, similarity.get((shelf, slot + step))) for step, w in _NEARBY]
        # A missing neighbour counts as the memory itself, so one that stands alone is unchanged.
        in_context[shelf, slot] = sum(w * (own if s is None else s) for w, s in near)
    meaning, _ = _standardized(in_context, len(in_context))
    words, no_words = _standardized(keywords, max(size, len(keywords.keys() | meaning.keys())))
    return words | {at: (score + words.get(at, no_words)) / 2 for at, score in meaning.items()}


def best_first(tx: Tx, scores: Scores, expected: int) -> Iterator[tuple[Row, float]]:
    """The live memories among `scores`, fetched as they are needed. Of equals, the newer leads."""
    ranked = sorted(scores, key=lambda at: (scores[at], at), reverse=True)
    start, step = 0, max(12, min(expected, 480))
    while some := ranked[start : start + step]:
        rows = reading.live_in(tx, some)
        yield from ((rows[at], scores[at]) for at in some if at in rows)
        start, step = start + step, 48

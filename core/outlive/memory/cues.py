"""What a turn's speaker, form and place say about its worth, whatever its words.

The index holds none of this. So it is read from the best matches, and reorders only those.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from outlive.db import Row, Tx
from outlive.memory import reading, words
from outlive.memory.english import FUNCTION_WORDS
from outlive.memory.model import Found
from outlive.memory.tables import SLOTS

DEPTH = 50

# Each is a factor above 1, so no match that is weighed falls behind one that is not.
_BY_WHOM_WAS_NAMED = 1.5
_TELLS = 1.2  # a question has the words of the matter, and seldom the facts
_ANSWERS = 1.1
_OPENS = 1.1  # news comes first
_LENGTH, _LONG = 0.1, 50  # a power of its number of words, up to that many

_QUESTION_MARKS = ("?", "？", "؟")
_LABEL = re.compile(r"\s*((?:[\w.'-]{1,30} ){0,2}[\w.'-]{1,30})(?:: |：)")


class Match(NamedTuple):
    row: Row
    found: Found
    score: float
    before: Found | None = None
    """The turn that it follows."""

    def scored(self) -> Found:
        return self.found._replace(
            memory=self.found.memory.model_copy(update={"score": self.score})
        )


def in_context(
    tx: Tx, matches: Sequence[Match], opened: Callable[[Row], Found | None]
) -> list[Match]:
    """Each with the turn before it, if `opened` gives that."""
    known: dict[tuple[int, int], Found | None] = {
        (m.row.shelf, m.row.slot): m.found for m in matches
    }
    before = [(match.row.shelf, match.row.slot - 1) for match in matches]
    missing = [at for at in before if (at[1] + 1) % SLOTS and at not in known]
    known.update((at, opened(row)) for at, row in reading.live_in(tx, missing).items())
    return [one._replace(before=known.get(at)) for one, at in zip(matches, before, strict=True)]


def weighed(matches: Sequence[Match], query: str, floor: float) -> list[Match]:
    """Best first. `floor` is the score of a memory that has nothing to do with the query."""
    asked = set(words.split(query)) - FUNCTION_WORDS  # unstemmed: "assistance" names nobody
    named = [_is_turn(one) and _is_named(one.found, asked) for one in matches]
    anyone, result = any(named), []
    for match, is_named in zip(matches, named, strict=True):
        factor = min(max(match.row.words, 1), _LONG) ** _LENGTH
        # A memory that nobody said must not lose to the turns for that.
        if is_named or (anyone and not _is_turn(match)):
            factor *= _BY_WHOM_WAS_NAMED
        if not match.found.memory.text.rstrip().endswith(_QUESTION_MARKS):
            factor *= _TELLS
        if match.before and any(mark in match.before.memory.text for mark in _QUESTION_MARKS):
            factor *= _ANSWERS
        if match.row.slot % SLOTS == 0:
            factor *= _OPENS
        result.append(match._replace(score=floor + (match.score - floor) * factor))
    return sorted(result, key=lambda match: -match.score)


def _is_turn(match: Match) -> bool:
    return match.row.conversation is not None


def _is_named(found: Found, asked: set[str]) -> bool:
    """In a transcript a turn begins with its speaker, of whose names a query may give just one."""
    label = _LABEL.match(found.memory.text)
    if label and not asked.isdisjoint(words.split(label[1])):
        return True
    names = (words.split(author) for author in _authors(found))
    return any(name and asked.issuperset(name) for name in names)


def _authors(found: Found) -> Iterator[str]:
    for about in (found.memory.metadata, *found.native.values()):
        if isinstance(about, Mapping) and isinstance(author := about.get("author"), str):
            yield author
    if found.memory.metadata.get("role") == "user":
        yield "user"  # as ADK calls that author

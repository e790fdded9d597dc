"""A reranker reads the best matches of a search again, and improves their order.

`Ledger(rerank=...)` takes a function, sync or async, from a query and a list of texts to a score
for each, where higher is better. It works with or without an embedder, and serves every search but
that of a LangGraph store with `index=`.

- It is called once for each search, with the best 50 matches, whole. Any others stay behind them. A
  text begins with its date if it has one, as in "8 May 2023. ".
- It sees only memories that the search could return, and nothing that is withheld. It is called
  outside any transaction, and from async code a sync one gets a thread.
- Its scores do not replace the first ranking. Both are standardized, and a match gets 1.5 times its
  first score, plus its own new one, plus the best new one of its conversation. A turn's own moves
  halfway up to that of the turn before it.
- If it raises, or does not give one finite number for each text, a warning is logged and the first
  ranking stands.
"""

import functools
import inspect
import math
import statistics
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from outlive.base.flow import Flow, call
from outlive.base.names import printable
from outlive.db.database import Database
from outlive.errors import OutliveError, UsageError
from outlive.memory.english import MONTHS
from outlive.runs import failures

if TYPE_CHECKING:
    from outlive.memory.cues import Match

RerankLike: TypeAlias = Callable[[str, list[str]], Any]

DEPTH = 50
# The first ranking knows what the reranker is not shown: who spoke, and the turns around.
_FIRST_RANKING = 1.5


class RerankingFailed(OutliveError):
    """The reranker raised, or did not return one finite number for each text."""


class Reranker:
    def __init__(self, rerank: RerankLike) -> None:
        if not callable(rerank) or isinstance(rerank, type):
            raise UsageError(
                "rerank must be a function from a query and a list of texts to a score for each, "
                f"such as LocalReranker(), not {repr(rerank)[:100]}."
            )
        self._rerank = rerank

    def reorder(self, query: str, matches: Sequence["Match"]) -> Flow[list["Match"]]:
        """Takes and gives the best first. Those past `DEPTH` stay behind, with their scores."""
        # One without words is there for its neighbours' sake: a notice, or an unindexed item.
        judged = [match for match in matches[:DEPTH] if match.row.words]
        if len(judged) < 2:
            return list(matches)
        given = yield from self._scores(printable(query), [_passage(match) for match in judged])
        first = _standardized([match.score for match in judged])
        second = _in_context(judged, _standardized(given))
        joint = [_FIRST_RANKING * a + b for a, b in zip(first, second, strict=True)]
        rest = [one for n, one in enumerate(matches) if n >= DEPTH or not one.row.words]
        least, floor = min(joint), max(match.score for match in (judged[-1], *rest))
        scored = (m._replace(score=floor + (s - least)) for m, s in zip(judged, joint, strict=True))
        return [*sorted(scored, key=lambda match: -match.score), *rest]

    def _scores(self, query: str, texts: list[str]) -> Flow[list[float]]:
        count = len(texts)
        try:
            scores = yield from call(functools.partial(self._ask, query, texts))
        except Exception as error:
            raise RerankingFailed(f"The reranker failed: {failures.describe(error)}.") from error
        if len(scores) != count:
            raise RerankingFailed(f"The reranker gave {len(scores)} scores for {count} texts.")
        if not all(map(math.isfinite, scores)):
            raise RerankingFailed("The reranker gave a score that is not a finite number.")
        return list(scores)

    def _ask(self, query: str, texts: list[str]) -> Any:
        """A generator does its work as it is read, so that too happens here, off the loop."""

        async def awaited() -> list[float]:
            return _numbers(await answer)

        answer = self._rerank(query, texts)
        return awaited() if inspect.isawaitable(answer) else _numbers(answer)


def _numbers(answer: Any) -> list[float]:
    if isinstance(answer, str | Mapping | None):
        raise TypeError(f"it must return a list of numbers, not {type(answer).__name__}")
    return [float(score) for score in answer]


def _passage(match: "Match") -> str:
    memory = match.found.memory
    when = memory.happened_at
    date = f"{when.day} {MONTHS[when.month - 1].title()} {when.year}. " if when else ""
    return printable(date + memory.text)


def _in_context(matches: Sequence["Match"], scores: Sequence[float]) -> list[float]:
    """Each score plus the best of its conversation. An answer gains from a question that fits."""
    from outlive.memory.tables import SLOTS  # a tenth of `import outlive`, if at the top

    own = {(m.row.shelf, m.row.slot): score for m, score in zip(matches, scores, strict=True)}
    best = {
        (shelf, slot // SLOTS): own[shelf, slot] for shelf, slot in sorted(own, key=own.__getitem__)
    }
    return [
        max(score, (score + own.get((shelf, slot - 1), score)) / 2) + best[shelf, slot // SLOTS]
        for (shelf, slot), score in own.items()
    ]


def _standardized(scores: Sequence[float]) -> list[float]:
    mean, spread = statistics.mean(scores), statistics.pstdev(scores) or 1
    return [score / spread - mean / spread for score in scores]


of_database: weakref.WeakKeyDictionary[Database, Reranker] = weakref.WeakKeyDictionary()
"""What `Ledger(rerank=...)` was given."""

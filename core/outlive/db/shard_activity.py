"""Telling workers which shards are being written to, so that they need not poll them all.

The first shard has a row for each, with a time until which it counts as stirred. A writer moves
that on before it writes, in a transaction of its own, and at most every other second. It is only a
hint: workers also go round all shards, slowly.

A worker polls those rows, and looks into the shards that are stirred or have something due, and
into one other at each poll in case an update was lost. So an idle one costs about as much on many
shards as on one. The workers' own entries are in the first shard too, so every process needs it.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from outlive.db.query import IN_SCHEMA, POSTGRES_CLOCK
from outlive.errors import DatabaseError

SPAN = 3.0
_MARGIN = 1.0

STIR = (
    f"UPDATE {IN_SCHEMA}outlive_shards SET stirred_until = {POSTGRES_CLOCK} + {SPAN} "
    "WHERE number = %(number)s"
)


class ShardActivity:
    def __init__(self, stir: Callable[[int], object]) -> None:
        self._stir = stir
        self._until: dict[int, float] = {}

    @contextlib.contextmanager
    def writing(self, shard: int) -> Iterator[None]:
        self._cover(shard, _MARGIN)
        yield
        self._cover(shard, 0)  # if the write took long

    def _cover(self, shard: int, ahead: float) -> None:
        if (now := time.monotonic()) + ahead > self._until.get(shard, -math.inf):
            with contextlib.suppress(DatabaseError):
                self._stir(shard)
                self._until[shard] = now + SPAN

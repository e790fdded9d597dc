"""An embedder lets `recall` find memories by their meaning, even if no word matches.

`Ledger(embed=...)` takes a function, sync or async, from a list of texts to a list of vectors, or a
LangChain embeddings object. Recall then ranks by the mean of the standardized keyword and
similarity scores.

- A memory is committed before it is embedded. If the embedder fails, a warning is logged and
  keywords still find the memory.
- An embedder is recognized by its vector for one fixed sentence, so the vectors of different models
  are never compared. After a change of model, recall logs a warning until `reindex` has run.
- Every vector of the user is compared, exactly: there is no approximate index. On PostgreSQL, run
  `CREATE EXTENSION vector` at any time and pgvector does that in the server. Encrypted vectors are
  always fetched and compared in the process.
"""

import functools
import math
import struct
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from outlive.base.flow import Flow, call
from outlive.base.names import digest, printable
from outlive.db import Store, Tx
from outlive.db.database import Database
from outlive.errors import UsageError
from outlive.memory.model import EmbeddingFailed
from outlive.runs import failures

Vector: TypeAlias = list[float]

# A function's name says nothing of the model behind it. What it makes of this sentence does.
_PROBE = "A quick brown fox likes green tea, books 2 flights to Zürich, and jumps over my lazy dog."
_SAME = 0.1  # hosted models vary a little from call to call; other models lie about 1.4 apart
_BATCH = 64


class Embeddings(Protocol):
    """LangChain's interface."""

    def embed_documents(self, texts: list[str], /) -> Any: ...

    def embed_query(self, text: str, /) -> Any: ...


EmbedLike: TypeAlias = Embeddings | Callable[[list[str]], Any]


@dataclass(slots=True)
class _Method:
    """A call of LangChain's method, or from async code, of its async twin."""

    owner: Any
    name: str
    argument: Any

    def run(self) -> Any:
        return getattr(self.owner, self.name)(self.argument)

    def arun(self) -> Awaitable[Any]:
        twin: Callable[[Any], Awaitable[Any]] = getattr(self.owner, f"a{self.name}")
        return twin(self.argument)


def pack(vector: Vector) -> bytes:
    return struct.pack(f"<{len(vector)}f", *vector)


def _unit(given: Any) -> Vector:
    vector = [float(x) for x in given]
    length = math.hypot(*vector)
    if not vector or not math.isfinite(length):
        raise ValueError("a vector is empty or not finite")
    # PostgreSQL refuses a number too small for its 32-bit floats, where SQLite would round it.
    return [x / length if abs(x) > 1e-30 * length else 0.0 for x in vector]


class Embedder:
    """Its vectors have length 1, and all the same number of dimensions."""

    def __init__(self, embed: EmbedLike, dims: int | None = None) -> None:
        if not callable(embed) and not hasattr(embed, "embed_documents"):
            raise UsageError(
                "embed must be a function from a list of texts to a list of vectors, or a "
                f"LangChain embeddings object, not {type(embed).__name__}."
            )
        self._embed: Any = embed
        self._dims = dims
        self._ids: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.warned = False

    def identify(self, store: Store) -> Flow[int]:
        """The number under which this model's vectors are stored."""
        backend = store.database.backend  # a ledger under test reaches another database
        if backend not in self._ids:
            (probe,) = yield from self.documents([_PROBE])
            self._dims = len(probe)
            # One numbering for all shards, whose vectors a move may bring together.
            first, enrol = Store(store.database, pinned=0), functools.partial(_enrol, probe)
            self._ids[backend] = yield from first.write(enrol, fenced=False)
        return self._ids[backend]

    def documents(self, texts: Sequence[str]) -> Flow[list[Vector]]:
        vectors = []
        for start in range(0, len(texts), _BATCH):
            some = [printable(text) for text in texts[start : start + _BATCH]]
            vectors += yield from self._checked(self._ask("embed_documents", some), len(some))
        return vectors

    def query(self, text: str) -> Flow[Vector]:
        def one() -> Flow[list[Any]]:
            return [(yield from self._ask("embed_query", printable(text)))]

        if not hasattr(self._embed, "embed_query"):
            return (yield from self.documents([text]))[0]
        return (yield from self._checked(one(), 1))[0]

    def _ask(self, method: str, argument: Any) -> Flow[Any]:
        if hasattr(self._embed, f"a{method}"):
            return (yield _Method(self._embed, method, argument))
        fn = getattr(self._embed, method, self._embed)
        return (yield from call(functools.partial(fn, argument)))

    def _checked(self, asking: Flow[Any], count: int) -> Flow[list[Vector]]:
        try:
            vectors = [_unit(vector) for vector in (yield from asking)]
        except Exception as error:
            raise EmbeddingFailed(f"The embedder failed: {failures.describe(error)}.") from error
        if len(vectors) != count:
            raise EmbeddingFailed(f"The embedder gave {len(vectors)} vectors for {count} texts.")
        for vector in vectors:
            if self._dims not in (None, len(vector)):
                raise EmbeddingFailed(
                    f"The embedder gave a vector of {len(vector)} dimensions, not {self._dims}."
                )
        return vectors


def _enrol(probe: Vector, tx: Tx) -> int:
    from outlive.memory.tables import embedders  # a tenth of `import outlive`, if at the top

    tx.lock(digest("embedders"))
    known = sorted(tx.find(embedders))
    for number, stored in known:
        other = struct.unpack(f"<{len(stored) // 4}f", stored)
        if len(other) == len(probe) and math.dist(other, probe) < _SAME:
            return int(number)
    tx.insert(embedders, id=len(known) + 1, probe=pack(probe))
    return len(known) + 1


of_database: weakref.WeakKeyDictionary[Database, Embedder] = weakref.WeakKeyDictionary()
"""What `Ledger(embed=...)` was given. A run has its ledger's database, but not the ledger."""

"""Memory as adapters and `ledger.memory` use it: by shelf, with nothing taken for granted."""

import contextlib
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam

from outlive.base.flow import Flow
from outlive.base.names import check_name, digest, printable
from outlive.db import Query, Row, Store, Tx, marking
from outlive.db.keys import Key
from outlive.errors import DatabaseError
from outlive.kernel import citations
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.current import current_caller
from outlive.memory import (
    conversations,
    corrections,
    cues,
    embedding,
    once,
    ranking,
    reading,
    reranking,
    vectors,
    withholding,
    words,
)
from outlive.memory.cues import Match
from outlive.memory.drafts import Draft, Stamp, found_in
from outlive.memory.embedding import Embedder, Vector
from outlive.memory.model import MAX_SPACE, EmbeddingFailed, Found, Memory, Shelf, Shelves
from outlive.memory.tables import memories, shelves
from outlive.memory.writing import Source, Writer, alias_key

log = logging.getLogger("outlive.memory")

_SLIDE = Query(
    memories.update()
    .where(memories.c.key == bindparam("which"), memories.c.slides_by.is_not(None))
    .where(memories.c.expires_at > bindparam("now"))
    .values(expires_at=bindparam("now") + memories.c.slides_by)
)


class Change(NamedTuple):
    shelf: Shelf
    key: bytes
    draft: Draft | None
    """None forgets the memory."""

    @classmethod
    def put(cls, shelf: Shelf, draft: Draft) -> "Change":
        return cls(shelf, shelf.key_of(draft.name), draft)


def _fingerprint(changes: Sequence[Change], *, whole: bool) -> bytes:
    """Unless `whole`, a memory without a ref is known by its text: a replay's clock may differ."""
    hashed = hashlib.blake2b(digest_size=20)
    for shelf, key, draft in changes:
        if draft is None:
            hashed.update(digest("forget", key.hex()))
        elif draft.ref is None and not whole:
            hashed.update(digest("text", *shelf, draft.text))
        else:
            made_up = b"" if draft.ref is not None else draft.name.encode()
            content = hashlib.blake2b(draft.encoded.replace(made_up, b"", 1)).hexdigest()
            hashed.update(digest("put", *shelf, content, repr(draft.lifetime)))
    return hashed.digest()


def _source(thread: str | None) -> Source:
    caller = current_caller()
    return Source(caller.id, thread or caller.thread) if caller else Source(None, thread)


class Library:
    def __init__(self, store: Store, embedder: Embedder | None = None) -> None:
        self.store = store
        self.embedder = embedder or embedding.of_database.get(store.database)
        self._reranker = reranking.of_database.get(store.database)

    def shelf(self, space: str, user: str | None) -> Shelf:
        check_name(space, "space", limit=MAX_SPACE)
        return Shelf(self.store.tenant, space, None if user is None else check_name(user, "user"))

    def _attempt(self) -> Attempt | None:
        attempt = current_attempt()
        return attempt if attempt and self.store.can_join(attempt.store) else None

    def _run(self) -> Row | None:
        attempt = self._attempt()
        return attempt and attempt.row

    def recalled(self, found: Iterable[Memory]) -> Flow[None]:
        """A run that reads a memory has drawn on what that drew on."""
        if (attempt := self._attempt()) is not None:
            yield from citations.link(attempt, (memory.run_id for memory in found))

    # Writing

    def write(
        self,
        changes: Sequence[Change],
        *,
        key: str | None = None,
        thread: str | None = None,
        then: Callable[[Tx, bool], None] = lambda *_: None,
    ) -> Flow[list[Stamp | None]]:
        """Make all the changes or none. A memory that was not there to forget gives None.

        `then` joins the transaction, and is told whether anything has changed.
        """
        if not changes:
            return []
        store, first, source, run = self.store, changes[0].shelf, _source(thread), self._run()
        receipt: once.Receipt | None
        if key is not None:
            request = _fingerprint(changes, whole=True)
            receipt = once.Receipt(digest("batch", *first, key), first, None, request)
        else:
            named = all(c.draft is None or c.draft.ref is not None for c in changes)
            about = functools.partial(_fingerprint, changes, whole=False)
            receipt = once.in_run(first, about, idempotent=named)
        keys: dict[Shelf, list[bytes]] = {}
        for change in changes:
            keys.setdefault(change.shelf, []).append(change.key)

        def make(writer: Writer, key: bytes, draft: Draft | None) -> list[Any] | None:
            if draft is not None:
                return list(writer.put(store, key, draft, source))
            row = writer.row(key)
            return list(Stamp.of(row)) if writer.forget(row) else None

        def write(tx: Tx) -> Any:
            with withholding.heeding(tx, store, run), contextlib.ExitStack() as stack:
                in_order = sorted(keys, key=lambda shelf: shelf.key)  # or two batches deadlock
                writers = {s: stack.enter_context(Writer(tx, s)) for s in in_order}

                def make_all() -> list[list[Any] | None]:
                    for shelf, writer in writers.items():
                        writer.load(keys[shelf])
                    made = [make(writers[c.shelf], c.key, c.draft) for c in changes]
                    then(tx, any(made))
                    return made

                return once.once(tx, store, receipt, make_all)

        stamps = [None if one is None else Stamp(*one) for one in (yield from store.write(write))]
        pairs = zip(changes, stamps, strict=True)
        yield from self._embed([bytes.fromhex(s.id) for c, s in pairs if s and c.draft])
        return stamps

    def take_in(
        self,
        shelf: Shelf,
        conversation: conversations.Conversation,
        *,
        runs_of: str | None = None,
        receipt: once.Receipt | None = None,
    ) -> Flow[None]:
        """Store a conversation's turns. It may be taken in again as it grows.

        `runs_of` is the thread of its runs. Outside those, new turns of the agent count as memories
        of the last that drew on a citation, so that a revocation reaches them. A `receipt` only
        notes that it was done.
        """
        source = _source(conversation.thread and printable(conversation.thread))
        current = self._run()

        def write(tx: Tx) -> None:
            run = withholding.last_citing(tx, shelf, runs_of)
            run = current if run is None or (current and current.turn == run.turn) else run
            by = source._replace(run_id=run.id) if run else source
            with withholding.heeding(tx, self.store, run):
                conversation.check(tx)
                with Writer(tx, shelf) as writer:
                    conversations.take_in(writer, self.store, conversation, by, source)
                    once.once(tx, self.store, receipt, lambda: None)

        yield from self.store.write(write)
        yield from self._embed(conversation.keys(shelf))

    def correct(self, shelf: Shelf, name: str, text: str, thread: str | None) -> Flow[str | None]:
        """See `corrections.correct`. A replay gets the first answer, also if that was None."""
        store, source, run = self.store, _source(thread), self._run()
        receipt = once.in_run(shelf, lambda: digest("correct", name, text), idempotent=False)

        def write(tx: Tx) -> Any:
            with withholding.heeding(tx, store, run), Writer(tx, shelf) as writer:
                change = functools.partial(corrections.correct, writer, store, name, text, source)
                return once.once(tx, store, receipt, change)

        id: str | None = yield from store.write(write)
        yield from self._embed([bytes.fromhex(id)] if id and text else [])
        return id

    def forget_named(self, shelf: Shelf, name: str) -> Flow[None]:
        """Forget the memories that have this name or alias."""
        alias = alias_key(shelf, name)
        rows = yield from self.store.read(lambda tx: tx.find(memories, alias=alias), single=True)
        keys = sorted({shelf.key_of(name), *(row.key for row in rows)})
        yield from self.write([Change(shelf, key, None) for key in keys])

    def slide(self, read: Sequence[Found]) -> Flow[None]:
        """Start anew the lifetimes that reading extends."""
        keys = sorted({bytes.fromhex(found.memory.id) for found in read if found.sliding})
        if keys:
            yield from self.store.write(
                lambda tx: tx.many(_SLIDE, ({"which": key, "now": tx.now} for key in keys))
            )

    def _embed(self, keys: Sequence[bytes]) -> Flow[None]:
        """After the commit, so that no embedder can lose a memory or hold up other writers."""
        if self.embedder is None:
            return
        try:
            for start in range(0, len(keys), 256):
                yield from vectors.embed(self.store, self.embedder, keys[start : start + 256])
        except (EmbeddingFailed, DatabaseError) as error:
            log.warning("%s The memories are stored; reindex() will embed them.", error)

    # Reading

    def get(self, shelf: Shelf, key: bytes) -> Flow[Found | None]:
        store = self.store
        found = yield from store.read(lambda tx: reading.get(tx, store, shelf, key), single=True)
        yield from self.recalled([found.memory] if found else [])
        return found

    def shelves(self, which: Shelves) -> Flow[list[Shelf]]:
        tenant = self.store.tenant
        rows = yield from self.store.read(lambda tx: _rows(tx, tenant, which), single=True)
        return [reading.shelf_of(row) for row in rows]

    def search(
        self,
        where: Shelf | Shelves,
        query: str,
        *,
        limit: int,
        offset: int = 0,
        keep: Callable[[Found], bool] | None = None,
        pad: bool = False,
        cosine: bool = False,
        damaged: bool = False,
    ) -> Flow[list[Found]]:
        """The memories that `keep` accepts, best first.

        Args:
            pad: Those that do not match follow, the last changed first.
            cosine: Score by similarity alone, provided that no match lacks its vector.
            damaged: Include those, of which a framework or a model could make nothing.
        """
        store, tenant, end = self.store, self.store.tenant, offset + limit
        terms = words.query_terms(query)
        meaning = yield from self._meaning(query)
        reranker = None if cosine else self._reranker

        def wanted(found: Found) -> bool:
            return (damaged or not found.memory.damaged) and (keep is None or keep(found))

        def read(tx: Tx) -> tuple[list[Match], list[Found]]:
            keys, rows = marking.index_keys(tx), _rows(tx, tenant, where)
            on = {row.id: reading.shelf_of(row) for row in rows}
            scores = self._scores(tx, rows, terms, meaning, cosine, keys().reading)
            has_cues = not cosine and any(row.has_turns for row in rows)
            # How many are reordered does not depend on the limit, or pages would overlap.
            depth = (cues.DEPTH if has_cues else 0) + (reranking.DEPTH if reranker else 0)

            def opened(row: Row) -> Found | None:
                found = found_in(store, on[row.shelf], row)
                return found if wanted(found) else None

            ranked = ranking.best_first(tx, scores, max(end, depth))
            kept = (Match(row, found, score) for row, score in ranked if (found := opened(row)))
            matches = list(itertools.islice(kept, max(end, depth)))
            if has_cues and matches:
                best = cues.in_context(tx, matches[:depth], opened)
                matches[:depth] = cues.weighed(best, query, min(0, *scores.values()))
            latest = reading.latest_first(tx, list(on), end) if pad else ()
            others = (opened(row) for row in latest if (row.shelf, row.slot) not in scores)
            return matches, list(itertools.islice(filter(None, others), max(0, end - len(matches))))

        matches, padding = yield from store.read(read)
        try:
            matches = (yield from reranker.reorder(query, matches)) if reranker else matches
        except reranking.RerankingFailed as error:
            log.warning("%s Ranking without it.", error)
        best = [*(match.scored() for match in matches[:end]), *padding][offset:end]
        yield from self.recalled(found.memory for found in best)
        return best

    def _meaning(self, query: str) -> Flow[tuple[int, Vector] | None]:
        if self.embedder is None or not query.strip():
            return None
        try:
            number = yield from self.embedder.identify(self.store)
            return number, (yield from self.embedder.query(query))
        except EmbeddingFailed as error:
            log.warning("%s Searching by keywords alone.", error)
            return None

    def _scores(
        self,
        tx: Tx,
        on: Sequence[Row],
        terms: list[int],
        meaning: tuple[int, Vector] | None,
        cosine: bool,
        keys: Sequence[Key],
    ) -> ranking.Scores:
        keywords = ranking.by_keywords(tx, on, terms, keys)
        if meaning is None or self.embedder is None:
            return keywords
        similarity = vectors.similarity(tx, self.store, on, *meaning, encrypted=bool(keys))
        size = sum(shelf.size for shelf in on)
        if len(similarity) < size and not self.embedder.warned:
            self.embedder.warned = True
            log.warning(
                "Some memories have no vector from this embedder: it has changed, or it failed. "
                "They are found by keywords alone until you call reindex()."
            )
        if cosine and (len(similarity) >= size or keywords.keys() <= similarity.keys()):
            return similarity
        return ranking.joined(keywords, similarity, size)


def _rows(tx: Tx, tenant: str, where: Shelf | Shelves) -> list[Row]:
    if isinstance(where, Shelf):
        return tx.find(shelves, key=where.key)
    rows = reading.shelves_in_use(tx, tenant, where.user, where.space_start)
    return [row for row in rows if where.test(reading.shelf_of(row))]

"""What an attempt says: to those who read its events, and to its thread's log of citations."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from sqlalchemy import bindparam, select

from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.citations import log
from outlive.citations.log import Mark, Path
from outlive.citations.withholding import Withholding
from outlive.db import Query, Row, Store, Tx
from outlive.history.messages import Items, Message
from outlive.runs.tables import runs
from outlive.streams import entry_events
from outlive.streams.live_text import Draft
from outlive.streams.tables import drafts

T = TypeVar("T")

_STATE = Query(
    select(runs.c.watched, log.HAS_ENTRIES, log.HAS_REVOKED).where(runs.c.key == bindparam("run"))
)


@dataclass(frozen=True)
class Said:
    """For `said=`, so that it is committed with its record."""

    messages: Sequence[Message] = ()
    """Those of one reply, or the results of calls."""
    path: Path = ()
    speech: "Speech[Any] | None" = None
    """The request that a reply answers. Without one, readers get it but it is not logged."""
    retracts: str | None = None
    """The key of a recorded reply that readers are to discard."""


class Speech(Generic[T]):
    """One request to a model. Leaving its `with` block takes back any text that was not kept."""

    def __init__(self, request: list[T], path: Path, draft: Draft, *, shown: bool, live: bool):
        self.request = request
        """What to send: the items that were given, less what is withheld."""
        self.is_live = shown and live
        """Someone wants its text as it is produced. Stream it if the model can, and `add` that."""
        self.path, self.draft, self.is_shown = path, draft, shown
        self.is_kept = False
        self.seen = 0
        self.follows_revoked = False
        """This run has read something that is now revoked, which its code may pass on."""
        self.asked: str | None = None

    def add(self, text: str) -> None:
        """A piece of the reply's text. It returns at once, in any thread."""
        if self.is_live:
            self.draft.add(text)

    def said(self, reply: Sequence[Message]) -> Said:
        return Said(reply, self.path, self)

    def end(self) -> None:
        if not self.is_kept:
            self.draft.give_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class Voice:
    def __init__(self, store: Store, run: Row, journal: Sequence[Row]) -> None:
        self._store, self._run, self._journal = store, run, journal
        self.live: bool | None = None
        """The agent's setting."""
        self.was_live = False
        """Whether it may have written text as that came."""
        self._numbers = itertools.count(1)
        self._has_citations = False
        self._cited: set[Path] = set()

    @functools.cached_property
    def _heard(self) -> "_Heard":
        heard = _Heard()
        for entry in self._journal:
            if entry.said is not None:
                heard.track(saying := entry_events.unpack(self._store, entry))
                ids = (id for id, *_ in saying.get("calls", ()))
                heard.earlier.add((saying.get("text", ""), *ids))
        return heard

    @property
    def unanswered(self) -> dict[str, str]:
        """The calls that readers have heard of and have no result for: by id, the tool's name."""
        return self._heard.unanswered

    def has_said(self, text: str) -> bool:
        """Whether readers have had this text, in any attempt, whole or as part of a longer one."""
        return "".join(text.split()) in "".join("".join(self._heard.texts).split())

    def said_earlier(self, reply: Message) -> bool:
        """Whether an earlier attempt has given readers a reply with this text and these calls."""
        return (reply.text, *(call.id for call in reply.calls)) in self._heard.earlier

    def cites(self, path: Path) -> None:
        self._has_citations = True
        self._cited.update(path[: n + 1] for n in range(len(path)))

    def _next_id(self) -> str:
        return f"{self._run.attempt}.{next(self._numbers)}"

    def speech(
        self,
        request: Sequence[T],
        items: Items[T],
        path: Path,
        agent: str | None,
        *,
        shown: bool,
        streams: bool,
    ) -> Flow[Speech[T]]:
        store, run = self._store, self._run
        [(watched, has_citations, has_revoked)] = yield from store.read(
            lambda tx: tx.tuples(_STATE, run=run.key, turn=run.turn), single=True
        )
        if has_citations and not (self._has_citations or path) and items.can_read:
            has_citations = yield from self._log_holds_for(request, items)
        self._has_citations |= bool(has_citations)
        live = streams or (bool(watched) if self.live is None else self.live)
        self.was_live |= live
        draft = Draft(store, run, self._next_id(), agent)
        speech = Speech(list(request), path, draft, shown=shown and not path, live=live)
        if has_citations and items.can_read:
            said = (one for item in reversed(request) for one in reversed(items.read(item)))
            speech.asked = next((Mark.of(m.text).digest for m in said if m.role == "user"), None)
        if has_citations and has_revoked:
            entries = yield from store.read(lambda tx: log.read(tx, store, run.turn), single=True)
            withholding = Withholding(entries, path, run.id)
            speech.request, speech.seen = withholding.applied_to(request, items), withholding.seen
            speech.follows_revoked = run.id in log.revoked_runs(entries)
        return speech

    def _log_holds_for(self, request: Sequence[T], items: Items[T]) -> Flow[bool]:
        """That of a thread which was emptied is dropped, unless messages have been put back."""
        store, turn = self._store, self._run.turn
        if not (yield from store.read(lambda tx: log.is_cleared(tx, store, turn), single=True)):
            return True
        if any(one.role in ("assistant", "tool") for item in request for one in items.read(item)):
            return True
        yield from store.write(lambda tx: log.retire(tx, turn))
        return False

    def saying(self, said: Said, value: bytes) -> tuple[bytes | None, Callable[[Tx], None]]:
        """The entry's `said`, and what to do in its transaction, after its run's row is locked."""
        store, run, speech = self._store, self._run, said.speech
        saying = self._for_readers(said) if (speech.is_shown if speech else not said.path) else {}
        logged = list(self._for_log(said))
        has_draft = speech is not None and bool(speech.draft.close())
        heard = self._heard

        def committed() -> None:
            heard.track(saying)
            if speech is not None:
                speech.is_kept = True

        def write(tx: Tx) -> None:
            if speech is not None and has_draft:
                tx.delete(drafts, run=run.key, draft=speech.draft.id)
            for about, seen in logged:
                log.add(tx, store, run, about, seen=seen)
            tx.once_committed.append(committed)

        return entry_events.pack(store, saying, value) if saying else None, write

    def _for_readers(self, said: Said) -> dict[str, Any]:
        reply = [message for message in said.messages if message.role == "assistant"]
        draft, text = said.speech and said.speech.draft, "".join(one.text for one in reply)
        # Not those of calls that code has made. A call has one result: the first that is recorded.
        results = (one for one in said.messages if one.call_id in self.unanswered)
        saying: dict[str, Any] = {
            "text": text,
            "calls": [[call.id, call.name, call.args] for one in reply for call in one.calls],
            "results": [[m.call_id, self.unanswered[m.call_id or ""], m.text] for m in results],
            "retracts": said.retracts and digest(said.retracts).hex(),
            "unlogged": bool(reply) and said.speech is None,
        }
        if draft and not text.startswith(draft.close()):  # the pieces were not what it came to say
            saying["instead"] = draft.id
        if text or saying["calls"]:
            saying["id"] = draft.id if draft and "instead" not in saying else self._next_id()
            saying["agent"] = next((m.agent for m in reply if m.agent), draft and draft.agent)
        return {name: value for name, value in saying.items() if value}

    def _for_log(self, said: Said) -> list[tuple[dict[str, Any], int | None]]:
        def marks(*messages: Message) -> list[list[Any]]:
            return [list(Mark.of(one.text)) for one in messages if one.text.strip()]

        if said.speech is not None and self._has_citations:
            calls = [call.id for one in said.messages for call in one.calls]
            about = {"marks": marks(*said.messages), "calls": calls, "asked": said.speech.asked}
            return [({"path": list(said.path), **about}, said.speech.seen)]
        paths = ((one, (*said.path, one.call_id)) for one in said.messages if one.call_id)
        return [({"path": list(p), "marks": marks(m)}, None) for m, p in paths if p in self._cited]


class _Heard:
    def __init__(self) -> None:
        self.unanswered: dict[str, str] = {}
        self.texts: list[str] = []
        self.earlier: set[tuple[str, ...]] = set()

    def track(self, saying: dict[str, Any]) -> None:
        self.texts.append(saying.get("text", ""))
        self.unanswered.update((id, name) for id, name, _ in saying.get("calls", ()))
        for id, *_ in saying.get("results", ()):
            self.unanswered.pop(id, None)

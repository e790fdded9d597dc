"""Which of a list of messages give way to a notice.

No framework says which run a message came from, and code may trim or rewrite history on its way to
a model. So messages are paired with the log's entries by their texts and their calls' ids, from the
end: an id or a text that repeats then meets its own entry, and what is left over is older. If some
of an id's calls are missing, nobody can say which, and the others are withheld if any is revoked.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from outlive.base.flow import Flow
from outlive.citations.log import QUOTABLE, Entry, Mark, Path, read_if_revoked, state
from outlive.db import Store
from outlive.errors import UsageError
from outlive.history.messages import Items, Message
from outlive.history.threads import alias_of
from outlive.runs.tables import turn_key, turns

T = TypeVar("T")

RESULT = "[Withheld: the user no longer has access to this result. The call may have taken effect.]"
REPLY = "[Withheld: this drew on something to which the user no longer has access.]"


@dataclass
class _Call:
    entry: Entry
    """Its reply, or its citation if the reply is older than the log."""
    result_is_revoked: bool = False


def _is_tainted(entry: Entry) -> bool:
    return entry.is_reply and entry.is_revoked


def notice_for(message: Message) -> Message:
    """A call keeps its id and its name, so the history stays valid, and tells what was done."""
    calls = tuple(call.model_copy(update={"args": {}}) for call in message.calls)
    text = RESULT if message.role == "tool" else REPLY if message.text or not calls else ""
    changes = {"text": text, "calls": calls, "attachments": (), "withheld": True}
    return message.model_copy(update=changes)


def _asked_by_the_user(entries: Sequence[Entry]) -> Iterator[str | None]:
    """Not what a run was itself told, and then handed to its next agent as a user's message."""
    told: set[tuple[str, str | None]] = set()
    for entry in entries:
        if not entry.path and (entry.row.run_id, entry.asked) not in told:
            yield entry.asked
        told.update((entry.row.run_id, mark.digest) for mark in entry.marks)


class Withholding:
    """For the thread's own messages, or those of the agent at `path` in run `run_id`."""

    def __init__(self, entries: Sequence[Entry], path: Path = (), run_id: str = "") -> None:
        self._entries, self._path, self._run_id = entries, path, run_id
        self._own = [
            entry
            for entry in entries
            if entry.path[: len(path)] == path and (not path or entry.row.run_id == run_id)
        ]
        marks = {mark for entry in entries if entry.is_revoked for mark in entry.marks}
        self._revoked = {mark.digest for mark in marks}
        # What the user has said, or a tool has read again since, is theirs to see.
        allowed = set(_asked_by_the_user(entries))
        allowed.update(m.digest for entry in entries if not entry.is_revoked for m in entry.marks)
        quotable = (m for m in marks if m.length >= QUOTABLE and m.digest not in allowed)
        self._quotable: dict[str, list[Mark]] = defaultdict(list)
        """By how they start, the longest first."""
        for mark in sorted(quotable, key=lambda mark: -mark.length):
            self._quotable[mark.start].append(mark)

    @property
    def seen(self) -> int:
        """The latest revocation that it heeds."""
        return max((entry.row.revocation or 0 for entry in self._entries), default=0)

    def applied(self, messages: Sequence[Message]) -> list[Message]:
        """The messages, one for one."""
        replies = [entry for entry in self._own if entry.is_reply]
        clean_turns = {entry.asked for entry in replies if not entry.is_revoked}
        clean_turns -= {entry.asked for entry in replies if entry.is_revoked}
        verdicts = [verdict for verdict, _ in self._paired(messages)][::-1]
        result, follows, is_clean = [], False, False
        for message, verdict in zip(messages, verdicts, strict=True):
            if message.role == "user":
                is_clean = Mark.of(message.text).digest in clean_turns
            elif verdict is None and message.role == "assistant":
                # Code has written it or changed it, and may have had anything that went before.
                verdict = (follows and not is_clean) or Mark.of(
                    message.text
                ).digest in self._revoked
            follows |= bool(verdict)
            result.append(notice_for(message) if verdict else self._without_quotes(message))
        return result

    def applied_to(self, request: Sequence[T], items: Items[T]) -> list[T]:
        if not items.can_read:
            raise UsageError(
                "Access to something in this thread was revoked, and this adapter cannot withhold "
                "it: its Items have no read(). Nothing was sent to the model."
            )
        before = [list(items.read(item)) for item in request]
        after = iter(self.applied([message for some in before for message in some]))
        pairs = enumerate((some, [next(after) for _ in some]) for some in before)
        return items.rewritten(request, {n: new for n, (old, new) in pairs if new != old})

    def before(self, messages: Sequence[Message], count: int) -> list[Entry]:
        """The entries that a thread with only the first `count` of these messages has."""
        dropped = zip(range(len(messages) - count), self._paired(messages), strict=False)
        first = min((e.row.seq for _, (_, entries) in dropped for e in entries), default=None)
        # An older entry that was paired by chance must not take a kept result's citation with it.
        kept = list(self._paired(messages))[len(messages) - count :]
        last = max((entry.row.seq for _, entries in kept for entry in entries), default=0)
        return [e for e in self._entries if first is None or e.row.seq < first or e.row.seq <= last]

    def _paired(self, messages: Sequence[Message]) -> Iterator[tuple[bool | None, list[Entry]]]:
        """For each message, the newest first: whether it is revoked, if the log says so."""
        texts, calls = self._stacks()
        counts = Counter(call.id for message in messages for call in message.calls)
        unsure = {id: stack for id, stack in calls.items() if counts[id] < len(stack)}
        unsure_results = {
            id for id, some in unsure.items() if any(c.result_is_revoked for c in some)
        }
        unsure_calls = {
            id for id, some in unsure.items() if any(_is_tainted(c.entry) for c in some)
        }
        is_last_turn = True

        def is_fresh(call: _Call) -> bool:
            """The model has to see what it has just done."""
            return is_last_turn and call.entry.row.run_id == self._run_id

        for message in reversed(messages):
            if message.role == "tool" and (stack := calls.get(message.call_id or "")):
                is_unsure = message.call_id in unsure_results and not is_fresh(stack[-1])
                yield stack[-1].result_is_revoked or is_unsure, []
            elif message.role == "assistant":
                own = {
                    call.id: calls[call.id].pop() for call in message.calls if calls.get(call.id)
                }
                is_unsure = any(id in unsure_calls and not is_fresh(c) for id, c in own.items())
                found = [call.entry for call in own.values()]
                if said := texts.get(Mark.of(message.text).digest):
                    found.append(said.pop())
                yield is_unsure or any(map(_is_tainted, found)) if found else None, found
            else:
                is_last_turn &= message.role != "user"
                yield None, []

    def _stacks(self) -> tuple[dict[str, list[Entry]], dict[str, list[_Call]]]:
        texts: dict[str, list[Entry]] = defaultdict(list)
        calls: dict[str, list[_Call]] = defaultdict(list)
        depth = len(self._path)
        for entry in self._own:
            if entry.is_reply and len(entry.path) == depth:
                for mark in entry.marks:
                    texts[mark.digest].append(entry)
                for id in entry.calls:
                    calls[id].append(_Call(entry))
            elif (entry.is_citation or entry.is_reply) and len(entry.path) > depth:
                stack = calls[entry.path[depth]]
                if not stack or stack[-1].entry.row.run_id != entry.row.run_id:
                    stack.append(_Call(entry))
                stack[-1].result_is_revoked |= entry.is_revoked
        return texts, calls

    def _without_quotes(self, message: Message) -> Message:
        """As in a summary, a handoff's digest or a prompt that code has put together."""
        text, quotable, end = message.text, self._quotable, 0
        parts: list[str] = []
        starts = range(len(text) if quotable and message.role != "assistant" else 0)
        for at in [at for at in starts if text[at : at + QUOTABLE] in quotable]:
            for mark in quotable[text[at : at + QUOTABLE]]:
                if at >= end and Mark.of(text[at : at + mark.length]) == mark:
                    parts += text[end:at], REPLY
                    end = at + mark.length
        if not parts:
            return message
        return message.model_copy(update={"text": "".join([*parts, text[end:]]), "withheld": True})


def withheld(store: Store, thread: str, history: Sequence[T], items: Items[T]) -> Flow[list[T]]:
    """A thread's history less what is withheld, for what reads it beside a request to a model."""
    turn = turn_key(store.tenant, thread)
    entries = yield from store.read(lambda tx: read_if_revoked(tx, store, turn))
    return Withholding(entries).applied_to(history, items) if entries else list(history)


def has_revoked(store: Store, thread: str) -> Flow[bool]:
    turn = turn_key(store.tenant, thread)
    return store.read(lambda tx: state(tx, turn)[1], single=True)


def thread_of_runs(store: Store, app: str, user: str, session: str) -> Flow[str]:
    """Where a session's citations are."""
    alias = alias_of(app, user, session)
    turn = yield from store.read(
        lambda tx: tx.get(turns, key=turn_key(store.tenant, alias)), single=True
    )
    return session if turn is None else alias

"""`ledger.threads`."""

import builtins
import contextlib
import functools

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, check_optional_name, new_id
from outlive.citations import log
from outlive.citations.withholding import Withholding
from outlive.db import Store, Tx
from outlive.db.damage import MALFORMED, whole
from outlive.db.once import Once, Token, is_repeat
from outlive.db.records import PAGE_SIZE, Page, moment, positive
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.errors import NotFound, OutliveError
from outlive.history.archives import Window, archive_of
from outlive.history.messages import Message
from outlive.kernel import once_writes
from outlive.retention import deleting
from outlive.retention.model import Removed
from outlive.runs.tables import contents, runs
from outlive.threads import forking, listing, lookup
from outlive.threads.lookup import Found
from outlive.threads.model import PREVIEW, Thread


class Threads:
    """List, read, fork and delete conversations, whichever framework has held them.

    These calls also work on threads that a framework's own runner has kept in Outlive's stores.
    Reading and forking import the thread's framework.

    With `user=`, the thread of another user is `NotFound`. Pass it wherever a thread's id comes
    from a client.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def list(
        self, *, user: str | None = None, limit: int = PAGE_SIZE, after: str | None = None
    ) -> Flow[Page[Thread]]:
        """Conversations, the last changed first. Those of jobs and children are left out."""
        store = self._scoped()
        check_optional_name(user, "user")

        def read(tx: Tx) -> Page[Found]:
            page = listing.page(tx, store.tenant, user, limit, after)
            named = (row for row in page if row.name)
            found = (
                lookup.find(tx, store.tenant, r.name, r.user_id or None, is_nobodys=not r.user_id)
                for r in named
            )
            return Page(found, page.cursor)

        found = yield from store.read(read)
        page: Page[Thread] = Page(cursor=found.cursor)
        for one in found:
            page.append((yield from _view(store, one)))
        return page

    @operation
    def get(self, thread: str, *, user: str | None = None) -> Flow[Thread]:
        """One thread by its id. Raises `NotFound`."""
        store = self._scoped()
        return (yield from _view(store, (yield from _find(store, thread, user))))

    @operation
    def messages(
        self,
        thread: str,
        *,
        user: str | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
        newest_first: bool = False,
    ) -> Flow[Page[Message]]:
        """A page of a thread's messages, with a notice in the place of each that is withheld.

        It has what the framework has stored: an open run's recorded replies, but not the input of a
        run that is still queued. In ADK and LangGraph, and once something is withheld, each page
        reads the whole thread, as a turn does.
        """
        store = self._scoped()
        window = Window(
            positive(limit, "limit") + 1, check_optional_name(after, "after"), newest_first
        )
        found = yield from _messages(store, (yield from _find(store, thread, user)), window)
        return Page(found[:limit], found[limit - 1].id if len(found) > limit else None)

    @operation
    def fork(
        self,
        thread: str,
        *,
        at: str | None = None,
        to: str | None = None,
        user: str | None = None,
        by: str | None = None,
    ) -> Flow[Thread]:
        """Copy the start of a thread into a new one, to edit a message or regenerate a reply.

        The fork has the earlier messages, and the framework's state as it was then. No run and no
        wait comes along, and the source stays as it is.

        A thread and all its forks share their intents: in an intent, `run.thread` and
        `current_run().thread` are the thread with which the line of forks began. So a regenerated
        reply that asks for the same refund gets the first one's result. An effect with no intent is
        a new action in each run. While one is unknown, its tool is refused in the whole line.

        Args:
            at: The id of the first message to leave out. By default all are copied. If the cut
                would part a tool call from its result, it moves back to before that call.
            to: The fork's id, by default a new one. One that is taken raises `ThreadExists`.
        """
        store, name = self._scoped(), new_id() if to is None else check_name(to, "to")
        at = check_optional_name(at, "at")
        try:
            source = yield from _find(store, thread, user)
            write = yield from forking.prepare(store, source, at, name, by)
        except NotFound as error:  # a replay has its fork, though the source has gone since
            write = functools.partial(_raise, error)

        def fork(tx: Tx, token: Token | None) -> str:
            if to is None or not is_repeat(token):
                write(tx)
            return name

        once = Once("thread forked", [store.tenant, thread, at, to, user], is_held=False)
        return (yield from self.get.flow((yield from once_writes.write(store, once, fork))))

    @operation
    def delete(
        self, thread: str, *, user: str | None = None, by: str | None = None
    ) -> Flow[Removed]:
        """Cancel a thread's open runs and remove it, in one transaction. Returns what went.

        It removes:

        - the thread's history, state, checkpoints and artifacts;
        - its runs' input, output, steps, plans, waits and live text, and their effects' arguments
          and results;
        - the same of their children, their undos and the handlers that were told of them, and the
          children's own threads.

        A tombstone stays for each run and effect, so that no run id or intent can be spent again,
        and an unknown effect stays listed. Forks, memories, usage totals, schedules, signals and
        state that belongs to the user or the app stay too. An effect whose result was given to an
        unfinished run of another thread stays whole, and goes with that thread.

        The id is then free for a new thread. Deleting through the framework's own call does the
        same.
        """
        store = self._scoped()
        decider = Decider(store, by)

        def delete(tx: Tx, token: Token | None) -> Removed:
            if is_repeat(token):
                return Removed()
            tx.purge()  # also if it is not found: an earlier call may have been killed
            found = lookup.find(tx, store.tenant, thread, user)
            with_runs = found.has_turn
            # A run may have begun its history before the thread's row was locked.
            removed = deleting.delete(tx, store.tenant, thread, found.rows, with_runs=with_runs)
            with contextlib.suppress(NotFound):
                late = lookup.find(tx, store.tenant, thread, user).rows
                deleting.delete(tx, store.tenant, thread, late, with_runs=False)
            decider.note_if_named(
                tx, Action.DELETE_THREAD, Subject(thread, user_key=found.user_key)
            )
            return removed

        # A replay would take with it what the run has put on the thread since.
        once = Once("thread deleted", [store.tenant, thread, user], is_held=False)
        return once_writes.write(store, once, delete)

    def _scoped(self) -> Store:
        return Store(self._store.database, self._store.tenant)


def _raise(error: Exception, _: Tx) -> None:
    raise error


def _find(store: Store, thread: str, user: str | None) -> Flow[Found]:
    return store.read(lambda tx: lookup.find(tx, store.tenant, thread, user))


def _messages(store: Store, found: Found, window: Window) -> Flow[builtins.list[Message]]:
    if (row := found.history) is None:
        return []
    archive, ref, turn = archive_of(row.framework), lookup.ref_of(row), found.turn
    page = yield from archive.page(store, ref, window)
    # The log is read last: a result's citation is committed before the result.
    if (
        turn is None
        or not (yield from store.read(lambda tx: log.state(tx, turn.key), single=True))[1]
    ):
        return page
    messages = yield from archive.messages(store, ref)
    entries = yield from store.read(lambda tx: log.read(tx, store, turn.key), single=True)
    return window.of(Withholding(entries).applied(messages))


def _view(store: Store, found: Found) -> Flow[Thread]:
    row, run, turn = found.history, found.latest_run, found.turn
    holder = run if run and turn and run.key == turn.holder else None
    if turn and turn.holder and not holder:
        holder = yield from store.read(lambda tx: tx.get(runs, key=turn.holder), single=True)
    known = row or run or found.rows[0]
    preview, damaged = "", False
    # One thread that this process cannot read must not keep the others from being listed.
    try:
        preview = yield from _preview(store, found)
    except MALFORMED:
        damaged = True
    except OutliveError:
        pass
    return Thread(
        id=found.name,
        tenant=found.tenant,
        user=(run or known).user_id,
        framework=found.framework,
        preview=" ".join(preview.split())[:PREVIEW],
        run_id=holder and holder.id,
        origin=turn and turn.origin,
        created_at=moment(known.created_at),
        updated_at=moment(known.updated_at),
        damaged=("preview",) if damaged else (),
    )


def _preview(store: Store, found: Found) -> Flow[str]:
    window = Window(8, newest_first=True)
    while page := (yield from _messages(store, found, window)):
        for message in page:
            whole(message, f"Message {message.id}")
            if message.text and message.role in ("user", "assistant"):
                return message.text
        if len(page) < window.limit:
            break
        window = Window(window.limit * 4, page[-1].id, True)
    if (run := found.latest_run) is None or found.framework == "job":
        return ""
    content = yield from store.read(lambda tx: tx.get(contents, run=run.key), single=True)
    input = content and store.unpack(content.input, strict=False)
    return " ".join(message.text for message in archive_of(found.framework).of_input(input))

"""`ledger.threads`."""

import builtins
import contextlib

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, check_optional_name, new_id
from outlive.citations import log
from outlive.citations.withholding import Withholding
from outlive.db import Store, Tx
from outlive.db.damage import MALFORMED, whole
from outlive.db.records import PAGE_SIZE, Page, moment, positive
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.errors import NotFound, OutliveError
from outlive.history.archives import Window, archive_of
from outlive.history.messages import Message
from outlive.retention import deleting
from outlive.retention.model import Removed
from outlive.runs.tables import contents, runs
from outlive.threads import forking, listing, lookup
from outlive.threads.lookup import Found
from outlive.threads.model import PREVIEW, Thread


class Threads:
    """Wherever a call takes `user`, the thread of another user is `NotFound`."""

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
        """A page of its messages, with a notice in the place of each that is withheld."""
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
        """A new thread with the messages before the one whose id is `at`, or with all of them.

        It shares its source's intents, so nothing that was sent there is sent again.
        """
        store, name = self._scoped(), new_id() if to is None else check_name(to, "to")
        source = yield from _find(store, thread, user)
        yield from forking.fork(store, source, check_optional_name(at, "at"), name, by)
        return (yield from self.get.flow(name))

    @operation
    def delete(
        self, thread: str, *, user: str | None = None, by: str | None = None
    ) -> Flow[Removed]:
        """Cancel its open runs, and remove its history and all that its runs have stored.

        Tombstones stay, so that no run or effect can be repeated. So do memories, and its forks.
        """
        store = self._scoped()
        decider = Decider(store, by)

        def delete(tx: Tx) -> Removed:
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

        return store.write(delete, fenced=False)

    def _scoped(self) -> Store:
        return Store(self._store.database, self._store.tenant)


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

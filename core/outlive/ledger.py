"""The ledger: one object through which every record is reached."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, Unpack, overload

from outlive.base.flow import Flow, call, operation
from outlive.base.names import MAX_TENANT, check_keywords, check_name
from outlive.db import Store, rotation
from outlive.db.cipher import Encryption
from outlive.db.database import Database
from outlive.db.keys import Keyring, keyring, require_keyring
from outlive.db.location import Location, SqliteFile, Target, locate, placed, sized
from outlive.db.records import member, seconds
from outlive.decisions.api import Decisions
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.effects.declared import Declared
from outlive.effects.intent import IntentLike
from outlive.effects.policy import EffectOptions, EffectPolicy
from outlive.errors import UsageError
from outlive.kernel import once_writes
from outlive.kernel.current import CurrentRun
from outlive.kernel.durable import Durable, DurableSettings
from outlive.kernel.effects import decorator
from outlive.kernel.jobs import Job
from outlive.kernel.notices import NoticeJob
from outlive.kernel.undo import UndoableEffects, UndoableRuns
from outlive.memory import embedding, reranking
from outlive.notices.api import Handlers
from outlive.notices.handlers import NoticeKind
from outlive.retention import erasing, pruning, revoking
from outlive.retention.model import Removed, Revoked
from outlive.schedules.api import Schedules
from outlive.settings.api import Settings
from outlive.testing import StandInSettings, stand_in
from outlive.threads.api import Threads
from outlive.usage.api import Usage
from outlive.waits.api import Waits, send_signal
from outlive.worker.worker import Worker

if TYPE_CHECKING:
    from outlive.memory.api import Memories

F = TypeVar("F", bound=Callable[..., Any])


class Ledger:
    """The database that keeps what an agent must not lose, and the way to every record in it.

    ```python
    Ledger("agent.db")
    Ledger("postgresql://user:password@host/database")
    Ledger()  # $OUTLIVE_URL, else ./outlive.db
    ```

    It connects on first use and creates its tables, which are all named `outlive_*`. The file's
    folder, or the PostgreSQL database, must exist. One ledger serves any thread or event loop, and
    may be made before a fork. As a context manager, sync or async, it closes itself.

    Args:
        database: A [file's path][outlive.db.files], a [URL][outlive.db.location] or a SQLAlchemy
            [engine][outlive.db.engines].
        keys: The [keys][outlive.generate_key] for encryption and for tokens. By default
            `$OUTLIVE_KEYS`.
        encrypt: [Encrypt][outlive.db.cipher] every payload that is written. The database remembers
            this for good, so other processes encrypt too, and cannot write without the key.
            "strict" also refuses every plain payload, even if the database says that older ones may
            remain.
        lease: How long after its last heartbeat a process counts as gone.
        timeout: How long a call [waits][outlive.db.postgres_watch] for a database that is locked,
            restarting or silent.
        embed: Lets recall find memories by meaning as well as by words. A function, sync or async,
            from a list of texts to a list of vectors; a LangChain embeddings object; or
            `LocalEmbedder()`. See [Embedders][outlive.memory.embedding].
        rerank: Reorders the best of what recall finds. A function, sync or async, from a query and
            a list of texts to a score for each, of which higher is better; or `LocalReranker()`.
            See [Rerankers][outlive.memory.reranking].
        schema: On PostgreSQL, the schema for its tables. By default the search path's first.
        shards: On PostgreSQL, over how many [schemas][outlive.db.layout] a new ledger spreads its
            tenants. The database remembers this, and refuses another number.
        pool: On PostgreSQL, the most [connections][outlive.db.postgres_pool] that it holds. By
            default 17.
        blobs: Where [large values][outlive.db.large] go instead of the database: a folder, a URL
            such as `s3://bucket/prefix`, or an obstore store. The database remembers this too.
    """

    def __init__(
        self,
        database: Target = None,
        *,
        keys: object = None,
        encrypt: bool | Literal["strict"] = False,
        lease: timedelta | float = 15,
        timeout: timedelta | float = 30,
        embed: embedding.EmbedLike | None = None,
        rerank: reranking.RerankLike | None = None,
        schema: str | None = None,
        shards: int | None = None,
        pool: int | None = None,
        blobs: object = None,
    ) -> None:
        if seconds(lease, "lease") == 0:
            raise UsageError("lease must be longer than zero.")
        if not isinstance(encrypt, bool) and encrypt != "strict":
            raise UsageError('encrypt must be True, False or "strict". Give the keys as keys=.')
        self._keys = require_keyring(keys, "encrypt=True") if encrypt else keyring(keys)
        self._store = Store(
            Database(
                sized(placed(locate(database), schema, shards), pool),
                lease=seconds(lease, "lease"),
                timeout=seconds(timeout, "timeout"),
                encryption=Encryption(self._keys, bool(encrypt), encrypt == "strict"),
                blobs=blobs,
            )
        )
        if embed is not None:
            embedding.of_database[self._store.database] = embedding.Embedder(embed)
        if rerank is not None:
            reranking.of_database[self._store.database] = reranking.Reranker(rerank)
        self._declared = Declared()
        """The effects that this process knows, by name, for workers to reconcile."""
        self._handlers: dict[str, NoticeJob] = {}
        self._workers: set[Worker] = set()
        """The workers that run in this process."""

    @property
    def runs(self) -> UndoableRuns:
        """Read, cancel, retry and undo runs, from any process."""
        return UndoableRuns(self)

    @property
    def effects(self) -> UndoableEffects:
        """Read effects, settle those whose outcome is unknown, and undo them."""
        return UndoableEffects(self)

    @property
    def threads(self) -> Threads:
        """List, read, fork and delete conversations."""
        return Threads(self._store)

    @property
    def handlers(self) -> Handlers:
        """List and remove the handlers that `on` has declared."""
        return Handlers(self._store)

    @property
    def waits(self) -> Waits:
        """Find what runs are waiting for, approve calls and answer questions."""
        waits = Waits(self._store)
        waits._write_once = once_writes.write
        return waits

    @property
    def decisions(self) -> Decisions:
        """The audit log: who decided what."""
        return Decisions(self._store)

    @property
    def memory(self) -> "Memories":
        """Remember, recall and forget what has been learned about a user."""
        from outlive.memory.api import Memories  # a tenth of the time of importing Outlive

        return Memories(self._store)

    @property
    def schedules(self) -> Schedules:
        """Read, pause, resume and delete schedules."""
        return Schedules(self._store, once_writes.write)

    @property
    def settings(self) -> Settings:
        """Each agent's stored settings and secrets, with their versions."""
        return Settings(self._store)

    @property
    def usage(self) -> Usage:
        """Model calls, tokens and your own charges."""
        return Usage(self._store)

    @overload
    def effect(
        self, fn: F, /, *, intent: IntentLike | None = None, **options: Unpack[EffectOptions]
    ) -> F: ...

    @overload
    def effect(
        self, /, *, intent: IntentLike | None = None, **options: Unpack[EffectOptions]
    ) -> Callable[[F], F]: ...

    def effect(
        self,
        fn: Any = None,
        /,
        *,
        intent: IntentLike | None = None,
        **options: Unpack[EffectOptions],
    ) -> Any:
        """Guard a function that acts on the world, so that no crash or retry repeats the action.

        It may be sync or async, a function or a method, and keeps its signature and docstring. So
        it can go in ADK's `tools=[...]`, under `function_tool` or LangChain's `tool`, or be called
        from any tool, graph node or job. [`EffectPolicy`][outlive.EffectPolicy] describes the
        options.
        """
        if isinstance(fn, str):
            raise UsageError(f"Give the intent by name: @ledger.effect(intent={fn!r}).")
        policy = EffectPolicy(intent, **options)

        def guard(fn: F) -> F:
            guarded = decorator.decorate(lambda: self._store, policy, fn)
            self._declared[decorator.effect_name(fn, policy)] = policy
            return guarded

        return guard if fn is None else guard(fn)

    @overload
    def job(
        self,
        fn: Callable[..., Any],
        /,
        *,
        name: str | None = None,
        **settings: Unpack[DurableSettings],
    ) -> Job: ...

    @overload
    def job(
        self, /, *, name: str | None = None, **settings: Unpack[DurableSettings]
    ) -> Callable[[Callable[..., Any]], Job]: ...

    def job(
        self, fn: Any = None, /, *, name: str | None = None, **settings: Unpack[DurableSettings]
    ) -> Any:
        """Make a plain function durable, as `durable(...)` does an agent.

        The [`Job`][outlive.Job] has the same calls and settings. Its `name` is by default the
        function's. Set it before you rename the function, since workers find a run's code by it.
        """

        def make(fn: Callable[..., Any]) -> Job:
            return Job(fn, self, name, **settings)

        return make if fn is None else make(fn)

    def on(
        self, *kinds: str, name: str | None = None, **settings: Unpack[DurableSettings]
    ) -> Callable[[Callable[..., Any] | Job], Job]:
        """Have workers call a function with each [`Notice`][outlive.Notice] of these kinds.

        The kinds are "wait.opened", "wait.closed", "effect.unknown" and "run.ended". The function
        is a job, with `retries=10` by default. One that is declared on `ledger.scoped(...)` hears
        of that tenant alone.
        """
        wanted = [member(NoticeKind, kind, "A notice's kind") for kind in kinds or [""]]

        def declare(fn: Any) -> Job:
            job = fn if isinstance(fn, NoticeJob) else NoticeJob(fn, self, name, **settings)
            known = self._handlers.setdefault(job.name, job)
            if known.fn != job.fn or known.ledger._store != self._store:
                raise UsageError(f"Two handlers are named {job.name!r}. Give each its own name=.")
            known.listen(wanted)
            return known

        return declare

    def worker(
        self,
        *agents: Durable,
        concurrency: int = 16,
        grace: timedelta | float = 25,
        poll: timedelta | float = 0.25,
    ) -> Worker:
        """A [`Worker`][outlive.Worker] for these agents and jobs, and for the ledger's handlers.

        With no agents, it serves the handlers alone.

        Args:
            concurrency: How many runs it executes at once.
            grace: How long stopping waits for the steps in hand.
            poll: How often it looks for work when it has none.
        """
        return Worker(self, agents, concurrency=concurrency, grace=grace, poll=poll)

    def _nudge_workers(self) -> None:
        for worker in tuple(self._workers):
            worker.nudge()

    @operation
    def signal(self, event: str, payload: Any = None, *, by: str | None = None) -> Flow[int]:
        """Wake the tenant's runs and effects that wait for `event`. Returns the signal's number.

        Their `wait_for` returns `payload`. A run that already exists gets the signal even if it
        comes to its wait later. With `by`, it is among the `decisions`.

        A run's replay does not send it again, even if the payload tells the time. If anything else
        in it varies, the replay stops as `diverged`, so make that in a step.
        """
        return send_signal(self._store, once_writes.write, event, payload, by)

    @operation
    def erase(
        self, *, user: str, namespaces: Iterable[Sequence[str]] = (), by: str | None = None
    ) -> Flow[Removed]:
        """Cancel a user's runs, and remove all that this tenant has stored of them.

        It works in small batches beside live traffic. If it is interrupted, call it again.

        These go:

        - Their runs, with steps, plans and waits, and their schedules and A2A tasks.
        - Their effects' arguments, results and trails. An unknown effect stays listed, without its
          arguments.
        - The threads that name them, with artifacts, and their user-scoped state and artifacts.
        - Their memories, with earlier versions and index entries, and their namespaces in a
          LangGraph store.

        These stay:

        - [Tombstones][outlive.retention.tombstones], so that no run or effect can be repeated.
        - Usage totals, without the link to the user. Signals, which have no user.
        - What other records say of them: a `by=`, or the ids of the run and the thread that wrote a
          shared memory.
        - The removed bytes: in backups, on PostgreSQL in dead rows until `VACUUM FULL`, and in a
          large SQLite file until [`vacuum`][outlive.Ledger.vacuum].

        Args:
            namespaces: Those of a LangGraph store that go too, with all beneath them, besides the
                store's `user_namespaces`. In a label "{user}" is the user, and "*" is any label.
                For example, `[("by-hash", "7f3a")]`.
            by: Who asks for it. With a name, the erasure is among the `decisions`.
        """
        return erasing.erase(Store(self._store.database, self.tenant), user, namespaces, by)

    @operation
    def vacuum(self) -> Flow[None]:
        """Rebuild a SQLite file and empty its log, so that no byte of what was removed is left.

        Writers wait meanwhile, so stop the workers if it may outlast their lease.

        `erase` overwrites what it removes and does this by itself, or logs a warning if a long read
        prevents it. But it does not rebuild a file that is above 32 MiB or holds tables of your
        own. Stray copies can remain in those until you call this.
        """
        return erasing.vacuum(self._store)

    @operation
    def revoke(self, source: str, *, user: str | None, by: str | None = None) -> Flow[Revoked]:
        """Withhold what a user's runs drew from a source that their tools cited.

        A short text takes the place of the tools' results, of the replies that followed, and of
        what those runs remembered: see [Revoking access][outlive.citations]. `user=None` is
        everyone in the tenant. Take the access away first, so that no tool reads the source again.
        If the call is interrupted, make it again.
        """
        return revoking.revoke(Store(self._store.database, self.tenant), source, user, by)

    @operation
    def prune(self, *, older_than: timedelta | float, by: str | None = None) -> Flow[Removed]:
        """Remove this tenant's records that have been at rest for longer than `older_than`.

        It works in small batches beside live traffic. If it is interrupted, call it again.

        These go, once they are that old:

        - Ended runs, with their steps, plans and waits.
        - The arguments, results and trails of settled effects, unless one is flagged, is being
          undone, or has been met by a run that stays.
        - Threads of which no run stays, with their artifacts. This includes a thread that a
          framework has paused outside a durable run.
        - Signals that no open run can take, ended A2A tasks, and decisions without a run.

        An ended run stays while something may still need it:

        - One of its effects is not settled.
        - Its undo stays, or the undo of a parent that stays would need it.
        - A run that started or resumed it is open, or has failed and so may be retried.

        Usage and [tombstones][outlive.retention.tombstones] always stay. So does memory, except
        what has expired, which is removed in every tenant. With `by`, the pruning is among the
        `decisions`.
        """
        age = seconds(older_than, "older_than")
        return pruning.prune(Store(self._store.database, self.tenant), age, by)

    def testing(self, **settings: Unpack[StandInSettings]) -> AbstractContextManager[CurrentRun]:
        """For unit tests: within `with`, this ledger is an empty throwaway.

        A stand-in run is current, which [`StandInSettings`][outlive.testing.StandInSettings]
        describes.
        """
        check_keywords(settings, StandInSettings)
        return stand_in([self._store.database], settings)

    @operation
    def reencrypt(self, *, by: str | None = None) -> Flow[int]:
        """Rewrite every tenant's payloads under the first key, and return how many that were.

        This rotates a key, and turns encryption on for the whole database if it was off. It covers
        memory's index, large values and the secrets in settings. Recall gives the same results
        before, during and after.

        Give every process the key first. One that is shut out while it sends an effect cannot store
        the result, so the effect shows as unknown. If the call is interrupted, make it again: the
        old key is needed until one call has returned. Tokens that were signed with the old key stop
        working when you remove it.

        It works beside live traffic, in transactions of at most 256 payloads, about 4 MB or 64
        memories. At its start and its end it waits for the writes that are under way, and holds up
        new ones for a second at a time.

        What was plain before can still be found:

        - On SQLite, in the file's unused room and its `-wal` file, until `vacuum`.
        - On PostgreSQL, in dead rows until `VACUUM FULL`, in the planner's samples until `ANALYZE`,
          in the write-ahead log with its archive and replicas, and in server logs that record
          statements. A new `pg_dump` holds none of it.
        - In earlier backups and snapshots, a store that you imported from, and freed disk blocks.

        A ledger that was encrypted at schema revision 0001 keeps a readable index and plain
        vectors, and accepts plain payloads, until this is called. Upgrade every process first.

        Raises:
            UnreadableValue: A payload in the table that it names is damaged, and was left as it is.
                The others were rewritten. `memory.reindex()` replaces a damaged vector.
        """
        from outlive.memory.key_rotation import INDEX

        decider = Decider(self._store, by)
        count = yield from rotation.reencrypt(self._store, INDEX)
        if by is not None:
            key = Subject(require_keyring(self._keys, "Rotation").primary.id)
            yield from self._store.write(lambda tx: decider.note(tx, Action.ROTATE, key))
        return count

    @operation
    def key_usage(self) -> Flow[dict[str | None, int]]:
        """How many values of all tenants are under each key's id. None counts the plain ones.

        A memory's list of words is one value, and so is each of its vectors.
        """
        from outlive.memory.key_rotation import INDEX

        return rotation.key_usage(self._store, INDEX)

    @property
    def tenant(self) -> str:
        """The tenant of this view. Inside a run, a ledger that was not scoped has the run's."""
        return self._store.tenant

    def scoped(self, tenant: str) -> Self:
        """A view that sees one tenant only. It is cheap, and shares this ledger's connections.

        Every record belongs to a tenant, by default "default". `run(..., tenant="acme")` sets it
        for a run, and inside that run effects, memory and any ledger that was not scoped follow it.
        A worker serves all the tenants that its agents' ledgers see.
        """
        view = copy.copy(self)
        view._store = Store(self._store.database, check_name(tenant, "tenant", limit=MAX_TENANT))
        return view

    @operation
    def close(self) -> Flow[None]:
        """Finish pending writes and disconnect. A later call connects again."""
        yield from call(self._store.database.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close.aio()

    def __deepcopy__(self, memo: object) -> Self:
        """Frameworks copy their configuration; a copy must reach the same connections."""
        return self

    def __repr__(self) -> str:
        scope = f".scoped({self._store.own_tenant!r})" if self._store.own_tenant else ""
        return f"Ledger({str(self._store.database.location)!r}){scope}"


LedgerLike: TypeAlias = Ledger | Target

_shared: dict[Location, Ledger] = {}


def keys_of(ledger: Ledger) -> Keyring | None:
    """For an adapter that signs tokens."""
    return ledger._keys


def as_ledger(given: LedgerLike) -> Ledger:
    """`given` if it is a ledger, or else this process's one ledger for that database.

    Stores are often made for each request, and must not open connections each time.
    """
    if isinstance(given, Ledger):
        return given
    location = locate(given)
    if location == SqliteFile(None):
        return Ledger(given)
    return _shared.get(location) or _shared.setdefault(location, Ledger(given))

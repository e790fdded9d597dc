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
    """Keeps what an agent must not lose. It connects on first use, and serves any thread or loop.

    Args:
        database: A file path, a URL or a SQLAlchemy engine. By default `$OUTLIVE_URL`, else
            `./outlive.db`.
        keys: The keys for encryption and for tokens. By default `$OUTLIVE_KEYS`.
        encrypt: Encrypt every payload from now on. The database remembers this, so other
            processes encrypt too, and cannot write without the key. "strict" also refuses every
            plain payload, even if the database says that older ones may remain.
        lease: How long after its last heartbeat a process counts as gone.
        timeout: How long an operation waits for a locked or restarting database.
        embed: Makes recall hybrid. A function, sync or async, from a list of texts to a list of
            vectors; a LangChain embeddings object; or `LocalEmbedder()`.
        rerank: Reorders the best of what recall finds. A function, sync or async, from a query and
            a list of texts to a score for each, of which higher is better; or `LocalReranker()`.
        schema: On PostgreSQL, the schema for its tables. By default the search path's first.
        shards: On PostgreSQL, over how many schemas a new ledger spreads its tenants. The database
            remembers this, and refuses another number.
        pool: On PostgreSQL, the most connections that it holds, the heartbeat's among them.
        blobs: Where large values go instead of the database: a folder, a URL such as
            `s3://bucket/prefix`, or an obstore store. The database remembers this too.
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
        return UndoableRuns(self)

    @property
    def effects(self) -> UndoableEffects:
        return UndoableEffects(self)

    @property
    def threads(self) -> Threads:
        return Threads(self._store)

    @property
    def handlers(self) -> Handlers:
        return Handlers(self._store)

    @property
    def waits(self) -> Waits:
        return Waits(self._store)

    @property
    def decisions(self) -> Decisions:
        return Decisions(self._store)

    @property
    def memory(self) -> "Memories":
        from outlive.memory.api import Memories  # a tenth of the time of importing Outlive

        return Memories(self._store)

    @property
    def schedules(self) -> Schedules:
        return Schedules(self._store)

    @property
    def settings(self) -> Settings:
        return Settings(self._store)

    @property
    def usage(self) -> Usage:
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

        The function keeps its signature and docstring. `EffectPolicy` describes the options.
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
        """Make a plain function durable. It has the calls that `durable(...)` gives an agent."""

        def make(fn: Callable[..., Any]) -> Job:
            return Job(fn, self, name, **settings)

        return make if fn is None else make(fn)

    def on(
        self, *kinds: str, name: str | None = None, **settings: Unpack[DurableSettings]
    ) -> Callable[[Callable[..., Any] | Job], Job]:
        """Have workers call a function with each `Notice` of these kinds, as a job with retries.

        The kinds are "wait.opened", "wait.closed", "effect.unknown" and "run.ended".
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
        """A worker for these agents and jobs, and for the ledger's handlers. See `Worker`."""
        return Worker(self, agents, concurrency=concurrency, grace=grace, poll=poll)

    def _nudge_workers(self) -> None:
        for worker in tuple(self._workers):
            worker.nudge()

    @operation
    def signal(self, event: str, payload: Any = None, *, by: str | None = None) -> Flow[int]:
        """Wake the runs and effects that wait for `event`. Returns the signal's number.

        With `by`, it is among the `decisions`.
        """
        return send_signal(self._store, event, payload, by)

    @operation
    def erase(
        self, *, user: str, namespaces: Iterable[Sequence[str]] = (), by: str | None = None
    ) -> Flow[Removed]:
        """Cancel a user's runs, and remove all that this tenant has stored of them.

        Tombstones without personal data stay, so that no run or effect can be repeated.

        Args:
            namespaces: Those of a LangGraph store that go too, with all beneath them, besides the
                store's `user_namespaces`. In a label "{user}" is the user, and "*" is any label.
        """
        return erasing.erase(Store(self._store.database, self.tenant), user, namespaces, by)

    @operation
    def vacuum(self) -> Flow[None]:
        """Rebuild a SQLite file and empty its log, so that no byte of what was removed is left.

        Writers wait meanwhile. `erase` does this by itself to a small file.
        """
        return erasing.vacuum(self._store)

    @operation
    def revoke(self, source: str, *, user: str | None, by: str | None = None) -> Flow[Revoked]:
        """Withhold what the user's runs have drawn from a source that they cited. None is everyone.

        That is the tools' results, the replies that followed, and what those runs remembered.
        """
        return revoking.revoke(Store(self._store.database, self.tenant), source, user, by)

    @operation
    def prune(self, *, older_than: timedelta | float, by: str | None = None) -> Flow[Removed]:
        """Remove this tenant's ended runs, settled effects and idle threads of this age.

        Open runs, unsettled effects, tombstones, usage and memory that has not expired stay.
        """
        age = seconds(older_than, "older_than")
        return pruning.prune(Store(self._store.database, self.tenant), age, by)

    def testing(self, **settings: Unpack[StandInSettings]) -> AbstractContextManager[CurrentRun]:
        """Within `with`, this ledger is an empty throwaway, and a stand-in run is current."""
        check_keywords(settings, StandInSettings)
        return stand_in([self._store.database], settings)

    @operation
    def reencrypt(self, *, by: str | None = None) -> Flow[int]:
        """Put every tenant's payloads and memory index under the first key, and count those.

        It works beside live traffic, and turns encryption on if it was off. Give every process the
        key first. If it is interrupted, call it again; once it returns, no other key is needed.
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
        """How many values of all tenants are under each key's id. None counts the plain ones."""
        from outlive.memory.key_rotation import INDEX

        return rotation.key_usage(self._store, INDEX)

    @property
    def tenant(self) -> str:
        """The tenant of this view. Inside a run, a ledger that was not scoped has the run's."""
        return self._store.tenant

    def scoped(self, tenant: str) -> Self:
        """A view that sees one tenant only. It shares this ledger's connections."""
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

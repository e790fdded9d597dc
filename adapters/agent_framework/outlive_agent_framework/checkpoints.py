"""The framework's `CheckpointStorage`, kept in a ledger. Nothing is pickled."""

import logging

from agent_framework import WorkflowCheckpoint, WorkflowCheckpointException

from outlive import UnreadableValue, UnstorableValue
from outlive.adapter import (
    PAGE_SIZE,
    LedgerLike,
    as_ledger,
    check_name,
    check_optional_name,
    digest,
    flow,
    store_of,
    values,
)
from outlive.history.checkpoints import pieces, reading, removing, writing
from outlive.history.checkpoints.memo import Memo
from outlive.history.checkpoints.model import Address, Checkpoint, Draft, Value
from outlive.history.threads import ThreadRef
from outlive_agent_framework import encoding, json_pieces
from outlive_agent_framework.history import DEFAULT_THREAD, FRAMEWORK, or_the_runs

logger = logging.getLogger("outlive")

_APP = "checkpoints"  # within an app, each user has threads of their own
_CHANNEL = "checkpoint"


class UnstorableCheckpoint(WorkflowCheckpointException, UnstorableValue):
    """The workflow holds a value that only pickle could store. Nothing was stored."""


class UnreadableCheckpoint(WorkflowCheckpointException, UnreadableValue):
    """The checkpoint holds an object whose class this code does not have."""


class OutliveCheckpointStorage:
    """The checkpoints of one user's thread. It sees no others, so make one for each request.

    ```python
    storage = OutliveCheckpointStorage(ledger, user="ann", thread="review-17")
    await build_review(storage).run("Draft a reply")  # pauses at ctx.request_info(...)
    storage.raise_if_unsaved()

    # Later, in any process.
    latest = await storage.get_latest(workflow_name="review")
    answers = {id: True for id in latest.pending_request_info_events}
    await build_review(storage).run(checkpoint_id=latest.checkpoint_id, responses=answers)
    ```

    `build_review` passes `name="review"` and `checkpoint_storage=storage` to `WorkflowBuilder`.
    Without a name, a workflow gets a new one in each process.

    - A workflow ignores a failed save, and goes on. The storage logs an error, and
      `raise_if_unsaved` raises it until a later save succeeds. It cannot see an executor's
      `on_checkpoint_save` fail, which the framework only logs.
    - Resuming a checkpoint does not spend it: two requests can both answer it, and a crash repeats
      the executors since the last one. `durable` prevents both.
    - "Latest" is the one that was first stored last, whatever its writer's clock said.
    - Nothing is pickled, and there is no list of allowed types. The framework's objects,
      dataclasses, pydantic models and plain objects come back with their types. A function, an
      exception, a lock or a client raises `UnstorableValue`, which names the place.
    - What checkpoints have in common is stored once, so their size grows with the conversation, not
      with its square.

    Args:
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        user: Whose checkpoints they are; by default, the durable run's user's. Those without a
            user are apart from every user's.
        thread: Keeps one job's checkpoints apart from the user's others, and is the unit that
            retention removes.
    """

    def __init__(
        self, ledger: LedgerLike = None, *, user: str | None = None, thread: str = DEFAULT_THREAD
    ) -> None:
        self.ledger = as_ledger(ledger)
        self.user = check_optional_name(user, "The user's id")
        self.thread = check_name(thread, "The thread's id")
        self._store = store_of(self.ledger)
        self._failure: Exception | None = None

    async def save(self, checkpoint: WorkflowCheckpoint) -> str:
        """Store all of it or nothing. A workflow ignores a failure: see `raise_if_unsaved`."""
        try:
            draft = self._draft(checkpoint)
            await flow.arun(writing.put(self._store, self._ref, draft, _never_asked))
        except Exception as error:
            self._failure = error
            logger.error("Workflow %r lacks a checkpoint. %s", checkpoint.workflow_name, error)
            raise
        self._failure = None
        return checkpoint.checkpoint_id

    def raise_if_unsaved(self) -> None:
        """Raise the error of the last `save`, if it failed.

        A workflow goes on without its checkpoint, so call this before relying on a pause.
        """
        if self._failure is not None:
            raise self._failure

    async def load(self, checkpoint_id: str) -> WorkflowCheckpoint:
        hits = await self._find(id=checkpoint_id)
        for _, found in await flow.arun(reading.load(self._store, hits[-1:])):
            return self._rebuild(found)
        raise WorkflowCheckpointException(f"No checkpoint found with ID {checkpoint_id}")

    async def get_latest(self, *, workflow_name: str) -> WorkflowCheckpoint | None:
        found = await flow.arun(reading.get(self._store, self._ref, workflow_name, None, Memo()))
        return None if found is None else self._rebuild(found)

    async def list_checkpoints(self, *, workflow_name: str) -> list[WorkflowCheckpoint]:
        """Oldest first."""
        loaded = await flow.arun(reading.load(self._store, await self._find(workflow_name)))
        return [self._rebuild(found) for _, found in loaded]

    async def list_checkpoint_ids(self, *, workflow_name: str) -> list[str]:
        """Oldest first."""
        return [hit.id.decode() for hit in await self._find(workflow_name)]

    async def delete(self, checkpoint_id: str) -> bool:
        if not await self._find(id=checkpoint_id):
            return False
        doomed = [self._handle(checkpoint_id)]
        await flow.arun(removing.delete_runs(self._store, doomed, lambda _: False))
        return True

    async def clear(self) -> None:
        """Delete every checkpoint of the thread."""
        await flow.arun(removing.delete(self._store, [self._ref]))

    @property
    def _ref(self) -> ThreadRef:
        return ThreadRef(self._store.tenant, FRAMEWORK, self.thread, or_the_runs(self.user), _APP)

    def _handle(self, checkpoint_id: str) -> str:
        """The ledger removes checkpoints by their run, so each is a run of its own."""
        return digest(self._ref.key.hex(), checkpoint_id).hex()

    async def _find(self, workflow: str | None = None, id: str | None = None) -> list[reading.Hit]:
        if workflow is None and not (id and isinstance(id, str)):
            return []  # a search without an id would find them all
        ref, hits = self._ref, list[reading.Hit]()
        wanted = reading.Search(ref.tenant, FRAMEWORK, ref, workflow, id)
        while True:
            after = hits[-1] if hits else None
            page = await flow.arun(reading.search(self._store, wanted, after, PAGE_SIZE))
            hits += page
            if len(page) < PAGE_SIZE:
                return hits[::-1]

    def _draft(self, checkpoint: WorkflowCheckpoint) -> Draft:
        try:
            tree = encoding.dump_tree(checkpoint.to_dict(), "checkpoint")
            parts = [
                [pieces.make(self._store, piece, "The checkpoint") for piece in part]
                for part in json_pieces.cut(tree)
            ]
        except UnstorableValue as error:
            raise UnstorableCheckpoint(str(error)) from error
        id = check_name(checkpoint.checkpoint_id, "The checkpoint's id")
        # A run's first checkpoint continues nothing, though it names the workflow object's last.
        parent = checkpoint.previous_checkpoint_id if checkpoint.iteration_count else None
        return Draft(
            Address(checkpoint.workflow_name, id),
            parent,
            body=b"",
            metadata=b"{}",
            versions={},
            changed={_CHANNEL: Value("json", parts)},
            run=self._handle(id),
        )

    def _rebuild(self, found: Checkpoint) -> WorkflowCheckpoint:
        value = found.values[_CHANNEL]
        assert isinstance(value, Value)
        text = b"".join(self._store.unseal(piece.sealed) for part in value.parts for piece in part)
        try:
            return WorkflowCheckpoint.from_dict(encoding.load(values.loads(text)))
        except UnreadableValue as error:
            raise UnreadableCheckpoint(str(error)) from error


def _never_asked(channel: str) -> Value:
    raise AssertionError("A checkpoint leaves no channel to its parent.")

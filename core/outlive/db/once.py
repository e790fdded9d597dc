"""A write that sets other work going, so that a run's replay must not make it again."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from outlive.base.flow import Flow
from outlive.db.store import Store
from outlive.db.tx import Tx

T = TypeVar("T")


class Token(NamedTuple):
    """What a write is told if a run or an effect's body makes it."""

    key: bytes
    """The same each time."""
    run: bytes | None = None
    earlier: int | None = None
    """If it has been made before: what it returned then, or 0 if that was no number."""


def is_repeat(token: Token | None) -> bool:
    return token is not None and token.earlier is not None


OnceOp: TypeAlias = Callable[[Tx, Token | None], T]


class Once(NamedTuple):
    """Says which write of a run this is. Equal ones are told apart by their order."""

    name: str
    about: Any
    content: Any = None
    """What may differ on a replay, but makes it another write if it comes from another place."""
    group: tuple[str, ...] | None = None
    """Two of one group may be one write, whose `about` holds something that is made afresh."""
    is_held: bool = True
    """A new one waits until the replay has met its record, also if it is no part of the path."""
    binds: bool = False
    """It starts one run, so a replay has to come to it as to a child."""
    possible_since: float | None = None
    """Such as when its question was asked. A write of its group from before then may have led to
    that, so a replay that skips the earlier one may be taking this for it."""
    taken_back_by: "Once | None" = None
    leads_to: Callable[[Any], bytes | None] = lambda _: None
    """Given its result: the key of the one run that it makes, now or later."""

    @property
    def may_vary(self) -> bool:
        """Whether code makes up what it holds, so that a replay might make it up otherwise."""
        return self.group is not None and self.possible_since is None


class WriteOnce(Protocol):
    """The kernel has it, and hands it down."""

    def __call__(self, store: Store, once: Once, op: OnceOp[T]) -> Flow[T]: ...


def write_plainly(store: Store, once: Once, op: OnceOp[T]) -> Flow[T]:
    return store.write(lambda tx: op(tx, None))


def steer(
    store: Store, write_once: WriteOnce, once: Once, act: Callable[[Tx], T], look: Callable[[Tx], T]
) -> Flow[T]:
    """For a write to a record that may be another user's, of which the run must keep no copy."""
    done: list[T] = []

    def op(tx: Tx, token: Token | None) -> None:
        done[:] = [] if is_repeat(token) else [act(tx)]

    yield from write_once(store, once, op)
    return done[0] if done else (yield from store.reread(look))

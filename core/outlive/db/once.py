"""A write that sets other work going, so that a run's replay must not make it again."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from outlive.base.flow import Flow
from outlive.db.store import Store
from outlive.db.tx import Tx

T = TypeVar("T")

OnceOp: TypeAlias = Callable[[Tx, bytes | None], T]
"""In a run it gets a token that is the same each time, by which it can know a repeat itself.

The run's record is not enough: that may be another run's, or in another ledger.
"""


class Once(NamedTuple):
    """Says which write of a run this is. Equal ones are told apart by their order."""

    name: str
    about: Any
    content: Any = None
    """What may differ on a replay, but makes it another write if it comes from another place."""
    is_held: bool = True
    """Like an effect, a new one waits until the replay has met its record."""


class WriteOnce(Protocol):
    """The kernel has it, and hands it down."""

    def __call__(self, store: Store, once: Once, op: OnceOp[T]) -> Flow[T]: ...

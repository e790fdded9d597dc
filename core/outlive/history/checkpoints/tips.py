"""The checkpoint of each thread that a saver has last read or stored.

The next one is nearly always its child, which then needs no read. Whatever changes a thread's
checkpoints also changes its revision, so the write itself finds out if a tip is out of date.
"""

from typing import NamedTuple

from outlive.history.checkpoints.memo import Memo
from outlive.history.checkpoints.rows import Contents
from outlive.history.threads import ThreadRef


class Tip(NamedTuple):
    slot: bytes
    contents: Contents
    revision: int
    last_seq: int
    user: str | None
    """The thread's, as far as is known."""


def get(memo: Memo | None, thread: ThreadRef) -> Tip | None:
    """None too if the thread may not be this user's yet."""
    tip: Tip | None = memo.get(thread.key) if memo else None
    return tip if tip and thread.user in (None, tip.user) else None


def note(memo: Memo, thread: ThreadRef, tip: Tip | None) -> None:
    # Its versions and names say again what the body says, as objects.
    memo.set(thread.key, tip, 8 * len(tip.contents.body) if tip else 0)

"""In an encrypted ledger, every payload is encrypted with AES-256-GCM before it is sent.

**These are payloads:**

- Messages, events, session state, checkpoints with their metadata and writes, artifacts with their
  file names, and what a thread's log of citations holds of its messages.
- A run's input, `data`, output, error, plan and recorded steps, and a reply's live text.
- An effect's intent, arguments, result and error, also in its trail.
- What a wait shows, its answer, a signal's payload, and what was entered with a decision.
- A schedule's input and `data`, settings, and A2A tasks.
- A memory's text, metadata, earlier versions and vectors, and the values in a LangGraph store. The
  words in the search index are keyed, with another key for each user and space.

**These stay readable** to someone who has the files or a dump, but no key:

- The ids of tenants, users, apps, threads, runs, waits, checkpoints, LangGraph tasks, A2A tasks and
  keys, and the key that an effect hands to its service.
- The names of agents and their versions, tools, effects, steps, nodes, hooks, children, events,
  schedules, handlers, models, charges and checkpoint namespaces. Memory's categories and spaces,
  and so a LangGraph store's namespaces.
- Whatever was given as `by=`, and the host name and process id in an effect's trail.
- Times, deadlines, cron rules, statuses and their reasons, attempts, priorities, budgets, token
  counts and charged amounts. Which run is whose child, which thread is a fork of which, and which
  effect undoes which.
- How many records there are, and how long each payload is. Long ones are compressed first, so the
  length also hints at how repetitive one is.
- Unkeyed hashes, by which rows are found and repeats are recognized. They cannot be reversed, but
  **a guess can be checked**, such as `refund:17` or a short message. There are hashes of intents,
  of intents and ids without their letter case and spaces, cited sources, run inputs, signals, step
  arguments and the ids in a step's closure, what a wait shows, what a limit counts by, ADK events,
  imported state, batches of memories, memory refs, the names of state entries and files, and pieces
  of checkpoints, which are equal in every thread.
- How many words each memory has, how often each occurs, and which memories of one user's space
  share one, but not which word it is. An embedder's vector for one fixed sentence, which tells the
  model. A recall sends the server unkeyed hashes of its query's words, so keep statements'
  parameters out of the server's log.

**Against someone who can write,** each payload is bound to its table, column and row. One that was
altered or moved raises `UnreadableValue`, and its record can still be deleted.

So does a plain payload, in every process that has keys, once the ledger is marked as wholly
encrypted. It gets that mark if it was empty when encryption was turned on, or when a `reencrypt()`
finishes. From then on `reencrypt()` reports a plain payload as damaged.

Whoever can write to the database can remove the mark. A plain payload is then:

- Refused by a process that has seen the mark, until it ends. So restart your processes when you
  restore a backup from before the mark.
- Refused with `encrypt="strict"`. Set that once `outlive doctor` says that plain payloads are
  refused, and rotate keys from such a process.
- Accepted by any other process. `outlive doctor` warns of that.

Even with "strict" they can delete rows, set a payload to NULL, change the readable columns and the
search index, or put back a row's earlier payload. A process without keys shows any plain payload,
and can write nothing.
"""

# AES-GCM for payloads, and the database's own record of the keys that it is encrypted with.
#
# Every write transaction reads that record first. So all processes encrypt with the same key, and
# one that could not read everything writes nothing.

import functools
import json
import os
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple, Self

from outlive.db import envelope
from outlive.db.keys import Key, Keyring, NoKey, WrongKey
from outlive.errors import DatabaseError

_NONCE = 12


class KeysInUse(NamedTuple):
    epoch: int
    """Rises whenever another key starts to write."""
    ids: dict[str, str]
    """By fingerprint, each key that a payload may be under. The first is the one that writes."""

    @classmethod
    def parse(cls, stored: str) -> Self:
        return cls(*json.loads(stored))

    def text(self) -> str:
        return json.dumps(self)

    @property
    def writing(self) -> str:
        return next(iter(self.ids))


class Coverage(StrEnum):
    """How far encryption reaches. It is no part of `KeysInUse`, which older builds parse."""

    WRITES = "writes"
    """All that is written, memory's index too. Earlier payloads may be plain."""
    ALL = "all"
    """No payload is plain, so one that is was put there by someone without the key."""


def place(column: bytes, row: Iterable[bytes | str | int]) -> bytes:
    """The associated data for a column's name and a row's primary key. It must never change."""
    for value in row:
        part = value if isinstance(value, bytes) else str(value).encode()
        column += b",%d:%b" % (len(part), part)
    return column


def _differences(one: str, other: str) -> int:
    return sum(a != b for a, b in zip(one, other, strict=False))


class Cipher:
    """One key, as it encrypts payloads."""

    def __init__(self, key: Key) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self.key = key
        self.header = envelope.header(key)
        self.naming = key.derive("parts")
        """Keys the digests by which the parts of large values are found."""
        self._aes = AESGCM(key.derive("payloads"))
        self._failures = InvalidTag, ValueError  # the second is for a value cut short

    def encrypt(self, sealed: bytes, place: bytes) -> bytes:
        nonce = os.urandom(_NONCE)
        return self.header + nonce + self._aes.encrypt(nonce, sealed, self.header + place)

    def decrypt(self, stored: bytes, place: bytes) -> bytes:
        """A refusal is left for `unseal` to raise, so that one bad row holds up no other."""
        header = envelope.header_of(stored)
        start = len(header) + _NONCE
        try:
            return self._aes.decrypt(stored[len(header) : start], stored[start:], header + place)
        except self._failures:
            return envelope.REFUSED + stored


class Encryption:
    """The keys that one ledger was given, and whether it asked for encryption."""

    def __init__(
        self, ring: Keyring | None = None, wanted: bool = False, strict: bool = False
    ) -> None:
        self.ring = ring
        self.wanted = wanted
        self.strict = strict
        """Whether a plain payload is refused whatever the database says."""
        self.covered: frozenset[int] = frozenset()
        """The shards that were seen with `Coverage.ALL`. The database cannot take that back."""
        self.expected = wanted
        """Whether reads should expect encrypted payloads. If not, they are only slower at first."""
        self.writer: Callable[[str | None], Cipher | None] = functools.lru_cache(4)(self._writer)
        """What encrypts a write, given the database's record; raises if none may take place."""

    def note_covered(self, shard: int) -> None:
        self.covered |= {shard}
        if shard == 0:
            self.writer = functools.lru_cache(4)(self._writer)  # it may have allowed plain writes

    @functools.cached_property
    def _ciphers(self) -> dict[str, Cipher]:
        # Reversed, so that a secret that is listed twice has its first id.
        return {key.fingerprint: Cipher(key) for key in reversed([*(self.ring or ())])}

    @property
    def first(self) -> Cipher:
        if self.ring is None:
            raise NoKey("Secrets are always encrypted: pass keys=, or set $OUTLIVE_KEYS.")
        return self._ciphers[self.ring.primary.fingerprint]

    def _writer(self, record: str | None) -> Cipher | None:
        if record is None:
            if self.wanted or 0 in self.covered:  # the first shard is the last to be marked
                raise DatabaseError(
                    "The database is no longer marked as encrypted. Was an older backup restored? "
                    "Start this process again."
                )
            return None
        in_use = KeysInUse.parse(record)
        self.keys_of(in_use)
        self.expected = True
        return self._ciphers[in_use.writing]

    def keys_of(self, in_use: KeysInUse) -> list[Key]:
        """In the record's order. Raises unless this process has them all."""
        for fingerprint, id in in_use.ids.items():
            if fingerprint not in self._ciphers:
                raise WrongKey.lacking(id, self.ring)
        return [self._ciphers[fingerprint].key for fingerprint in in_use.ids]

    def decrypt(self, stored: bytes, place: bytes) -> bytes:
        cipher = self._ciphers.get(envelope.fingerprint(stored))
        if cipher is None:
            # Fingerprints are random, so one that is nearly that of a key at hand was that.
            is_near = any(
                _differences(envelope.fingerprint(stored), one) <= 3 for one in self._ciphers
            )
            if is_near or not envelope.is_well_formed(stored):
                return envelope.REFUSED + stored
            raise WrongKey.lacking(envelope.key_id(stored), self.ring)
        return cipher.decrypt(stored, place)

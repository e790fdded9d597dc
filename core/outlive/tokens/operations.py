"""Issuing, checking and spending tokens."""

import json
import time
from dataclasses import dataclass, field
from datetime import timedelta

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, check_optional_name, digest
from outlive.db import Row, Store, Tx
from outlive.db.keys import Keyring
from outlive.db.records import moment, seconds
from outlive.errors import UsageError
from outlive.tokens import signing
from outlive.tokens.errors import ExpiredToken, UsedToken, WrongThread, WrongUser, WrongVersion
from outlive.tokens.tables import spent

LIFETIME = timedelta(hours=48)


@dataclass(frozen=True)
class Token:
    """A token that has passed every check except the one for having been spent."""

    key: bytes
    payload: bytes = field(repr=False)


class Tokens:
    """Tokens of one `kind`, each bound to a tenant, a thread, a user, a version and a time."""

    def __init__(
        self,
        store: Store,
        ring: Keyring,
        kind: str,
        *,
        version: str = "1",
        expires_in: timedelta | float = LIFETIME,
        encrypt: bool = True,
    ) -> None:
        self._store = store
        self._ring = ring
        self._kind = kind
        self._version = check_name(version, "version")
        self._lifetime = _lifetime(expires_in)
        self._encrypt = encrypt

    def issue(
        self,
        payload: bytes,
        *,
        once: str,
        thread: str,
        user: str | None,
        expires_in: timedelta | float | None = None,
    ) -> str:
        """Sign `payload`, with no I/O. Of a thread's tokens with equal `once`, one can be spent."""
        _check_names(thread, user)
        tenant = self._store.tenant
        claims = {
            "kind": self._kind,
            "tenant": tenant,
            "thread": thread,
            "user": user,
            "version": self._version,
            "expires": time.time()
            + _lifetime(self._lifetime if expires_in is None else expires_in),
            "id": digest("token", tenant, self._kind, thread, once).hex(),
        }
        content = json.dumps(claims).encode() + b"\n" + payload
        return signing.sign(content, self._ring, encrypt=self._encrypt)

    def verify(self, token: object, *, thread: str, user: str | None) -> Token:
        """Check the signature and then all that it binds, or raise a `TokenRefused`."""
        _check_names(thread, user)
        head, _, payload = signing.verify(token, self._ring).partition(b"\n")
        claims = json.loads(head)
        if claims["tenant"] != self._store.tenant:
            raise WrongUser("The token was made in another tenant. Load it in that tenant.")
        if claims["user"] != user:
            raise WrongUser("The token was made for another user. Only that user can load it.")
        if (claims["kind"], claims["thread"]) != (self._kind, thread):
            raise WrongThread("The token was made for another session. Load it in that one.")
        if claims["version"] != self._version:
            raise WrongVersion(
                f"The token was made by version {claims['version']!r}, and this is version "
                f"{self._version!r}. Load it with that version's code, or start the run again."
            )
        if time.time() >= claims["expires"]:
            raise ExpiredToken(f"The token expired at {_when(claims['expires'])}. Start again.")
        return Token(bytes.fromhex(claims["id"]), payload)

    @operation
    def check_unspent(self, token: Token, claim: str | None = None) -> Flow[None]:
        """Raise `UsedToken` if `spend` would."""
        mine = _claim_key(token, claim)
        row = yield from self._store.read(lambda tx: tx.get(spent, key=token.key), single=True)
        _refuse_if_spent(row, mine)

    @operation
    def spend(self, token: Token, claim: str | None = None) -> Flow[None]:
        """Succeeds once, in whichever process; and again only with the first time's `claim`."""
        mine = _claim_key(token, claim)

        def op(tx: Tx) -> Row | None:
            first = tx.insert(spent, "ignore", key=token.key, claim=mine, spent_at=tx.now)
            return None if first else tx.get(spent, key=token.key)

        _refuse_if_spent((yield from self._store.write(op)), mine)


def _refuse_if_spent(row: Row | None, mine: bytes | None) -> None:
    if row is not None and (mine is None or row.claim != mine):
        raise UsedToken(
            f"The token was already used, at {_when(row.spent_at)}. Only a caller that passed "
            "claim= then can use it again, with the same claim."
        )


def _claim_key(token: Token, claim: str | None) -> bytes | None:
    return None if claim is None else digest("claim", token.key.hex(), check_name(claim, "claim"))


def _check_names(thread: str, user: str | None) -> None:
    check_name(thread, "The session's id", empty=True)
    check_optional_name(user, "The user's id")


def _lifetime(span: timedelta | float) -> float:
    if (value := seconds(span, "expires_in")) == 0:
        raise UsageError("expires_in must be longer than zero.")
    return value


def _when(stamp: float) -> str:
    return f"{moment(stamp):%Y-%m-%d %H:%M:%S} UTC"

"""The text of a token: `outlive1.<key id>.<key fingerprint>.<e|s>.<body>.<signature>`.

The signature is HMAC-SHA256 of all the text before it. The body is Fernet (`e`) or base64 (`s`).
It is never compressed, since its length would then tell a client about the secrets beside its own
words.
"""

import base64
import hmac
import re
from typing import TYPE_CHECKING

from outlive.db.keys import Key, Keyring
from outlive.tokens.errors import AlteredToken, UnsignedToken, WrongTokenKey, WrongVersion

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

_FORMAT = "outlive1"
_SIGNED = re.compile(_FORMAT + r"\.([\w-]{1,32})\.([0-9a-f]{12})\.([es])\.([\w-]*)", re.ASCII)
_ALTERED = "The token was changed or cut after it was signed. Send it back exactly as it was given."


def sign(content: bytes, ring: Keyring, *, encrypt: bool) -> str:
    key = ring.primary
    body = _cipher(key).encrypt(content) if encrypt else base64.urlsafe_b64encode(content)
    mode = "e" if encrypt else "s"
    signed = f"{_FORMAT}.{key.id}.{key.fingerprint}.{mode}.{body.decode().rstrip('=')}"
    return f"{signed}.{_signature(key, signed)}"


def verify(token: object, ring: Keyring) -> bytes:
    """The content of `token`. Nothing of the body is decoded until the signature has held."""
    if isinstance(token, bytes):
        token = token.decode("latin-1")
    text = token.strip() if isinstance(token, str) else ""
    if not (begins := re.match(r"(outlive\d{1,3})\.", text)):
        raise UnsignedToken("This is not a signed token. Only what Outlive signed can be loaded.")
    if begins[1] != _FORMAT:
        raise WrongVersion("The token's format is unknown to this build. Upgrade Outlive.")
    if _SIGNED.fullmatch(text.removesuffix(".")):
        raise UnsignedToken("The token has no signature. It may have been cut off: send it whole.")
    signed, _, signature = text.rpartition(".")
    if not (parts := _SIGNED.fullmatch(signed)) or not signature.isascii():
        raise AlteredToken(_ALTERED)
    key_id, fingerprint, mode, body = parts.groups()
    key = ring.get(key_id)
    if key is not None and hmac.compare_digest(signature, _signature(key, signed)):
        body += "=" * (-len(body) % 4)
        return _cipher(key).decrypt(body) if mode == "e" else base64.urlsafe_b64decode(body)
    if key is not None and key.fingerprint == fingerprint:
        raise AlteredToken(_ALTERED)
    state = "is not among the keys" if key is None else "has another secret here"
    raise WrongTokenKey(
        f"The token was signed with key {key_id!r}, which {state}. Keep an old key in keys= or "
        "$OUTLIVE_KEYS, after the new one, until its tokens have expired."
    )


def _signature(key: Key, signed: str) -> str:
    mac = hmac.digest(key.derive("token signature"), signed.encode(), "sha256")
    return base64.urlsafe_b64encode(mac).decode().rstrip("=")


def _cipher(key: Key) -> "Fernet":
    from cryptography.fernet import Fernet

    return Fernet(base64.urlsafe_b64encode(key.derive("token encryption")))

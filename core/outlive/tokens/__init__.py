"""Tokens: state that is handed to a client, comes back unchanged, and is accepted once.

An adapter builds on these, as the Agents SDK's `RunStateSerializer` does. An application needs only
the errors, which are all kinds of `TokenRefused`.
"""

from outlive.tokens.errors import (
    AlteredToken,
    ExpiredToken,
    TokenRefused,
    UnsignedToken,
    UsedToken,
    WrongThread,
    WrongTokenKey,
    WrongUser,
    WrongVersion,
)
from outlive.tokens.operations import Token, Tokens

__all__ = [
    "AlteredToken",
    "ExpiredToken",
    "Token",
    "TokenRefused",
    "Tokens",
    "UnsignedToken",
    "UsedToken",
    "WrongThread",
    "WrongTokenKey",
    "WrongUser",
    "WrongVersion",
]

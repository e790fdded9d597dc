"""Tokens: state that is handed to a client, comes back unchanged, and is accepted once."""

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

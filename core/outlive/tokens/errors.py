"""One error for each reason to refuse a token. None of them repeats whose token it is."""

from outlive.errors import OutliveError


class TokenRefused(OutliveError):
    """The token was not accepted, and this attempt did not spend it."""


class UnsignedToken(TokenRefused):
    """It is not a token, or it has no signature."""


class AlteredToken(TokenRefused):
    """It was changed or cut after it was signed."""


class WrongTokenKey(TokenRefused):
    """The key that signed it is not on the ring."""


class WrongUser(TokenRefused):
    """It was made for another user, or in another tenant."""


class WrongThread(TokenRefused):
    """It was made for another thread (a session, in some frameworks)."""


class WrongVersion(TokenRefused):
    """It was made by another version of the application, or of the token format."""


class ExpiredToken(TokenRefused):
    """Its time is over."""


class UsedToken(TokenRefused):
    """It, or another token with the same one-time id, has been spent."""

"""Names without their letter case and spaces, so that a person can find them as they type them.

Rows are found by digests of what `fold` gives, so it must never change.
"""

import re
import unicodedata

from outlive.base.names import digest

UNSEEN = r"\xad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff"
"""For a class of a pattern: what takes no room on a page, and is copied along with it."""

_BLANKS = re.compile(rf"[\s{UNSEEN}]+")
_ESCAPE = re.compile("%([0-7][0-9a-f])")


def fold(name: str) -> str:
    if not name.isascii():
        name = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold())
        # Turkish pairs its two letters I otherwise, so all of them count as one.
        name = name.replace("i\u0307", "i").replace("\u0131", "i")
        return unicodedata.normalize("NFC", _BLANKS.sub("", name))
    return "".join(name.lower().split())


def fold_intent(intent: str) -> str:
    """An intent escapes the separators in its values, which a person may type as they are."""
    folded = fold(intent)
    if "%" not in folded:
        return folded
    return fold(_ESCAPE.sub(lambda found: chr(int(found[1], 16)), folded))


def folded_key(kind: str, tenant: str, name: str | None) -> bytes | None:
    """The digest that the name would have if it were folded.

    None if it is folded already: its own digest then finds it, and its row is in no further index.
    """
    if name is None:
        return None
    folded = fold_intent(name) if kind == "intent" else fold(name)
    return None if folded == name else digest(kind, tenant, folded)

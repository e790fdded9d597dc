"""What a person may have meant by the text that they typed or pasted."""

import re

from outlive.base.folded_names import UNSEEN, fold

_UNSEEN = re.compile(f"[{UNSEEN}]")
_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\xab\xbb\u2039\u203a"
_ESCAPE = re.compile("%[0-9a-f]{2}", re.IGNORECASE)
_FIRST_WORD = re.compile(r"([^\W_]*[\W_]?)(.*)", re.DOTALL)


def tidied(text: str) -> str:
    """Without what pasting adds: quotes, and spaces that are doubled, unseen or around it."""
    return " ".join(_UNSEEN.sub("", text).split()).strip(f"{_QUOTES} ")


def folds(text: str) -> list[str]:
    """The quotes may be the name's own."""
    return list(dict.fromkeys(filter(None, (fold(tidied(text)), fold(text)))))


def guesses(text: str) -> list[str]:
    """The likeliest first. An earlier release stored no folded names, so only these find them."""
    spaced = tidied(text)
    forms = spaced.replace(" ", ""), spaced, re.sub(" ?: ?", ":", spaced)
    found = [case(form) for case in (str, str.lower, str.upper, str.title) for form in forms]
    for form in forms:
        head, rest = _FIRST_WORD.findall(form)[0]
        heads = head.lower(), head.capitalize(), head.upper()
        found += [one + other for one in heads for other in (rest.upper(), rest.lower(), rest)]
    escaped = [_ESCAPE.sub(lambda escape: escape[0].upper(), one) for one in found]
    return list(dict.fromkeys(filter(None, found + escaped)))

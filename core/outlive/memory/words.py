"""Text as terms: the same on every database, and with no syntax for a query to get wrong.

A term is a 64-bit digest, so it has one size. An encrypted ledger keys it: see `keyed_terms`.
"""

import functools
import hashlib
import itertools
import re
import threading
import unicodedata
from datetime import datetime

import Stemmer

from outlive.memory.english import BASE_FORMS, FUNCTION_WORDS, MONTHS

MAX_QUERY_TERMS = 480

# Chinese characters and Korean syllables, of which one alone can be a word.
_IDEOGRAPHS = "\u3005\u3400-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U000323af"
# With kana, Thai, Lao, Burmese and Khmer: scripts in which spaces do not delimit words.
_UNSPACED = _IDEOGRAPHS + "\u3041-\u30fa\u30fc-\u30ff\u0e01-\u0edf\u1000-\u109f\u1780-\u17d3"
_ASCII_WORD = re.compile("[a-z0-9]+")
_DAY = re.compile(r"0?(\d\d?)(?:st|nd|rd|th)?")
_ISO_DATE = re.compile(r"\b\d{4}-(0[1-9]|1[0-2])-(\d\d)")
_PLAIN = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_local = threading.local()  # a stemmer has state


@functools.cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str], re.Pattern[str]]:
    marks = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
    letter = rf"[^\W_{_UNSPACED}]"
    # Latin and Greek accents, and the vowel signs that Hebrew and Arabic mostly leave out.
    accents = "(?<![\u0400-\u04ff])[\u0300-\u036f]+|[\u05b0-\u05bd\u05c1\u05c2\u064b-\u0652]"
    return (
        re.compile(accents),
        re.compile(f"([{_UNSPACED}]+)|({letter}(?:{letter}|(?![{_UNSPACED}])[{marks}])*)"),
        re.compile(f"[{_IDEOGRAPHS}]"),
    )


def split(text: str) -> list[str]:
    """The words of `text`, without case or accents. Unspaced text gives overlapping pairs."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    accents, word, ideograph = _patterns()
    bare = accents.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_PLAIN)
    words = []
    for unspaced, spaced in word.findall(unicodedata.normalize("NFC", bare)):
        if len(unspaced) > 1:
            words += [a + b for a, b in itertools.pairwise(unspaced)] + ideograph.findall(unspaced)
        else:
            words.append(unspaced or spaced)
    return words


def _stem(word: str) -> str:
    language = "russian" if "\u0400" <= word[0] <= "\u04ff" else "english"
    if not hasattr(_local, language):
        setattr(_local, language, Stemmer.Stemmer(language, 0))
    return str(getattr(_local, language).stemWord(BASE_FORMS.get(word, word)))


def _digest(stem: str) -> int:
    return int.from_bytes(hashlib.blake2b(stem.encode(), digest_size=8).digest(), signed=True)


@functools.lru_cache(maxsize=2**16)
def _term(word: str) -> int:
    # Kept apart from stems, or "willing" and "cans" would find every "will" and "can".
    return _digest(f" {word}" if word in FUNCTION_WORDS else _stem(word))


def terms(text: str, happened_at: datetime | None = None) -> list[int]:
    found = [_term(word[:100]) for word in split(text)]
    if happened_at is not None:
        month = MONTHS[happened_at.month - 1]
        found += [_term(month), _term(str(happened_at.year)), _day(month, happened_at.day)]
    return found


def _day(month: str, day: int | str) -> int:
    return _digest(f"{month} {int(day)}")


def query_terms(query: str) -> list[int]:
    words = split(query)
    telling = [word for word in words if word not in FUNCTION_WORDS]
    found = [_term(word[:100]) for word in telling or words]
    for pair in itertools.pairwise(telling):
        for month, day in (pair, pair[::-1]):
            if month in MONTHS and (number := _DAY.fullmatch(day)):
                found.append(_day(month, number[1]))
    found += [_day(MONTHS[int(month) - 1], day) for month, day in _ISO_DATE.findall(query)]
    return list(dict.fromkeys(found))[:MAX_QUERY_TERMS]

"""A transcript's quick ways to append and to parse give what the general ones do."""

import datetime
import functools

import pytest

from outlive.history.threads import ThreadOwnedByAnother
from outlive.history.transcripts import Transcript

ODD = [
    [float("nan"), float("inf"), -float("inf"), -0.0, 5e-324, 0.1 + 0.2, 1e22, 1.0],
    [2**63, -(10**300), True, None, {}],
    "".join(map(chr, range(0x300))) + "\u2028\U0001f600",
    'It costs $5, or {"$":"set"}',
    {"$": "a key like the tag"},
    "\ud83d\ude00 \udfff",
    (datetime.date(2020, 1, 2), b"\xff"),
    functools.reduce(lambda inner, _: [inner], range(220), []),
]


def test_odd_values_come_back_as_they_were_alone_and_together(ledger):
    transcript = Transcript(ledger._store, "test", "t")
    for value in ODD:
        transcript.append([value])
        assert ascii(transcript.read(1)) == ascii([value])
    assert ascii(transcript.read()) == ascii(ODD)


def test_single_appends_and_batches_share_one_numbering_and_one_user(ledger):
    anyones, anns, bobs = (Transcript(ledger._store, "test", "t", u) for u in (None, "ann", "bob"))
    anyones.append([1])
    anns.append([2])
    with pytest.raises(ThreadOwnedByAnother):
        bobs.append([0])
    anns.append([3, 4])
    anns.append([5])

    tail = anns.tail(None)
    assert tail.values == [seq for seq, _ in tail.rows] == [1, 2, 3, 4, 5]

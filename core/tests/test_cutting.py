"""Finding one content under its encodings, and giving back exactly the bytes that were cut."""

import base64
import json
import random

import pytest

from outlive.db import envelope
from outlive.db.large import boundaries
from outlive.db.large.frames import Frame

IMAGE = random.Random(1).randbytes(150_001)
TEXT = "".join(random.Random(2).choices('ab é😀\n"\\\x01', k=100_000))


def dumps(value, **options):
    return json.dumps(value, **options).encode()


def in_msgpack(kind, content):
    return b"\x81\xa4data" + kind + len(content).to_bytes(4) + content + b"\xc0"


def pieces(data):
    tree, found = boundaries.cut(data)
    assert boundaries.join(json.loads(json.dumps(tree)), found) == data
    return found


def test_an_image_is_the_same_piece_in_every_encoding():
    standard, safe = base64.b64encode(IMAGE).decode(), base64.urlsafe_b64encode(IMAGE).decode()
    for data in (
        dumps({"a": standard, "b": safe, "c": safe.rstrip("=")}),
        dumps([json.dumps({"url": f"data:image/png;base64,{standard}"})]),
        dumps(str({"image": standard})),
        b"msgpack\0" + in_msgpack(b"\xc6", IMAGE),
        in_msgpack(b"\xdb", standard.encode()),
        dumps(base64.b64encode(in_msgpack(b"\xc6", IMAGE)).decode()),
        b'{"mime_type":"image/png"}\n' + IMAGE,
    ):
        assert pieces(data) == [IMAGE]


def test_a_text_is_the_same_piece_however_it_is_escaped():
    for data in (
        dumps(TEXT),
        dumps({"text": TEXT}, ensure_ascii=False),
        dumps([json.dumps({"text": TEXT}, ensure_ascii=False)]),
        in_msgpack(b"\xdb", TEXT.encode()),
    ):
        assert pieces(data) == [TEXT.encode()]


def test_rows_are_the_same_piece_whatever_is_around_them():
    rows = [{"id": n, "tags": [{"name": f'a]"{n}\\'}]} for n in range(4000)]
    for value in (
        rows,
        {"value": rows},
        [{"a": ["}"], "b": {"rows": rows}}, 1],
        [json.dumps([rows])],
    ):
        assert pieces(dumps(value)) == [dumps(rows)]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_is_cut_is_joined_to_the_same_bytes(seed):
    chance = random.Random(seed)
    short = [
        b'"',
        b"\\",
        b"=",
        b"\\u00E9",
        b"\\ud83d",
        b"\\/",
        b"\xed\xa0\xbd",
        b"\xff",
        b"{}\n",
        b"B",
    ]
    short += [b"\xc6\x00\x01\x00\x00", b"\xdb\x00\x01\x00\x01", b"\x91", b"json\0", b"-", b"+"]
    short += [b"[", b"[{", b"}]", b"]"]
    long = [
        b"[1]," * 20_000,
        b"A" * 70_000,
        b"\\\\" * 40_000,
        b"\\n" * 40_000,
        base64.b64encode(IMAGE[:60_000]),
    ]
    for _ in range(30):
        chosen = chance.choices(short, k=5) + chance.choices(long, k=2) + [b'"'] * 2
        pieces(b"".join(chance.sample(chosen, len(chosen))))


def test_the_stored_format_does_not_change():
    tree = ['["",""]', [2, "base64url", [0]], [5, "ascii", ["Ã©"]]]
    assert boundaries.join(tree, [b"\xfb\xff"]) == b'["-_8","\\u00e9"]'
    frame = Frame([b"k"], tree, "digest")
    assert (frame.pack()[:1], Frame.unpack(frame.pack())) == (b"\x10", frame)
    assert Frame.unpack(envelope.FRAME + frame.pack()[2:]) is None

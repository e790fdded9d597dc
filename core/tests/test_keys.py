import base64
import hmac
import subprocess
import sys
import traceback

import pytest

from outlive import generate_key
from outlive.db.keys import BadKey, NoKey, keyring, require_keyring

SECRET = base64.urlsafe_b64encode(bytes(range(32))).decode()
OTHER = base64.b64encode(bytes(range(224, 256))).decode()


@pytest.mark.parametrize(
    "given",
    [
        f"new:{SECRET},old:{OTHER}",
        f" new:{SECRET.rstrip('=')} ,\n old:{OTHER},\n",
        f"new:{SECRET},old:{OTHER}".encode(),
        f"\ufeffnew:{SECRET}\r\nold:{OTHER}\r\n",
        f"new:{SECRET}\r\nold:{OTHER}\r\n".encode("utf-8-sig"),
        f"new:{SECRET}\r\nold:{OTHER}\r\n".encode("utf-16"),
        f'"new:{SECRET},old:{OTHER}"',
        [f"new:{SECRET}", f"old:{OTHER}"],
        {"new": SECRET, "old": OTHER.encode()},
    ],
    ids=["text", "untidy", "bytes", "bom", "bom-bytes", "utf-16", "quoted", "list", "mapping"],
)
def test_the_first_key_writes_and_all_are_found_by_id(given):
    ring = keyring(given)
    assert [key.id for key in ring] == ["new", "old"]
    assert ring.primary.derive("x") == keyring(SECRET).primary.derive("x")
    assert ring.get("old").derive("x") == keyring(OTHER).primary.derive("x")
    assert ring.get("older") is None
    assert keyring(ring) is ring


def test_the_environment_is_read_only_when_nothing_is_given(monkeypatch):
    assert keyring(None) is None
    monkeypatch.setenv("OUTLIVE_KEYS", " \n")
    assert keyring(None) is None
    monkeypatch.setenv("OUTLIVE_KEYS", generate_key("env"))
    assert keyring(None).primary.id == "env"
    assert keyring(generate_key("given")).primary.id == "given"
    for empty in ("", [], {}):
        with pytest.raises(NoKey):
            keyring(empty)


def test_no_key_is_an_error_that_says_how_to_make_one():
    with pytest.raises(NoKey, match=r"Signing needs a key.*OUTLIVE_KEYS.*generate_key"):
        require_keyring(None, "Signing")


def test_generated_keys_differ_in_id_and_secret():
    first, second = keyring([generate_key(), generate_key()])
    assert first.derive("x") != second.derive("x")


def test_a_key_without_an_id_is_named_after_its_fingerprint():
    assert keyring(SECRET).primary.id == keyring(f"a:{SECRET}").primary.fingerprint


def test_each_purpose_gets_its_own_bytes_by_hkdf():
    key = keyring(SECRET).primary
    extracted = hmac.digest(bytes(32), bytes(range(32)), "sha256")
    for purpose in ("signing", "storage"):
        expected = hmac.digest(extracted, f"outlive {purpose}\1".encode(), "sha256")
        assert key.derive(purpose) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (f"a:{SECRET[:30]}", "Key 1 of keys= is too short"),
        (f"a:{OTHER},b:{SECRET}!", "Key 2 of keys= is not `id:secret`"),
        (f"{SECRET}:name", "too short"),
        (f"{SECRET}:{OTHER}", "needs an id"),
        (f"a.b:{SECRET}", "needs an id"),
        ({1: SECRET}, "needs an id"),
        (f"a:{SECRET},a:{OTHER}", "same id"),
        ([None], "not NoneType"),
        (42, "not int"),
    ],
    ids=range(9),
)
def test_a_bad_key_is_refused_without_being_shown(given, cause):
    with pytest.raises(BadKey, match=cause) as refused:
        keyring(given)
    assert SECRET[:12] not in "".join(traceback.format_exception(refused.value))


def test_a_repr_shows_ids_only():
    ring = keyring({"new": SECRET, "old": OTHER})
    assert (repr(ring), repr(ring.primary)) == ("<Keyring new, old>", "<Key new>")


def test_cryptography_is_not_loaded_until_a_key_is_used():
    code = (
        "import sys, outlive, outlive.tokens; from outlive.db.keys import keyring;"
        "key = keyring(outlive.generate_key()).primary; print('cryptography' in sys.modules);"
        "key.derive('x'); print('cryptography' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"False", b"True"]

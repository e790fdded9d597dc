import base64
import multiprocessing
from datetime import timedelta
from types import SimpleNamespace

import pytest

from outlive import Ledger, generate_key
from outlive.db.keys import keyring
from outlive.errors import UsageError
from outlive.tokens import (
    AlteredToken,
    ExpiredToken,
    TokenRefused,
    Tokens,
    UnsignedToken,
    UsedToken,
    WrongThread,
    WrongTokenKey,
    WrongUser,
    WrongVersion,
    operations,
)
from outlive.tokens.tables import spent

KEY = generate_key("k1")
PAYLOAD = b"a secret\n\0\xff"
ANN = {"thread": "t1", "user": "ann"}


def make(ledger=None, keys=KEY, kind="test", **options):
    return Tokens((ledger or Ledger(":memory:"))._store, keyring(keys), kind, **options)


def issue(tokens, once="pause", **changes):
    return tokens.issue(PAYLOAD, once=once, **{**ANN, **changes})


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_token_can_be_read_without_the_key_only_if_encryption_is_off(encrypt):
    token = issue(make() if encrypt else make(encrypt=False))
    body = base64.urlsafe_b64decode(token.split(".")[4] + "==")
    assert (PAYLOAD in body, b'"ann"' in body) == (not encrypt, not encrypt)
    for sent in (token, f"{token}\n", token.encode()):
        assert make().verify(sent, **ANN).payload == PAYLOAD


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_token_that_is_changed_or_cut_anywhere_is_refused(encrypt):
    tokens = make(encrypt=encrypt)
    token = issue(tokens)
    body = len(".".join(token.split(".")[:4])) + 1
    for at, old in enumerate(token):
        for new in {"A", "s", "é", "\ud800", ""} - {old}:
            with pytest.raises(AlteredToken if at >= body and old != "." else TokenRefused):
                tokens.verify(token[:at] + new + token[at + 1 :], **ANN)
        with pytest.raises(TokenRefused):
            tokens.verify(token[:at], **ANN)


def test_what_has_no_signature_is_refused_as_unsigned():
    signed = issue(make()).rpartition(".")[0]
    for given in ('{"state": 1}', {"state": 1}, "", None, signed, f"{signed}."):
        with pytest.raises(UnsignedToken):
            make().verify(given, **ANN)


def test_an_old_key_reads_for_as_long_as_it_is_on_the_ring():
    new = generate_key("k2")
    old_token, new_token = issue(make()), issue(make(keys=[new, KEY]))
    assert make(keys=[new, KEY]).verify(old_token, **ANN).payload == PAYLOAD
    assert make(keys=new).verify(new_token, **ANN).payload == PAYLOAD
    with pytest.raises(WrongTokenKey, match="'k1', which is not among"):
        make(keys=new).verify(old_token, **ANN)
    with pytest.raises(WrongTokenKey, match="'k1', which has another secret"):
        make(keys=generate_key("k1")).verify(old_token, **ANN)


@pytest.mark.parametrize(
    ("options", "asked", "error"),
    [
        ({}, {"user": "bob"}, WrongUser),
        ({}, {"user": None}, WrongUser),
        ({"ledger": Ledger(":memory:").scoped("acme")}, {}, WrongUser),
        ({}, {"thread": "t2"}, WrongThread),
        ({"kind": "other"}, {}, WrongThread),
        ({"version": "2"}, {}, WrongVersion),
    ],
)
def test_a_token_is_refused_anywhere_but_where_it_was_made(options, asked, error):
    with pytest.raises(error) as refused:
        make(**options).verify(issue(make()), **{**ANN, **asked})
    assert "ann" not in str(refused.value)
    assert "t1" not in str(refused.value)


def test_a_token_lasts_48_hours_unless_told_otherwise(monkeypatch):
    clock = SimpleNamespace(now=0, time=lambda: clock.now)
    monkeypatch.setattr(operations, "time", clock)
    lasting = {
        60: issue(make(), expires_in=60),
        3600: issue(make(expires_in=timedelta(hours=1))),
        48 * 3600: issue(make()),
    }
    for end, token in lasting.items():
        clock.now = end - 1
        make().verify(token, **ANN)
        clock.now = end
        with pytest.raises(ExpiredToken, match="expired at 1970"):
            make().verify(token, **ANN)


@pytest.mark.parametrize(
    "bad", [{"expires_in": 0}, {"expires_in": -1}, {"thread": None}, {"user": 7}, {"user": ""}]
)
def test_a_token_that_could_never_load_is_not_issued(bad):
    with pytest.raises(UsageError):
        issue(make(), **bad)


def test_a_one_time_id_is_spent_once_and_again_only_for_its_claim(ledger):
    tokens = make(ledger)

    def token(once):
        return tokens.verify(issue(tokens, once), **ANN)

    tokens.check_unspent(token("a"))
    tokens.spend(token("a"))
    tokens.spend(token("b"), "request-1")
    for attempt in (tokens.check_unspent, tokens.spend):
        attempt(token("b"), "request-1")
        for once, claim in [("a", None), ("a", "request-1"), ("b", None), ("b", "request-2")]:
            with pytest.raises(UsedToken):
                attempt(token(once), claim)


def test_threads_and_tenants_spend_their_own_ids_and_store_no_name(ledger):
    for view, thread in [(ledger, "t1"), (ledger, "t2"), (ledger.scoped("acme"), "t1")]:
        tokens = make(view)
        token = tokens.verify(issue(tokens, thread=thread), thread=thread, user="ann")
        tokens.spend(token, "request-1")
    rows = ledger._store.database.backend.read(lambda tx: tx.find(spent), True)
    assert [(len(row.key), len(row.claim)) for row in rows] == [(20, 20)] * 3


def test_of_four_processes_that_race_for_a_token_one_gets_it(url):
    fork = multiprocessing.get_context("fork")
    together, winners = fork.Barrier(4), fork.SimpleQueue()
    issued = [issue(make(), once=str(n)) for n in range(5)]

    def race():
        tokens = make(Ledger(url))
        for n, token in enumerate(issued):
            together.wait(60)
            try:
                tokens.spend(tokens.verify(token, **ANN))
            except UsedToken:
                continue
            winners.put(n)

    children = [fork.Process(target=race) for _ in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
    winners.put(None)
    assert sorted(iter(winners.get, None)) == [0, 1, 2, 3, 4]

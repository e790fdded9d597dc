"""What a durable turn stores is compressed, unless it may be encrypted."""

import random

import pytest
from desk import completed
from reading import rows

from outlive import Ledger, generate_key
from outlive.db import envelope, payloads
from outlive.db.declared import metadata
from outlive_conformance.protocol import Message

WORDS = " ".join(random.Random(0).choices(["refund", "order", "the", "parcel", "late"], k=200))


def places_with_it_as_it_is(ledger):
    return {
        str(column)
        for table in metadata.sorted_tables
        for column in payloads.columns(table)
        for row in rows(ledger, table.name)
        if WORDS.encode() in (getattr(row, column.name) or b"")
    }


@pytest.mark.slow
def test_no_copy_of_a_turns_text_is_stored_as_it_is(desk):
    async def model(shown):
        return Message("assistant", WORDS)

    assert completed(desk.start(desk.agent(model=model), text=WORDS)).text == WORDS
    assert places_with_it_as_it_is(desk.ledger) == set()
    assert [one.text for one in desk.ledger.threads.messages("t1")] == [WORDS] * 2


@pytest.mark.parametrize("keys", [None, generate_key()], ids=["no keys", "keys"])
def test_a_short_value_is_not_compressed_in_a_ledger_with_keys(keys):
    with Ledger(":memory:", keys=keys) as ledger:
        ledger.job(lambda text: text, name="echo").run_sync(WORDS)
        [content] = rows(ledger, "outlive_run_contents")
        assert WORDS.encode() in envelope.unseal(content.input)
        assert bool(places_with_it_as_it_is(ledger)) == bool(keys)

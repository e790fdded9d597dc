"""Threads and revocation from the command line. On both databases."""

import pytest
from chatting import Chat, calls, says

from outlive import current_run

pytestmark = pytest.mark.slow


def test_a_thread_is_read_forked_withheld_and_deleted(outlive, ledger):
    async def read():
        await current_run().cite.aio("doc:42")
        return "Zanzibar"

    def model(request, add):
        return calls("read") if request[-1].role == "user" else says("It says \x1b[2JZanzibar")

    Chat(ledger, model, read).run_sync("Read it", thread="t1", user="ann")
    outlive("threads list --user ann").has("t1 ann", "It says \\x1b[2JZanzibar")
    outlive("threads messages t1").has("1.0 user Read it", "2.0 assistant read({})")
    outlive("threads fork t1 --at 4.0 --to t2").has("Thread t2 is a fork of t1.")
    for refused in ("threads fork t1 --to t2", "threads delete t1", "revoke doc:42 --yes"):
        assert outlive(refused).code == 1
    outlive("revoke doc:42 --user ann --yes").has("Withheld from ann in tenant default: runs 1")
    forked = outlive("threads messages t2 --json").json["items"]
    assert [message["withheld"] for message in forked] == [False, False, True]
    outlive("threads delete t1 --yes").has("Removed of thread t1: runs 1, threads 1.")
    outlive("audit").has("forked thread t1 as t2", "deleted thread t1", "revoked a source")
    assert [thread.id for thread in ledger.threads.list()] == ["t2"]

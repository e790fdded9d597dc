"""`ledger.threads` and `ledger.revoke` at their edges. The adapters' tests are in conformance."""

import asyncio
import random

import pytest
from chatting import Chat, calls, says
from working import work_off_sync

from outlive import ConfigurationError, Message, NotFound, ThreadExists, UsageError, current_run
from outlive.adapter import Transcript, flow, store_of
from outlive.citations.tables import citations
from outlive.citations.withholding import REPLY, RESULT

pytestmark = pytest.mark.slow

SECRET = "The merger with Zanzibar closes in May."


async def read():
    await current_run().cite.aio("doc:42")
    return SECRET


class Reader(Chat):
    """It reads when it is told to, and otherwise says what it was told to."""

    def __init__(self, ledger):
        super().__init__(ledger, self.answer, read)
        self.requests = []

    def answer(self, request, add):
        self.requests.append([message.text for message in request])
        if request[-1].text == "Read":
            return calls("read", f"c{len(self.requests)}")
        return says(f"In short: {request[-1].text}")

    def say(self, text, thread="t1"):
        return self.run_sync(text, thread=thread, user="ann")


def add(ledger, thread, *messages):
    stored = [message.model_dump(exclude_defaults=True, mode="json") for message in messages]
    Transcript(store_of(ledger), "chat", thread, "ann").append(stored)


def log(ledger):
    return flow.run(store_of(ledger).read(lambda tx: tx.all(citations.select())))


def test_quotes_and_replies_that_code_has_written_are_withheld_and_later_ones_are_not(ledger):
    chat = Reader(ledger)
    chat.say("Read")
    summary = Message(role="user", text=f"Summary: <{SECRET}>, then <In short: {SECRET}>")
    add(ledger, "t1", says("Put another way: Zanzibar"), summary)
    ledger.revoke("doc:42", user="ann")
    chat.say("Next")
    add(ledger, "t1", says("A footer"))
    chat.say("Last")
    assert chat.requests[-1] == [
        *["Read", "", RESULT, REPLY, REPLY, f"Summary: <{REPLY}>, then <{REPLY}>"],
        *["Next", "In short: Next", "A footer", "Last"],
    ]


def test_a_reply_that_was_being_written_during_the_revocation_is_withheld(ledger):
    async def model(request, add):
        if request[-1].role == "user":
            return calls("read")
        await ledger.revoke.aio("doc:42", user="ann")
        return says("Zanzibar")

    Chat(ledger, model, read).run_sync("Go", thread="t1", user="ann")
    assert [m.text for m in ledger.threads.messages("t1")] == ["Go", "", RESULT, REPLY]


def test_a_fork_from_before_a_citation_withholds_nothing(ledger):
    chat = Reader(ledger)
    chat.say("Hello"), chat.say("Read")
    ledger.threads.fork("t1", at=ledger.threads.messages("t1")[2].id, to="t2")
    chat.say("Other", "t2")
    assert ledger.revoke("doc:42", user="ann").runs == 1
    assert not any(message.withheld for message in ledger.threads.messages("t2"))


def test_the_log_grows_with_the_thread_and_goes_with_it(ledger):
    chat = Reader(ledger)
    chat.say("Hello", "t0")
    assert log(ledger) == []
    for thread in ("t1", "t2", "t3"):
        for _ in range(3):
            chat.say("Read", thread)
    assert len(log(ledger)) == 3 * (3 * 4 - 1)
    ledger.threads.delete("t1")
    assert len(log(ledger)) == 2 * (3 * 4 - 1)
    ledger.prune(older_than=0)
    assert log(ledger) == []
    chat.say("Read")
    assert ledger.erase(user="ann").other["citations"] == 3


async def test_no_memory_slips_between_a_revocation_and_the_runs_that_store_them(ledger):
    @ledger.job
    async def note(number):
        await current_run().cite.aio("doc:42")
        await begun.wait()
        await ledger.memory.remember.aio(SECRET, space=f"s{number}")

    begun = asyncio.Barrier(13)
    runs = asyncio.gather(*(note.run(number, user="ann") for number in range(12)))
    await begun.wait()
    await ledger.revoke.aio("doc:42", user="ann")
    await runs
    found = [ledger.memory.list(user="ann", space=f"s{number}")[0] for number in range(12)]
    assert {memory.text for memory in found} == {REPLY}
    assert [one.text for one in ledger.memory.versions(found[0].id)] == [SECRET, REPLY]


def test_ids_may_be_as_long_as_any(ledger):
    long = "".join(chr(random.Random(n).randrange(0x10000, 0x20000)) for n in range(1024))
    chat = Reader(ledger)
    chat.run_sync("Read", thread=long, user=long, run_id=long)
    fork = ledger.threads.fork(long, to=long[::-1])
    assert ledger.revoke("doc:42", user=long).runs == 1
    assert [thread.id for thread in ledger.threads.list(user=long)] == [fork.id, long]


def test_bad_input_is_refused_and_changes_nothing(ledger):
    chat, threads = Reader(ledger), ledger.threads
    chat.say("Hello")
    chat.enqueue_sync("Soon", thread="queued")
    for error, call in [
        (NotFound, lambda: threads.get("t2")),
        (NotFound, lambda: threads.fork("t1", at="9.9")),
        (ThreadExists, lambda: threads.fork("t1", to="t1")),
        (ThreadExists, lambda: threads.fork("t1", to="queued")),
        (UsageError, lambda: threads.fork("queued")),
        (UsageError, lambda: threads.fork("t1", to="")),
        (UsageError, lambda: threads.messages("t1", limit=0)),
        (UsageError, lambda: threads.messages("t1", after="x")),
        (UsageError, lambda: threads.list(after="x")),
        (UsageError, lambda: threads.delete(None)),
        (UsageError, lambda: ledger.revoke("", user="ann")),
    ]:
        with pytest.raises(error):
            call()
    assert [thread.id for thread in threads.list()] == ["queued", "t1"]


def test_a_thread_that_this_process_cannot_read_is_listed_and_can_be_deleted(ledger):
    Transcript(store_of(ledger), "other", "t1", "ann").append(["Hello"])
    assert [(thread.id, thread.preview) for thread in ledger.threads.list()] == [("t1", "")]
    with pytest.raises(ConfigurationError, match="no Archive"):
        ledger.threads.messages("t1")
    assert ledger.threads.delete("t1").threads == 1


def test_a_childs_thread_is_not_listed_and_goes_with_its_parents(ledger):
    chat = Reader(ledger)

    @ledger.job
    async def parent():
        await chat.run("Its own")
        await chat.run("Shared", thread="t1")

    chat.say("Hello")
    parent.run_sync(thread="top", user="ann")
    assert [thread.id for thread in ledger.threads.list(user="ann")] == ["t1"]
    removed = ledger.threads.delete("top")
    assert (removed.runs, removed.threads, len(ledger.threads.messages("t1"))) == (3, 1, 4)


def test_a_preview_looks_past_any_number_of_tool_calls(ledger):
    Reader(ledger)
    pair = calls("look"), Message(role="tool", text="seen", call_id="c1")
    add(ledger, "t1", Message(role="user", text="word\n" * 99), *pair * 30)
    assert ledger.threads.get("t1").preview == "word " * 40


def test_a_delete_reaches_what_handlers_and_undos_have_recorded(ledger):
    told = []
    ledger.on("wait.opened", "wait.closed", name="tell")(told.append)
    book = ledger.effect(lambda what: what, intent="{what}", name="book", undo=lambda e: e.result)

    @ledger.job
    def trip(what):
        book(what)
        current_run().ask(what)

    trip.run_sync("Zanzibar", thread="t1")
    ledger.effects.undo(ledger.effects.list()[0], by="ann")
    work_off_sync(ledger, trip)
    assert ledger.threads.delete("t1").runs == 3
    work_off_sync(ledger, trip)
    assert [(notice.status, notice.wait is None) for notice in told] == [
        ("open", False),
        ("withdrawn", True),
    ]
    steps = [ledger.runs.steps(run.id) for run in ledger.runs.list()]
    assert "Zanzibar" not in repr([ledger.runs.list(), ledger.effects.list(), steps])


def test_a_repeated_call_id_lets_nothing_through_when_a_later_call_is_gone(ledger):
    async def pin():
        await current_run().cite.aio("doc:42" if current_run().id == "r1" else "doc:7")
        return f"PIN of {current_run().id}"

    def model(request, add):
        return calls("pin", "call_0") if request[-1].role == "user" else says("Done")

    chat = Chat(ledger, model, pin)
    for run_id in ("r1", "r2"):
        chat.run_sync("Go", thread="t1", user="ann", run_id=run_id)
    ledger.revoke("doc:42", user="ann")
    assert [m.text for m in ledger.threads.messages("t1") if m.call_id] == [RESULT, "PIN of r2"]
    for _ in range(4):
        Transcript(store_of(ledger), "chat", "t1").pop()
    assert [m.text for m in ledger.threads.messages("t1") if m.call_id] == [RESULT]


def test_threads_of_one_name_are_listed_whoever_has_them(ledger):
    for framework, user in (("one", None), ("two", "ann"), ("three", "bob")):
        Transcript(store_of(ledger), framework, "t1", user).append(["Hello"])
    assert [thread.user for thread in ledger.threads.list()] == ["bob", "ann", None]
    with pytest.raises(UsageError, match="Several users"):
        ledger.threads.delete("t1")

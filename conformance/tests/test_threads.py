"""`ledger.threads`, on every adapter."""

import asyncio
from datetime import UTC, datetime

import pytest
from desk import Desk, completed, named, use
from paying import work_off
from reading import places_of

from outlive import NotFound, ThreadExists, ThreadOwnedByAnother, current_run

pytestmark = pytest.mark.slow


def said(desk, thread="t1"):
    return [
        (m.role, m.calls[0].name if m.calls else m.text)
        for m in desk.ledger.threads.messages(thread)
        if m.role != "system"
    ]


def shown(desk):
    return [m.calls[0].tool if m.calls else m.text for m in desk.requests[-1] if m.role != "system"]


def message(desk, text, thread="t1"):
    return next(m for m in desk.ledger.threads.messages(thread) if m.text == text)


FIRST = [
    *[("user", "One"), ("assistant", "mail")],
    *[("tool", "receipt for mail"), ("assistant", "Finished. receipt for mail")],
]
SECOND = [("user", "Two"), ("assistant", "Finished.")]


def two_turns(desk, **policy):
    agent = desk.agent(desk.effect("mail", **policy))
    completed(desk.start(agent, use("mail", what="Bo"), text="One"))
    completed(desk.start(agent, text="Two", run_id="r2"))
    return agent


def test_messages_are_neutral_and_come_a_page_at_a_time(desk):
    two_turns(desk)
    threads = desk.ledger.threads
    assert said(desk) == FIRST + SECOND
    everything = threads.messages("t1")
    call, result = (m for m in everything if m.calls or m.call_id)
    assert (call.calls[0].args, call.calls[0].id) == ({"what": "Bo"}, result.call_id)
    assert len({m.id for m in everything}) == len(everything)
    for newest_first in (False, True):
        pages = [threads.messages("t1", limit=2, newest_first=newest_first)]
        while after := pages[-1].cursor:
            pages.append(threads.messages("t1", limit=2, after=after, newest_first=newest_first))
        assert [m for page in pages for m in page] == everything[:: -1 if newest_first else 1]
        assert all(len(page) == 2 for page in pages[:-1]) and pages[-1]


def test_a_users_threads_are_listed_newest_first_with_a_preview(desk):
    agent, threads = two_turns(desk), desk.ledger.threads
    desk.start(agent, use("mail"), text="Other", run_id="r3", thread="t2")
    desk.start(agent, text="Bob's", run_id="r4", thread="t3", user="bob")
    agent.enqueue_sync("Not  yet\nbegun", thread="t4", user="ann", run_id="r5")
    assert [(t.id, t.preview, t.run_id, t.user) for t in threads.list(user="ann")] == [
        ("t4", "Not yet begun", "r5", "ann"),
        ("t2", "Finished. receipt for mail", None, "ann"),
        ("t1", "Finished.", None, "ann"),
    ]
    desk.start(agent, text="Three", run_id="r6")
    first = threads.list(limit=3)
    assert [t.id for t in (*first, *threads.list(after=first.cursor))] == ["t1", "t4", "t3", "t2"]
    assert threads.get("t1") == first[0]
    assert desk.ledger.scoped("acme").threads.list() == []
    for call in (threads.get, threads.messages, threads.fork, threads.delete):
        with pytest.raises(NotFound):
            call("t1", user="bob")


@pytest.mark.parametrize(
    ("at", "kept"),
    [
        ("One", []),
        ("receipt for mail", FIRST[:1]),
        ("Finished. receipt for mail", FIRST[:3]),
        ("Two", FIRST),
        (None, FIRST + SECOND),
    ],
)
def test_a_fork_has_what_came_before_a_message_and_goes_its_own_way(desk, at, kept):
    agent, threads = two_turns(desk), desk.ledger.threads
    fork = threads.fork("t1", at=at and message(desk, at).id, to="t2")
    assert (fork.id, fork.user, fork.origin, said(desk, "t2")) == ("t2", "ann", "t1", kept)
    with pytest.raises(ThreadOwnedByAnother):
        agent.run_sync("Mine", thread="t2", user="bob")
    completed(desk.start(agent, text="Edited", run_id="r3", thread="t2"))
    assert shown(desk) == [*(text for _, text in kept), "Edited"]
    assert said(desk) == FIRST + SECOND
    with pytest.raises(ThreadExists):
        threads.fork("t1", to="t2")
    threads.delete("t1")
    assert said(desk, "t2") == [*kept, ("user", "Edited"), ("assistant", "Finished.")]
    assert desk.sent == ["mail Bo"]


@pytest.mark.parametrize(
    "intent",
    ["mail:{what}", "mail:{run.thread}:{what}", lambda: current_run().thread],
    ids=["plain", "run", "function"],
)
def test_no_fork_repeats_a_spent_intent(desk, intent):
    agent, threads = two_turns(desk, intent=intent), desk.ledger.threads
    for source, name in (("t1", "t2"), ("t2", "t3")):
        threads.fork(source, at=message(desk, "One", source).id, to=name)
        completed(desk.start(agent, text="One", run_id=name, thread=name))
        assert said(desk, name) == FIRST
    assert desk.sent == ["mail Bo"]


def test_a_schedule_that_misses_a_fork_leaves_it_its_origin(desk):
    agent, threads = two_turns(desk, intent="mail:{run.thread}"), desk.ledger.threads
    threads.fork("t1", at=message(desk, "One").id, to="t2")
    agent.schedule_sync("Hi", name="nudge", at=datetime.now(UTC), thread="t2", user="bob")
    work_off(desk.ledger, agent)
    completed(desk.start(agent, text="One", run_id="t2", thread="t2"))
    assert desk.sent == ["mail Bo"]


def test_a_fork_does_not_resend_what_is_in_doubt_in_its_source(desk):
    agent = desk.agent(desk.effect("mail", raises=TimeoutError()), on_unknown="report")
    completed(desk.start(agent, use("mail"), text="One"))
    desk.ledger.threads.fork("t1", at=message(desk, "One").id, to="t2")
    completed(desk.start(agent, text="One", run_id="r2", thread="t2"))
    desk.ledger.threads.delete("t1")
    completed(desk.start(agent, text="One", run_id="r3", thread="t2"))
    assert desk.sent == ["mail"] and all("unknown" in told for told in desk.heard())


@pytest.mark.parametrize("gated", [True, False])
def test_a_fork_of_a_waiting_thread_has_neither_its_call_nor_its_wait(desk, gated):
    tool = desk.sender("mail") if gated else desk.effect("mail", approval=True)
    agent = desk.agent(tool, gated=["mail"] * gated)
    waiting = desk.start(agent, use("mail"), text="One")
    desk.ledger.threads.fork("t1", to="t2")
    completed(desk.start(agent, text="Two", run_id="r2", thread="t2"))
    assert (shown(desk), desk.sent) == (["One", "Two"], [])
    completed(desk.agree(agent, waiting))
    assert (said(desk), desk.sent) == (FIRST, ["mail"])


def test_after_a_delete_the_text_is_nowhere_and_nothing_can_be_repeated(desk):
    ledger, secret = desk.ledger, "Zanzibar"
    child = ledger.job(name="child")(lambda text: text)

    async def research(what: str) -> str:
        return (await child.run(what)).text

    tools = desk.effect("mail", intent=True), desk.effect("pay", approval=True)
    agent = desk.agent(*tools, named("research", research), live=True)
    rounds = use("mail", what=secret), use("research", what=secret)
    completed(desk.start(agent, *rounds, text=f"On {secret}"))
    waiting = desk.start(agent, use("pay", what=secret), text=f"Pay {secret}", run_id="r2")
    agent.enqueue_sync(f"Queued {secret}", thread="t1", user="ann", run_id="r3")
    completed(desk.start(agent, text="Kept", run_id="r4", thread="t2"))
    assert waiting.waits and len(places_of(ledger, secret)) > 5

    removed = ledger.threads.delete("t1")
    assert (removed.runs, removed.effects) == (4, 1)
    assert places_of(ledger, secret) == set()
    assert [run.id for run in ledger.runs.list()] == ["r4"]
    assert [thread.id for thread in ledger.threads.list()] == ["t2"]
    assert [(e.kind, e.status) for e in ledger.runs.events("r2")] == [("end", "cancelled")]
    assert desk.start(agent, text=f"On {secret}").removed
    completed(desk.start(agent, rounds[0], text="Afresh", run_id="r5"))
    assert said(desk)[0] == ("user", "Afresh")
    assert desk.sent == [f"mail {secret}"]


async def test_a_thread_that_is_deleted_under_its_run_does_not_come_back(desk):
    async def mail(what: str) -> str:
        await desk.ledger.threads.delete.aio(current_run().thread)
        return f"sent {what}"

    agent = desk.agent(desk.ledger.effect(named("mail", mail)))
    run = await asyncio.to_thread(desk.start, agent, use("mail", what="Zanzibar"), text="Zanzibar")
    assert (run.status, run.removed) == ("cancelled", True)
    assert places_of(desk.ledger, "Zanzibar") == set()


async def test_no_fork_repeats_a_spent_intent_under_the_frameworks_own_runner(ledger):
    from google.adk.runners import Runner
    from google.genai.types import UserContent

    from outlive_adk import OutlivePlugin, OutliveSessionService
    from outlive_conformance.harnesses import adk

    desk = Desk("adk", ledger)
    desk.script("Go", use("mail"))
    runner = Runner(
        app_name="clerk",
        agent=adk._agent(desk.blueprint(desk.effect("mail", intent="{run.thread}"))),
        session_service=OutliveSessionService(ledger),
        plugins=[OutlivePlugin(ledger)],
        auto_create_session=True,
    )
    for thread in ("t1", "t2"):
        if thread == "t2":
            ledger.threads.fork("t1", at=message(desk, "Go").id, to=thread)
        events = runner.run_async(user_id="ann", session_id=thread, new_message=UserContent("Go"))
        assert [event async for event in events]
    assert (desk.sent, desk.heard()) == (["mail"], ["receipt for mail"])


def test_a_forks_unknown_effect_is_nothing_to_the_next_owner_of_its_sources_name(desk):
    agent = desk.agent(desk.effect("mail", raises=TimeoutError()), on_unknown="report")
    desk.start(agent, text="Hi")
    desk.ledger.threads.fork("t1", to="t2")
    desk.ledger.threads.delete("t1")
    desk.start(agent, use("mail", what="Zanzibar"), text="Ann", run_id="r2", thread="t2")
    desk.start(agent, use("mail", what="Hello"), text="Bob", run_id="r3", user="bob")
    assert desk.sent == ["mail Zanzibar", "mail Hello"] and "Zanzibar" not in desk.heard()[0]


def test_a_waiting_fork_keeps_a_result_from_its_deleted_source_until_it_goes_too(desk):
    mail, threads = desk.effect("mail", intent=True), desk.ledger.threads

    async def work() -> str:
        receipt = await mail("Zanzibar")
        await current_run().ask.aio("Sure?")
        return receipt

    agent = desk.agent(named("work", work))
    completed(desk.agree(agent, desk.start(agent, use("work"))))
    threads.fork("t1", at=message(desk, "Go").id, to="t2")
    waiting = desk.start(agent, run_id="r2", thread="t2")
    threads.delete("t1")
    completed(desk.agree(agent, waiting))
    assert (desk.sent, desk.heard()) == (["mail Zanzibar"], ["receipt for mail"])
    threads.delete("t2")
    assert places_of(desk.ledger, "Zanzibar") == set()


@pytest.mark.parametrize("to", [None, "t2"])
def test_a_replay_finds_the_fork_that_it_has_made(desk, to):
    completed(desk.start(desk.agent()))
    made = []

    @desk.ledger.job
    def regenerate():
        made.append(desk.ledger.threads.fork("t1", to=to).id)
        current_run().ask("Go on?")

    completed(desk.agree(regenerate, regenerate.run_sync()))
    assert made == [to or made[0]] * 2

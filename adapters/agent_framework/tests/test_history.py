import itertools
import threading

import pytest
from agent_framework import (
    Agent,
    AgentSession,
    FileHistoryProvider,
    InMemoryHistoryProvider,
    Message,
    WorkflowCheckpoint,
)

from outlive import ThreadOwnedByAnother, UnstorableValue, UsageError
from outlive_agent_framework import (
    OutliveCheckpointStorage,
    OutliveHistoryProvider,
    OutliveSessionStore,
    durable,
)
from outlive_agent_framework.history import count_resent, may_resend

pytestmark = pytest.mark.filterwarnings("ignore:.*is experimental")


def said(messages):
    return [(m.role, [(c.type, c.text, c.result) for c in m.contents]) for m in messages]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_agent_is_asked_and_stores_what_it_would_with_the_file_store(
    ledger, world, refund, tmp_path, stream
):
    seen = []
    for provider in FileHistoryProvider(tmp_path / "stock"), OutliveHistoryProvider(ledger):
        model = world.model("m", [("refund", {"order": "A", "cents": 5})], "Done.")
        agent = Agent(model, tools=[refund(None)], context_providers=[provider])
        for text in "Refund A.", "Again.":
            running = agent.run(text, session=AgentSession(session_id="t"), stream=stream)
            await (running.get_final_response() if stream else running)
        seen.append((said(world.asked[-1]), said(await provider.get_messages("t"))))
    assert seen[0] == seen[1]
    assert len(seen[1][1]) == 8


async def test_a_thread_is_its_first_users_and_its_tenants(ledger, world):
    def session(**state):
        made = AgentSession(session_id="t")
        made.state.update(state)
        return made

    provider = OutliveHistoryProvider(ledger)
    by_login = OutliveHistoryProvider(ledger, user=lambda session: session.state["login"])
    await Agent(world.model("m", "Hi."), context_providers=[provider]).run(
        "I am Ann.", session=session(user_id="ann")
    )
    for other, state in (provider, {"user_id": "bob"}), (by_login, {"login": "bob"}):
        with pytest.raises(ThreadOwnedByAnother):
            await Agent(world.model("m", "Hi."), context_providers=[other]).run(
                "Who am I?", session=session(**state)
            )
    with pytest.raises(ThreadOwnedByAnother):
        await provider.for_user("bob").save_messages("t", [Message("user", ["Mine."])])
    assert world.events == ["m 0"]
    assert len(await provider.for_user("ann").get_messages("t")) == 2
    assert await OutliveHistoryProvider(ledger.scoped("acme")).get_messages("t") == []


async def test_a_batch_is_stored_whole_or_not_at_all(book):
    provider = OutliveHistoryProvider(book, skip_excluded=True)
    bad = Message("user", ["b"], additional_properties={"lock": threading.Lock()})
    with pytest.raises(UnstorableValue, match=r"messages\[1\]"):
        await provider.save_messages("t", [Message("user", ["a"]), bad])
    with pytest.raises(UsageError, match="list of Message"):
        await provider.save_messages("t", Message("user", ["a"]))
    bad.additional_properties = {"_excluded": True}
    await provider.save_messages("t", [bad, Message("user", ["c"])])
    assert [message.text for message in await provider.get_messages("t")] == ["c"]


async def test_resent_messages_are_dropped_as_by_the_framework_but_a_repeated_exchange_is_kept():
    words = [Message("user", ["a"]), Message("assistant", ["b"]), Message("user", message_id="1")]
    lists = [list(one) for n in (1, 2, 3) for one in itertools.product(words, repeat=n)]
    for history, batch in itertools.product(lists, lists):
        state = {"messages": list(history)}
        await InMemoryHistoryProvider().save_messages("t", batch, state=state)
        added = state["messages"][len(history) :]
        if not added and history[-1].message_id is None:
            added = batch
        assert batch[count_resent(history, batch) :] == added


async def test_the_history_is_left_unread_only_for_a_batch_that_can_resend_none_of_it(book):
    words = [Message(role, ["a"], message_id=id) for role in ("user", "tool") for id in (None, "1")]
    lists = [list(one) for n in (1, 2, 3) for one in itertools.product(words, repeat=n)]
    for batch in lists:
        assert may_resend(batch) == any(count_resent(history, batch) for history in lists)
    provider, (plain, named, *_) = OutliveHistoryProvider(book), words
    for batch in [plain], [plain], [named], [named, plain]:
        await provider.save_messages("t", batch)
    stored = await provider.get_messages("t")
    assert [message.message_id for message in stored] == [None, None, "1", None]


async def test_a_session_comes_back_with_its_state_to_its_user_only(ledger):
    store, session = OutliveSessionStore(ledger), AgentSession(session_id="s")
    for text in "first", "second":
        session.state = {"user_id": "ann", "draft": Message("user", [text])}
        await store.set("key", session)
    found = await OutliveSessionStore(ledger, user="ann").get("key")
    assert (found.session_id, found.state["draft"].text) == ("s", "second")
    with pytest.raises(ThreadOwnedByAnother):
        await OutliveSessionStore(ledger, user="bob").get("key")
    await store.delete("key")
    assert await store.get("key") is None


@pytest.mark.parametrize("is_durable", [False, True])
async def test_a_provider_that_only_keeps_a_copy_leaves_the_history_alone(book, world, is_durable):
    copies = [
        OutliveHistoryProvider(book, load_messages=False, source_id=name, store_outputs=outputs)
        for name, outputs in (("audit", True), ("inputs", False))
    ]
    providers = [OutliveHistoryProvider(book, user="ann"), *copies]
    agent, session = Agent(world.model("m", "Hi."), context_providers=providers), AgentSession()
    agent.name, session.state["user_id"], id = "a", "ann", session.session_id
    for text in "a", "b":
        if is_durable:
            await durable(agent, book).run(text, thread=id, user="ann")
        else:
            await agent.run(text, session=session)

    async def kept():
        return [[m.text for m in await one.get_messages(id)] for one in providers]

    assert await kept() == [["a", "Hi.", "b", "Hi."]] * 2 + [["a", "b"]]
    await book.erase.aio(user="ann")
    assert await kept() == [[], [], []]


async def test_inside_a_run_a_store_that_names_no_user_has_the_runs(book):
    history, sessions = OutliveHistoryProvider(book), OutliveSessionStore(book)
    checkpoints, found = OutliveCheckpointStorage(book), []

    async def look():
        for reading in (
            history.get_messages("t"),
            sessions.get("t"),
            checkpoints.get_latest(workflow_name="w"),
        ):
            try:
                found.append(bool(await reading))
            except ThreadOwnedByAnother:
                found.append("refused")

    @book.job
    async def work(writes):
        if writes:
            await history.save_messages("t", [Message("user", ["Mine."])])
            await sessions.set("t", AgentSession())
            await checkpoints.save(WorkflowCheckpoint("w", "graph"))
        await look()

    await work.run(True, user="ann")
    await work.run(False, user="bob")
    await book.erase.aio(user="ann")
    await look()
    assert found == [True] * 3 + ["refused", "refused", False] + [False] * 3

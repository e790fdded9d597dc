import codecs
import pickle

import pytest
from agent_framework import (
    Agent,
    AgentSession,
    CompactionProvider,
    FileCheckpointStorage,
    FileHistoryProvider,
    FileSessionStore,
    InMemoryHistoryProvider,
    Message,
    SlidingWindowStrategy,
    WorkflowCheckpoint,
)

from outlive import ThreadOwnedByAnother
from outlive.adapter import SourceError
from outlive.operating.importing import import_threads
from outlive_agent_framework import (
    OutliveCheckpointStorage,
    OutliveHistoryProvider,
    OutliveSessionStore,
    durable,
)
from outlive_agent_framework.importing import Importer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*is experimental")]
SAID = [Message("user", ["Grüße\u2028aus"]), Message("assistant", ["Köln €"], message_id="m")]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "stock"


async def move(folder, ledger, **options):
    report = await import_threads(Importer, folder, ledger, options=options)
    return report.copied, report.problems


async def said(provider, id):
    return [message.to_dict() for message in await provider.get_messages(id)]


@pytest.mark.parametrize("format", ["json", "msgpack"])
async def test_history_is_copied_once_goes_on_from_either_side_and_is_never_overwritten(
    ledger, folder, format
):
    theirs = FileHistoryProvider(folder, serialization_format=format)
    ours, ids = OutliveHistoryProvider(ledger), ["plain.id", "Ann/Ü 1"]
    for id in ids:
        await theirs.save_messages(id, SAID)
    assert await move(folder, ledger, user="ann") == (2, {})
    assert await move(folder, ledger) == (0, {})
    with pytest.raises(ThreadOwnedByAnother):
        await ours.for_user("bob").get_messages(ids[0])

    await theirs.save_messages(ids[1], [Message("user", ["There."])])
    await ours.save_messages(ids[0], [Message("user", ["Here."])])
    assert await move(folder, ledger) == (1, {})
    assert await said(ours, ids[1]) == await said(theirs, ids[1])
    await theirs.save_messages(ids[0], [Message("user", ["There."])])
    await theirs.save_messages("Long" * 50, SAID)
    differs, hashed = (await move(folder, ledger))[1].values()
    assert ("message 3 differs" in differs, "only a digest" in hashed) == (True, True)
    assert (await ours.get_messages(ids[0]))[-1].text == "Here."


async def test_a_file_as_an_editor_saves_it_is_read_and_a_damaged_one_is_refused_whole(
    book, folder
):
    await FileHistoryProvider(folder).save_messages("plain", SAID)
    await FileHistoryProvider(folder, serialization_format="msgpack").save_messages("cut", SAID)
    (folder / "cut.msgpack").write_bytes((folder / "cut.msgpack").read_bytes()[:-3])
    data = (folder / "plain.jsonl").read_bytes()
    whole = {
        "bom": codecs.BOM_UTF8 + data,
        "crlf": data.replace(b"\n", b"\r\n\r\n"),
        "wide": data.decode().encode("utf-16"),
        "unended": data.rstrip(),
    }
    damaged = {
        "torn": (data[: data.index("€".encode()) + 1], "Line 2 is cut short"),
        "middle": (data + b"{\n" + data, "Line 3 is not JSON"),
        "other": (data + b"[1]\n", "Line 3 is not a message"),
        "latin": (data.decode().encode("cp1252", "replace"), "not UTF-8"),
    }
    for name, content in (whole | {name: one[0] for name, one in damaged.items()}).items():
        (folder / f"{name}.jsonl").write_bytes(content)

    ours, (copied, problems) = OutliveHistoryProvider(book), await move(folder, book)
    assert copied == 5
    for name in whole:
        assert await said(ours, name) == [message.to_dict() for message in SAID]
    for name, (_, reason) in damaged.items():
        assert reason in problems[f"{name}.jsonl"]
        assert await said(ours, name) == []
    assert "Record 2 is cut short" in problems["cut.msgpack"]
    assert (await move(folder, book, torn="drop"))[0] == 2
    assert await said(ours, "torn") == await said(ours, "cut") == [SAID[0].to_dict()]


@pytest.mark.parametrize("format", ["json", "msgpack"])
async def test_a_session_that_waits_for_approval_goes_on_from_the_ledger(
    book, folder, world, refund, format
):
    model = world.model("m", [("refund", {"order": "A", "cents": 5})], "Done.")
    tools = [refund(None, approval_mode="always_require")]
    theirs, session = FileSessionStore(folder, serialization_format=format), AgentSession()
    await theirs.set("Key", session)
    assert await move(folder, book) == (1, {})
    session.state["user_id"] = "ann"
    [asked] = (await Agent(model, tools=tools).run("Refund.", session=session)).user_input_requests
    await theirs.set("Key", session)
    assert await move(folder, book) == (1, {})

    ours = OutliveSessionStore(book, user="ann")
    agent = Agent(model, tools=tools, context_providers=[OutliveHistoryProvider(book)])
    moved = await ours.get("Key")
    await agent.run(Message("user", [asked.to_function_approval_response(True)]), session=moved)
    assert (world.events, world.asked[-1][0].text) == (["m 0", "refund A 5", "m 1"], "Refund.")
    await ours.set("Key", moved)
    assert await move(folder, book) == (0, {})

    session.state["later"] = True
    await theirs.set("Key", session)
    [problem] = (await move(folder, book))[1].values()
    assert "with other state" in problem
    assert "later" not in (await ours.get("Key")).state


async def test_a_workflow_is_copied_in_order_unless_any_of_its_checkpoints_is_pickled(
    ledger, folder, monkeypatch
):
    theirs, ours = FileCheckpointStorage(folder), OutliveCheckpointStorage(ledger, user="ann")
    for id, before, year in ("c", None, 2001), ("b", "c", 2000), ("a", "b", 2001):
        made = WorkflowCheckpoint("plain", "g", id, before, f"{year}-01-01", state={"at": id})
        await theirs.save(made)
    await theirs.save(WorkflowCheckpoint("rich", "g", "x"))
    await theirs.save(WorkflowCheckpoint("rich", "g", "y", "x", state={"said": SAID}))
    monkeypatch.setattr(pickle, "Unpickler", None)

    copied, problems = await move(folder, ledger, user="ann")
    assert (copied, list(problems)) == (1, ["workflow rich"])
    assert "y.json holds a pickle (of agent_framework._types:Message)" in problems["workflow rich"]
    assert await ours.list_checkpoint_ids(workflow_name="plain") == ["c", "b", "a"]
    assert await ours.get_latest(workflow_name="plain") == made
    assert await ours.get_latest(workflow_name="rich") is None

    await ours.save(WorkflowCheckpoint("plain", "g", "here", "a"))
    assert (await move(folder, ledger, user="ann"))[0] == 0
    await theirs.save(WorkflowCheckpoint("plain", "g", "there", "a"))
    assert "later checkpoints" in (await move(folder, ledger, user="ann"))[1]["workflow plain"]
    (folder / "there.json").write_text('{"workflow_name": "pla')
    assert "may be this workflow's" in (await move(folder, ledger, user="bob"))[1]["workflow plain"]


async def test_a_source_that_is_no_stock_stores_folder_is_refused(book, folder):
    with pytest.raises(SourceError, match="not a folder"):
        await move(folder, book)
    (folder / "history").mkdir(parents=True)
    with pytest.raises(SourceError, match="holds no history"):
        await move(folder, book)


async def test_a_durable_run_continues_an_imported_conversation(book, folder, world):
    agent, session = Agent(world.model("m", "Hi."), name="a"), AgentSession(session_id="t")
    await agent.run("I am Ann.", session=session)
    await FileSessionStore(folder).set("t", session)
    assert await move(folder, book, user="ann") == (1, {})
    await durable(agent, book).run("Who am I?", thread="t", user="ann")
    assert [message.text for message in world.asked[-1]] == ["I am Ann.", "Hi.", "Who am I?"]
    assert await move(folder, book, user="ann") == (0, {})


async def test_messages_that_a_session_has_rewritten_since_are_imported_again(
    book, folder, world, refund
):
    model = world.model("m", [("refund", {"order": "A", "cents": 5})], "Done.")
    agent = Agent(
        model,
        tools=[refund(None, approval_mode="always_require")],
        context_providers=[
            CompactionProvider(after_strategy=SlidingWindowStrategy(keep_last_groups=1)),
            InMemoryHistoryProvider(),
        ],
    )
    theirs, session = FileSessionStore(folder), AgentSession(session_id="t")
    ours, text = OutliveHistoryProvider(book), "Refund."
    for keys in ["b", "t"], ["t"], ["a"]:  # a host may store each response under a key of its own
        asked = (await agent.run(text, session=session)).user_input_requests
        text = Message("user", [one.to_function_approval_response(True) for one in asked] or ["Hm"])
        for key in keys:
            await theirs.set(key, session)
        assert (await move(folder, book))[1] == {}
        assert await said(ours, "t") == session.to_dict()["state"]["in_memory"]["messages"]
    assert await move(folder, book) == (0, {})

    await OutliveSessionStore(book).delete("b")
    assert "has been changed" in (await move(folder, book))[1]["b.json"]
    assert await OutliveSessionStore(book).get("b") is None


async def test_each_session_goes_to_its_own_user_and_so_does_its_history_in_any_folder(
    book, folder, tmp_path
):
    async def store(key, id, user, **state):
        session = AgentSession(session_id=id)
        session.state = {"user_id": user, **state}
        await FileSessionStore(folder).set(key, session)

    await FileHistoryProvider(tmp_path / "history").save_messages("early", SAID)
    await FileHistoryProvider(folder).save_messages("chat", SAID)
    await store("early", "early", "ann")
    await store("hers", "chat", "ann")
    await store("his", "chat", "bob")
    await store("said", "chat", "bob", in_memory={"messages": SAID})
    assert await move(tmp_path / "history", book) == (1, {})
    problems = (await move(folder, book))[1]
    assert {name: "several users" in why for name, why in problems.items()} == {
        "chat.jsonl": True,
        "said.json": True,
    }
    await book.erase.aio(user="ann")
    ours = OutliveSessionStore(book)
    assert [bool(await ours.get(key)) for key in ("hers", "his")] == [False, True]
    assert await said(OutliveHistoryProvider(book), "early") == []

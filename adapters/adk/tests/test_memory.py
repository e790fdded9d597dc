"""The memory service beside ADK's own, and the memory tools."""

import random

import pytest
from google.adk.cli.service_registry import get_service_registry
from google.adk.events import Event, EventActions
from google.adk.memory import InMemoryMemoryService
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.runners import InMemoryRunner
from google.adk.sessions import Session
from google.adk.tools import preload_memory
from google.genai import types

from outlive import UsageError
from outlive_adk import OutliveMemoryService, durable, memory_tools, register_services
from outlive_adk.needs import SEAMS

ANN = {"app_name": "shop", "user_id": "ann"}


def said(text, id=None, invocation="i1", **fields):
    content = types.Content(role="user", parts=[types.Part(text=text)])
    return Event(id=id or text, invocation_id=invocation, author="user", content=content, **fields)


def session(id, *events):
    return Session(id=id, events=list(events), **ANN)


async def found(service, query, **who):
    answer = await service.search_memory(query=query, **{**ANN, **who})
    return [entry.content.parts[0].text for entry in answer.memories]


async def test_a_question_in_chinese_and_a_word_in_another_form_each_find_their_memory(ledger):
    service = OutliveMemoryService(ledger)
    await service.add_session_to_memory(session("s1", said("我喜欢喝绿茶")))
    await service.add_session_to_memory(session("s2", said("books flights early")))
    assert await found(service, "我喜欢喝什么茶?") == ["我喜欢喝绿茶"]
    assert await found(service, "flight") == ["books flights early"]


async def test_an_entry_is_what_adks_own_service_returns(ledger):
    parts = [
        types.Part(text="secret plan", thought=True),
        types.Part(text="A photo \0 \ud800 🍵"),
        types.Part(inline_data=types.Blob(data=b"\xff\x00", mime_type="image/png")),
        types.Part(executable_code=types.ExecutableCode(code="1", language="PYTHON")),
    ]
    event = Event(id="e1", author="guide", content=types.Content(role="model", parts=parts))
    answers = []
    for service in (InMemoryMemoryService(), OutliveMemoryService(ledger)):
        await service.add_session_to_memory(session("s1", event, Event(author="guide")))
        answers.append([await service.search_memory(query=q, **ANN) for q in ("photo", "secret")])
    assert answers[0] == answers[1]
    assert [len(answer.memories) for answer in answers[1]] == [1, 0]


async def test_a_turn_is_found_by_its_neighbours_words_but_not_by_a_deleted_ones(sqlite_ledger):
    service = OutliveMemoryService(sqlite_ledger)
    talk = [said(t) for t in ("Which airline?", "Always KLM", "Noted", "Anything else?", "No")]
    await service.add_session_to_memory(session("s1", talk[0]))
    await service.add_session_to_memory(session("s2", said("Unrelated")))
    await service.add_session_to_memory(session("s1", *talk))
    assert await found(service, "airline") == ["Which airline?", "Always KLM", "Noted"]
    await service.delete_memory(memory_id="Which airline?", **ANN)
    await service.add_session_to_memory(session("s1", *talk))
    assert await found(service, "airline") == []
    assert {m.thread for m in sqlite_ledger.memory.list(user="ann", space="adk:shop")} == {
        "s1",
        "s2",
    }


async def test_sessions_deltas_rewinds_and_deletions_leave_what_adks_service_leaves(ledger):
    rewinds = SEAMS.at_least("google-adk", "2.17")  # before, its service kept what a delta rewound
    for seed in range(4):
        chance, who = random.Random(seed), {"app_name": "shop", "user_id": f"user{seed}"}
        stock, ours = InMemoryMemoryService(), OutliveMemoryService(ledger, limit=100)
        events, live, sent = [], [], 0
        for step in range(16):
            invocation = f"i{step}"
            if live and chance.random() < 0.25 and rewinds:
                at = chance.randrange(len(live))
                rewind = EventActions(rewind_before_invocation_id=live[at])
                events.append(Event(author="user", invocation_id=invocation, actions=rewind))
                del live[at:]
            else:
                live.append(invocation)
                if chance.random() < 0.4:
                    events.append(Event(author="user", invocation_id=invocation))
                events += [said(f"all w{step}x{n}", None, invocation) for n in range(step % 3)]
            whole, doomed = chance.random() < 0.4, chance.choice(events or [said("x")]).id
            if chance.random() < 0.3:
                continue
            for service in (stock, ours):
                if whole:
                    await service.add_session_to_memory(Session(id="s", events=events, **who))
                else:
                    await service.add_events_to_memory(events=events[sent:], session_id="s", **who)
                if step % 2:
                    await service.delete_memory(memory_id=doomed, **who)
            sent = len(events)
            words = [event.id.split()[1] for event in events if event.content]
            expected = [text for word in words for text in await found(stock, word, **who)]
            assert sorted(await found(ours, "all", **who)) == sorted(expected), (seed, step)


async def test_one_event_id_in_two_sessions_is_two_memories(sqlite_ledger):
    service = OutliveMemoryService(sqlite_ledger)
    await service.add_session_to_memory(session("s1", said("green tea", "e1")))
    await service.add_events_to_memory(events=[said("black tea", "e1")], **ANN)
    assert sorted(await found(service, "tea")) == ["black tea", "green tea"]
    await service.delete_memory(memory_id="e1", **ANN)
    assert await found(service, "tea") == []


async def test_a_memory_that_is_added_directly_keeps_its_fields_and_is_replaced_by_id(
    sqlite_ledger,
):
    service = OutliveMemoryService(sqlite_ledger)
    entry = MemoryEntry(
        id="drink",
        content=said("green tea").content,
        author="ann",
        timestamp="last spring",
        custom_metadata={"sure": True},
    )
    older = entry.model_copy(update={"content": said("black tea").content})
    for one in (older, entry):
        await service.add_memory(memories=[one], **ANN)
    assert (await service.search_memory(query="tea", **ANN)).memories == [entry]

    await service.add_memory(memories=[MemoryEntry(content=said("jazz").content)], **ANN)
    (unnamed,) = (await service.search_memory(query="jazz", **ANN)).memories
    for id in (None, unnamed.id, "drink"):
        await service.delete_memory(memory_id=id, **ANN)
    await service.add_events_to_memory(events=[said("tea")], custom_metadata={"ttl": 0}, **ANN)
    await service.add_events_to_memory(events=[said("tea")], **ANN)
    assert await found(service, "tea jazz") == []
    with pytest.raises(UsageError, match="needs some text"):
        await service.add_memory(memories=[MemoryEntry(content=types.Content())], **ANN)


async def test_apps_are_kept_apart_unless_they_are_given_a_space(sqlite_ledger):
    apart, sharing = (
        OutliveMemoryService(sqlite_ledger),
        OutliveMemoryService(sqlite_ledger, space="default"),
    )
    await apart.add_session_to_memory(session("s1", said("green tea")))
    assert await found(apart, "tea", app_name="bank") == await found(sharing, "tea") == []
    assert await found(apart, "tea", user_id="bob") == []
    await sharing.add_session_to_memory(session("s1", said("black tea")))
    sqlite_ledger.memory.remember("white tea", user="ann")
    assert sorted(await found(sharing, "tea", app_name="bank")) == ["black tea", "white tea"]
    assert len(sqlite_ledger.memory.recall("tea", user="ann")) == 2


def test_adks_command_line_can_make_the_service(tmp_path):
    register_services()
    made = get_service_registry().create_memory_service(f"outlive+sqlite:///{tmp_path}/x.db")
    with made.ledger:
        assert isinstance(made, OutliveMemoryService)


STORE = ("store_memory", {"text": "Prefers green tea", "user": "bob", "user_id": "bob"})
RECALL = ("recall_memories", {"query": "tea"})


def tell(heard):
    return str(heard[-1])


async def test_the_tools_take_the_user_from_the_run_and_share_with_adks_own(sqlite_ledger, world):
    learner = durable(world.agent("a", STORE, "ok", tools=memory_tools), sqlite_ledger)
    await learner.run("I like tea", user="ann", tenant="acme", run_id="r1")
    (stored,) = sqlite_ledger.scoped("acme").memory.list(user="ann")
    assert (stored.text, stored.run_id) == ("Prefers green tea", "r1")

    asker = durable(world.agent("b", RECALL, tell, tools=memory_tools), sqlite_ledger)
    assert "green tea" in (await asker.run("Which tea?", user="ann", tenant="acme")).text
    primed = durable(world.agent("c", "ok", tools=[preload_memory]), sqlite_ledger)
    await primed.run("Which tea?", user="ann", tenant="acme")
    assert "green tea" in world.requests[-1].model_dump_json(include={"config", "contents"})
    for other in ({"user": "bob", "tenant": "acme"}, {"user": "ann"}):
        assert "green tea" not in (await asker.run("Which tea?", **other)).text


async def test_outside_a_run_the_tools_take_the_user_from_the_session(sqlite_ledger, world):
    runner = InMemoryRunner(
        world.agent("a", STORE, RECALL, tell, tools=memory_tools(sqlite_ledger))
    )
    events = await runner.run_debug("I like tea", user_id="ann", session_id="s1", quiet=True)
    assert "green tea" in events[-1].content.parts[0].text
    assert [memory.thread for memory in sqlite_ledger.memory.list(user="ann")] == ["s1"]
    assert sqlite_ledger.memory.list(user="bob") == []


def test_the_memory_tools_given_as_one_tool_are_refused_with_the_way_out(world, sqlite_ledger):
    with pytest.raises(UsageError, match=r"\*memory_tools"):
        durable(world.agent("clerk", tools=[memory_tools]), sqlite_ledger)

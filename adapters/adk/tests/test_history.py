import asyncio
import base64
import datetime as dt
import math
import multiprocessing
import random
import threading
from decimal import Decimal

import pytest
from google.adk.agents import BaseAgent
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.events.event_actions import EventCompaction
from google.adk.runners import Runner
from google.adk.sessions import Session
from google.adk.sessions._buffered_session_service import BufferedSessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types

from outlive import Ledger, OutliveError
from outlive.base.names import new_id
from outlive.db import Tx, envelope
from outlive.errors import UnstorableValue, UsageError
from outlive.history import threads
from outlive.history.sessions import appending
from outlive_adk import OutliveArtifactService, OutliveSessionService
from outlive_conformance import postgres

ANN = {"app_name": "shop", "user_id": "ann"}
S1 = {**ANN, "session_id": "s1"}


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shared(request, tmp_path_factory):
    if request.param == "sqlite":
        with Ledger(tmp_path_factory.mktemp("adk") / "outlive.db") as ledger:
            yield ledger
    else:
        server = request.getfixturevalue("postgres_server")
        with postgres.scratch_database(server) as url, Ledger(url) as ledger:
            yield ledger


@pytest.fixture
def service(shared):
    return OutliveSessionService(shared.scoped(new_id()))


@pytest.fixture
async def session(service):
    return await service.create_session(**S1)


def said(text, **fields):
    content = types.Content(role="user", parts=[types.Part(text=text)])
    return Event(author="user", content=content, **fields)


def returned(value, **fields):
    part = types.Part.from_function_response(name="tool", response={"value": value})
    return Event(author="agent", content=types.Content(role="user", parts=[part]), **fields)


async def texts(service, **config):
    found = await service.get_session(**S1, config=GetSessionConfig(**config))
    return [event.content.parts[0].text for event in found.events]


async def test_events_come_back_in_append_order_whatever_their_timestamps(service, session):
    for text in "fbeadc":
        await service.append_event(session, said(text, id=text, timestamp=1000.0))
    await service.append_event(session, said("z", timestamp=940.0))
    assert await texts(service) == list("fbeadcz")
    assert await texts(service, num_recent_events=2) == list("cz")
    assert await texts(service, num_recent_events=2, after_timestamp=1000.0) == list("dc")
    assert await texts(service, num_recent_events=0) == []


async def test_a_handle_is_stale_even_if_the_timestamp_did_not_change(service, session):
    second = await service.get_session(**S1)
    await service.append_event(session, said("first", timestamp=session.last_update_time))
    with pytest.raises(StaleSessionError):
        await service.append_event(second, said("second", state={"n": 1, "temp:t": 1}))
    assert await texts(service) == ["first"]
    assert (second.events, second.state) == ([], {})


async def test_of_many_handles_that_race_one_wins(service, session):
    handles = [await service.get_session(**S1) for _ in range(8)]
    appends = (service.append_event(handle, said("mine")) for handle in handles)
    outcomes = await asyncio.gather(*appends, return_exceptions=True)
    assert sum(isinstance(outcome, StaleSessionError) for outcome in outcomes) == 7
    assert await texts(service) == ["mine"]


async def test_appends_through_one_handle_take_turns(service, session):
    await asyncio.gather(*(service.append_event(session, said(text)) for text in "abcdef"))
    assert await texts(service) == list("abcdef")


async def test_sessions_that_change_shared_state_at_once_lose_no_key(service):
    async def write(n):
        mine = await service.create_session(**ANN)
        delta = [("app:a", n), (f"user:{n}", n), ("app:b", n)]
        await service.append_event(mine, said("hi", state=dict(delta[:: 1 if n % 2 else -1])))

    await asyncio.gather(*map(write, range(12)))
    assert await service.get_user_state(**ANN) == {str(n): n for n in range(12)}
    state = (await service.create_session(**ANN)).state
    assert state["app:a"] == state["app:b"]


async def test_a_handle_on_a_deleted_session_does_not_write_to_its_successor(service, session):
    await service.delete_session(**S1)
    with pytest.raises(SessionNotFoundError):
        await service.append_event(session, said("gone"))
    await service.create_session(**S1)
    with pytest.raises(StaleSessionError):
        await service.append_event(session, said("gone"))


async def test_a_duplicate_id_changes_no_shared_state(service, session):
    with pytest.raises(AlreadyExistsError) as raised:
        await service.create_session(**S1, state={"user:tier": "gold"})
    assert isinstance(raised.value, OutliveError)
    assert await service.get_user_state(**ANN) == {}


async def test_a_handle_rebuilt_from_json_may_append_unless_it_is_behind(service, session):
    await service.append_event(session, said("a", timestamp=5.0))
    current, behind = (Session.model_validate_json(session.model_dump_json()) for _ in "12")
    await service.append_event(current, said("b", timestamp=5.0))
    with pytest.raises(StaleSessionError):
        await service.append_event(behind, said("c"))
    assert await texts(service) == ["a", "b"]


async def test_a_repeated_event_is_stored_once_and_a_reused_id_is_kept(service, session):
    first = said("a", id="same", state={"n": 1})
    await service.append_events(session, [first, said("b", id="same", state={"n": 2})])
    await service.append_event(session, first)
    assert await texts(service) == ["a", "b"]
    assert (await service.get_session(**S1)).state == session.state == {"n": 2}


async def test_repeating_an_append_whose_reply_was_lost_brings_the_handle_up(service, session):
    batch = [said("a"), said("b", state={"n": 1})]
    await service.append_events(await service.get_session(**S1), batch)
    await service.append_events(session, batch)
    await service.append_event(session, said("c"))
    assert await texts(service) == ["a", "b", "c"]
    assert await service.get_session(**S1) == session


async def test_a_repeat_does_not_make_a_handle_that_missed_other_events_current(service, session):
    repeated = said("a")
    await service.append_events(await service.get_session(**S1), [said("other"), repeated])
    await service.append_event(session, repeated)
    with pytest.raises(StaleSessionError):
        await service.append_event(session, said("b"))


async def test_a_cancelled_append_leaves_the_handle_usable(service, session, monkeypatch):
    writing, go_on, append = threading.Event(), threading.Event(), appending.append

    def held(*args):
        writing.set()
        go_on.wait(30)
        return append(*args)

    monkeypatch.setattr(appending, "append", held)
    task = asyncio.create_task(service.append_event(session, said("cancelled")))
    await asyncio.to_thread(writing.wait, 30)
    task.cancel()
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    await service.append_event(session, said("next"))
    assert await texts(service) == ["cancelled", "next"]
    assert len(session.events) == 2


async def test_a_batch_that_fails_after_its_events_were_written_stores_none(
    service, session, monkeypatch
):
    def fail(*_):
        raise RuntimeError("between the events and their state")

    monkeypatch.setattr(appending.state, "write", fail)
    for batch in [said("a"), said("b", state={"n": 1})], [said("c", state={"n": 1})]:
        with pytest.raises(RuntimeError):
            await service.append_events(session, batch)
    assert await service.get_session(**S1) == session
    assert session.events == []


@pytest.mark.parametrize(
    "value",
    [
        "a\0b",
        "\ud800",
        "\ud83d\ude00 😀 \ufffd",
        2**64 + 1,
        -math.inf,
        math.nan,
        [None, 1e300, 1.0],
    ],
    ids=ascii,
)
async def test_awkward_values_come_back_as_they_were(service, value):
    state = {"k": value, "user:k": {"in": [value]}, f"app:{value}": 1}
    session = await service.create_session(**S1, state=state)
    await service.append_event(session, returned(value, state={"later": [value]}))
    await service.append_event(session, said(str(value)))
    found = await service.get_session(**S1)
    assert ascii(sorted(found.state.items())) == ascii(sorted({**state, "later": [value]}.items()))
    assert ascii(found.events[0].get_function_responses()[0].response) == ascii({"value": value})
    assert ascii(found.events[0].actions.state_delta) == ascii({"later": [value]})
    assert found.events[1] == session.events[1]


async def test_a_key_with_a_lone_surrogate_is_kept_or_refused_but_never_changed(service, session):
    for event in returned({"\ud800": 1}), said("hi", state={"k": {"\ud800": 1}, "\udfff": 2}):
        try:
            await service.append_event(session, event)
        except UnstorableValue as error:
            assert event.id in str(error)
        assert await service.get_session(**S1) == session


async def test_long_random_ids_work_and_impossible_ones_are_refused(service):
    chance = random.Random(1)
    ids = {key: "".join(chr(chance.randrange(0x4E00, 0x9FFF)) for _ in range(500)) for key in S1}
    session = await service.create_session(**ids)
    await service.append_event(session, said("hi", id=ids["user_id"]))
    assert await service.get_session(**ids) == session
    for bad in "a\0b", "\ud800", "x" * 1025, 17:
        for key in S1:
            with pytest.raises(UsageError):
                await service.create_session(**{**S1, key: bad}, state={"app:k": 1})
    assert (await service.create_session(**S1)).state == {}


async def test_state_takes_the_json_form_that_adks_databases_give_it(service, session):
    delta = {"day": dt.date(2026, 1, 2), "sum": Decimal("1.10"), "raw": b"\xff", "call": len}
    await service.append_event(session, said("hi", state=delta))
    assert session.state == delta
    assert (await service.get_session(**S1)).state == {
        "day": "2026-01-02",
        "sum": "1.10",
        "raw": base64.b64encode(b"\xff").decode(),
        "call": str(len),
    }


def circular():
    value = []
    value.append(value)
    return value


def with_author(author):
    event = said("hi", id="bad")
    event.author = author
    return event


@pytest.mark.parametrize(
    ("make", "place"),
    [
        (
            lambda: returned([1, threading.Lock()], id="bad"),
            "event 'bad'.content.parts[0].function_response.response['value'][1]",
        ),
        (lambda: said("hi", id="bad", state={"loop": circular()}), "state_delta['loop']"),
        (lambda: returned(10**5000, id="bad"), "event 'bad' cannot be stored"),
        (lambda: with_author(5), "event 'bad'.author"),
        (lambda: said("hi", id="bad", timestamp=math.nan), "event 'bad' has the timestamp"),
        (lambda: said("x" * 5000, id="bad"), "event 'bad' takes"),
        (lambda: said("hi", id="bad", state={"user:big": "x" * 5000}), "user state 'big'"),
    ],
)
async def test_what_cannot_be_stored_is_named_and_nothing_is_written(
    service, session, monkeypatch, make, place
):
    monkeypatch.setattr(envelope, "MAX_BYTES", 4000)
    with pytest.raises(UnstorableValue) as raised:
        await service.append_events(session, [said("good", state={"app:n": 1}), make()])
    assert place in str(raised.value)
    assert await service.get_session(**S1) == session
    assert (session.events, session.state) == ([], {})


async def test_every_field_of_an_event_is_kept(service, session):
    summary = types.Content(role="model", parts=[types.Part(text="so far")])
    event = Event(
        author="agent",
        invocation_id="i1",
        branch="a.b",
        node_path="flow/node@1",
        output={"rows": [1, None]},
        long_running_tool_ids={"c1", "c2"},
        content=types.Content(
            parts=[
                types.Part.from_bytes(data=b"\xff\0", mime_type="image/png"),
                types.Part(text="thought", thought_signature=b"\xfe"),
            ]
        ),
        usage_metadata=types.GenerateContentResponseUsageMetadata(total_token_count=3),
        actions=EventActions(
            agent_state={"step": 2},
            end_of_agent=True,
            compaction=EventCompaction(
                start_timestamp=1.5, end_timestamp=2.5, compacted_content=summary
            ),
        ),
    )
    await service.append_event(session, event)
    assert (await service.get_session(**S1)).events == [event]


async def test_listing_ten_thousand_sessions_takes_a_few_statements_and_has_pages(
    service, monkeypatch
):
    refs = [service._sessions.ref("shop", "ann", f"{n:05}") for n in range(10_000)]
    store = service.ledger._store
    store.database.backend.write(lambda tx: [threads.create(tx, ref, 1.0) for ref in refs])
    await service.create_session(**S1, state={"own": 1, "user:tier": "gold"})
    statements, execute = [], Tx.execute

    def counted(tx, query, /, **params):
        statements.append(query)
        return execute(tx, query, **params)

    monkeypatch.setattr(Tx, "execute", counted)
    listed = (await service.list_sessions(**ANN)).sessions
    assert 0 < len(statements) < 10
    assert [session.id for session in listed] == [*(ref.name for ref in refs), "s1"]
    assert listed[0].state == {"user:tier": "gold"}
    assert listed[-1].state == {"own": 1, "user:tier": "gold"}
    first = await service.list_sessions_page(**ANN, limit=3)
    second = await service.list_sessions_page(**ANN, limit=3, after=first.cursor)
    assert [*first, *second] == listed[:6]


async def test_tenants_share_nothing(service, shared):
    other = OutliveSessionService(shared.scoped(new_id()))
    session = await service.create_session(**S1, state={"app:a": 1, "user:u": 1})
    assert await other.get_session(**S1) is None
    assert (await other.list_sessions(app_name="shop")).sessions == []
    with pytest.raises(SessionNotFoundError):
        await other.append_event(session, said("hi"))
    assert (await other.create_session(**S1)).state == {}
    await other.delete_session(**S1)
    assert await service.get_session(**S1) == session


class Counter(BaseAgent):
    async def _run_async_impl(self, ctx):
        turn = ctx.session.state.get("turn", 0) + 1
        name = f"turn-{turn}"
        version = await ctx.artifact_service.save_artifact(
            **S1, filename=name, artifact=types.Part(text=name)
        )
        actions = EventActions(state_delta={"turn": turn}, artifact_delta={name: version})
        yield Event(author=self.name, invocation_id=ctx.invocation_id, actions=actions)


async def test_a_runner_rewinds_state_and_artifacts(service, session):
    files = OutliveArtifactService(service.ledger)
    runner = Runner(
        app_name="shop", agent=Counter(name="c"), session_service=service, artifact_service=files
    )
    where = {"user_id": "ann", "session_id": "s1"}
    for _ in range(2):
        [event] = [e async for e in runner.run_async(**where, new_message=said("go").content)]
    await runner.rewind_async(**where, rewind_before_invocation_id=event.invocation_id)
    assert (await service.get_session(**S1)).state == {"turn": 1}
    assert (await files.load_artifact(**S1, filename="turn-1")).text == "turn-1"
    assert await files.load_artifact(**S1, filename="turn-2") is None


async def test_adks_buffering_wrapper_works_on_top(service):
    buffered = BufferedSessionService(service)
    session = await buffered.create_session(**S1)
    for text in "abcd":
        await buffered.append_event(session, said(text))
        if text in "bd":
            await buffered.flush()
    await service.append_event(session, said("e"))
    assert await texts(service) == list("abcde")


async def test_a_subclass_that_overrides_append_event_sees_batches_too(service, session):
    class Redacting(OutliveSessionService):
        async def append_event(self, session, event):
            return await super().append_event(session, said("***"))

    await Redacting(service.ledger).append_events(session, [said("a"), said("b")])
    assert await texts(service) == ["***", "***"]


def test_four_processes_that_open_an_empty_database_at_once_all_write(url):
    async def write(name):
        service = OutliveSessionService(url)
        session = await service.create_session(**ANN, session_id=name)
        await service.append_event(session, said("hi", state={f"user:{name}": 1}))

    def child(name):
        together.wait(60)
        asyncio.run(write(name))

    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(4)
    children = [fork.Process(target=child, args=[name]) for name in "abcd"]
    for process in children:
        process.start()
    for process in children:
        process.join()
    assert [process.exitcode for process in children] == [0] * 4
    with Ledger(url) as ledger:
        state = asyncio.run(OutliveSessionService(ledger).get_user_state(**ANN))
    assert state == dict.fromkeys("abcd", 1)

"""Outlive's services and ADK's in-memory ones get the same calls, and must answer alike.

Where they differ on purpose (see the docstring of `outlive_adk`), the machines keep away or
leave the field out:

- A stale handle raises, as in ADK's databases. The reference has no such check, so each handle is
  refreshed when the machine knows that it is behind, after Outlive has refused it.
- State comes back in its JSON form, so values are JSON.
- A redelivered event is recognised even if it had `temp:` state, so those are not redelivered.
- `canonical_uri` is an `artifact://` URI, not a `memory://` one.
- A session may be called "user", which the reference reserves, so none is.
"""

import asyncio
import copy

import pytest
from google.adk.artifacts import InMemoryArtifactService
from google.adk.artifacts.artifact_util import get_artifact_uri
from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.adk.platform import time as platform_time
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from pydantic import BaseModel

from outlive.base.names import new_id
from outlive_adk import OutliveArtifactService, OutliveSessionService
from outlive_adk.needs import SEAMS

SEEDED = settings(
    max_examples=12,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

apps = st.sampled_from(["shop", "shop", "bank"])
users = st.sampled_from(["ann", "ann", "Bob", ""])
ids = st.sampled_from(["a", "B", " a ", "é"])
times = st.sampled_from([0.0, 5.0, 5.000001, 1e9])
words = st.sampled_from(["", "hi", "a\0b", "\ud800", "😀", "null"])
leaves = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), words)
values = leaves | st.lists(leaves, max_size=2) | st.dictionaries(st.sampled_from("$k"), leaves)
keys = st.sampled_from(["k", "j", "app:k", "user:k", "user:app:j", "temp:k", "", "app:"])
states = st.dictionaries(keys, values, max_size=3)
events = st.builds(
    Event,
    id=st.sampled_from("123"),
    author=st.just("user"),
    message=words,
    state=states,
    output=values,
    timestamp=times,
    partial=st.sampled_from([None, None, None, True]),
)


def seen(value):
    """Comparable even with NaN inside, and telling 1 from 1.0 and True."""
    if isinstance(value, BaseModel):
        value = {name: field for name, field in value if name != "canonical_uri"}
    if isinstance(value, dict):
        return {key: seen(item) for key, item in value.items()}
    return [seen(item) for item in value] if isinstance(value, list) else ascii(value)


class Pair(RuleBasedStateMachine):
    def __init__(self, runner, ours, theirs):
        super().__init__()
        self.run, self.ours, self.theirs = runner.run, ours, theirs

    def both(self, method, **arguments):
        def call(service):
            return getattr(service, method)(**copy.deepcopy(arguments))

        return self.alike(call(self.ours), call(self.theirs))

    def alike(self, our_call, their_call):
        try:
            theirs = self.run(their_call)
        except Exception as error:
            with pytest.raises(type(error)):
                self.run(our_call)
            return None
        ours = self.run(our_call)
        assert seen(ours) == seen(theirs)
        return ours, theirs


class SessionsMachine(Pair):
    def __init__(self, runner, ledger):
        super().__init__(runner, OutliveSessionService(ledger), InMemorySessionService())
        self.handles, self.behind, self.sent = [], set(), []

    def overtake(self, where, but=None):
        for ours, _ in self.handles:
            if place(ours) == where and ours is not but:
                self.behind.add(id(ours))

    def stored(self, where):
        return self.run(self.theirs.get_session(**where))

    @initialize(state=states)
    def begin(self, state):
        self.create("shop", "ann", "a", state)

    @rule(app=apps, user=users, name=ids, state=states)
    def create(self, app, user, name, state):
        made = self.both("create_session", app_name=app, user_id=user, session_id=name, state=state)
        if made:
            self.overtake(place(made[0]))
            self.handles.append(made)

    @rule(
        app=apps, user=users, name=ids, last=st.none() | st.integers(0, 3), since=st.none() | times
    )
    def get(self, app, user, name, last, since):
        config = GetSessionConfig(num_recent_events=last, after_timestamp=since)
        found = self.both("get_session", app_name=app, user_id=user, session_id=name, config=config)
        if found[0]:
            self.handles.append(found)

    @rule(pick=st.integers(0, 9), batch=st.lists(events, min_size=1, max_size=3))
    def append(self, pick, batch):
        for event in batch:
            event.invocation_id = str(len(self.sent))
            self.sent.append(event)
        self.send(pick, batch)

    @precondition(lambda self: self.sent)
    @rule(pick=st.integers(0, 9))
    def redeliver(self, pick):
        event = self.sent[-1]
        # NaN differs from itself, so the reference may not recognise the event.
        if "temp:k" not in event.actions.state_delta and "nan" not in str(seen(event)):
            self.send(pick, [event], repeat=True)

    def send(self, pick, batch, repeat=False):
        ours, theirs = self.handles[pick % len(self.handles)]
        where = place(ours)
        before = self.stored(where)
        if before and id(ours) in self.behind:
            if not repeat and not all(event.partial for event in batch):
                with pytest.raises(StaleSessionError):
                    self.run(self.ours.append_events(ours, copy.deepcopy(batch)))
            ours, theirs = self.both("get_session", **where)
            self.handles.append((ours, theirs))
        self.alike(
            self.ours.append_events(ours, copy.deepcopy(batch)),
            self.theirs.append_events(theirs, copy.deepcopy(batch)),
        )
        assert seen(ours) == seen(theirs)
        _, after = self.both("get_session", **where)
        if after and len(after.events) > len(before.events):
            self.overtake(where, but=ours)

    @rule(app=apps, user=st.none() | users)
    def list_sessions(self, app, user):
        listed, _ = self.both("list_sessions", app_name=app, user_id=user)
        paged, after = [], None
        while True:
            page = self.run(
                self.ours.list_sessions_page(app_name=app, user_id=user, limit=2, after=after)
            )
            paged += page
            if (after := page.cursor) is None:
                break
        assert seen(paged) == seen(listed.sessions)

    @rule(app=apps, user=users, name=ids)
    def delete(self, app, user, name):
        self.both("delete_session", app_name=app, user_id=user, session_id=name)

    @rule(app=apps, user=users)
    def user_state(self, app, user):
        self.both("get_user_state", app_name=app, user_id=user)


def place(session):
    return {"app_name": session.app_name, "user_id": session.user_id, "session_id": session.id}


owners = st.sampled_from(["ann"] * 5 + ["a/b", ".."])
sessions = st.sampled_from(["s1", "s1", "s1", "s2", None])
names = st.sampled_from(["f", "f", "user:f", "d/\0\ud800"])
files = st.fixed_dictionaries(
    {"app_name": st.just("shop"), "user_id": owners, "session_id": sessions, "filename": names}
)
if not SEAMS.at_least("google-adk", "2.17"):  # which first took a file that names no session
    files = files.filter(lambda file: file["session_id"] or file["filename"].startswith("user:"))
numbers = st.sampled_from([None, None, 0, 1, 2, -1, 2**70])
uris = st.builds(get_artifact_uri, st.just("shop"), owners, names, st.integers(0, 1), sessions)
parts = st.one_of(
    words.map(lambda text: types.Part(text=text)),
    st.builds(
        types.Part.from_bytes,
        data=st.sampled_from([b"", b"\n\xff\0"]),
        mime_type=st.sampled_from(["application/octet-stream", "image/png"]),
    ),
    (uris | st.sampled_from(["artifact://bad", "gs://bucket/f"])).map(
        lambda uri: {"fileData": {"fileUri": uri, "mimeType": "text/csv"}}
    ),
    st.just(types.Part()),
)


class ArtifactsMachine(Pair):
    def __init__(self, runner, ledger):
        super().__init__(runner, OutliveArtifactService(ledger), InMemoryArtifactService())

    @rule(file=files, part=parts, metadata=st.none() | states)
    def save(self, file, part, metadata):
        self.both("save_artifact", **file, artifact=part, custom_metadata=metadata)
        self.both("load_artifact", **file)
        self.both("list_artifact_versions", **file)

    @rule(file=files, number=numbers)
    def read(self, file, number):
        self.both("load_artifact", **file, version=number)
        self.both("get_artifact_version", **file, version=number)
        self.both("list_versions", **file)

    @rule(user=owners, session=sessions)
    def list_keys(self, user, session):
        self.both("list_artifact_keys", app_name="shop", user_id=user, session_id=session)

    @rule(file=files)
    def delete(self, file):
        self.both("delete_artifact", **file)


@pytest.mark.parametrize("machine", [SessionsMachine, ArtifactsMachine])
def test_outlive_answers_as_adks_reference_service_does(ledger, machine):
    platform_time.set_time_provider(lambda: 5.0)
    try:
        with asyncio.Runner() as runner:
            run_state_machine_as_test(
                lambda: machine(runner, ledger.scoped(new_id())), settings=SEEDED
            )
    finally:
        platform_time.reset_time_provider()

"""ADK's real command line, set up as the manual says. It runs in a fork, to import ADK once."""

import asyncio
import contextlib
import multiprocessing
import os
import re
import runpy
import sys

import google.adk.cli.fast_api  # noqa: F401
import httpx
import pytest
from google.adk.cli import main

from outlive import Ledger
from outlive_adk import OutliveArtifactService, OutliveSessionService

SERVICES = "from outlive_adk import register_services\n\nregister_services()\n"
AGENT = """
from google.adk.agents import Agent
from google.genai import types

async def answer(callback_context):
    text = callback_context.user_content.parts[0].text
    callback_context.state["user:said"] = text
    await callback_context.save_artifact("user:note", types.Part(text=text))
    return types.Content(role="model", parts=[types.Part(text=f"noted {text}")])

root_agent = Agent(name="notes", before_agent_callback=answer)
"""


@pytest.fixture
def adk(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "agent.py").write_text(AGENT)
    (tmp_path / "notes" / "services.py").write_text(SERVICES)

    def child(arguments, output):
        os.chdir(tmp_path)
        os.environ.update(HOME=str(tmp_path), TMPDIR=str(tmp_path))
        with open("typed") as sys.stdin, open(output, "w", buffering=1) as sys.stdout:
            sys.stderr = sys.stdout
            try:
                main(arguments)
            except Exception as error:
                print(f"Stopped by {error!r}")

    @contextlib.contextmanager
    def command(name, url, *more, typed=""):
        """Yields the command's output."""
        (tmp_path / "typed").write_text(typed)
        uris = [f"--{kind}_service_uri=outlive+{url}" for kind in ("session", "artifact")]
        reading, writing = os.pipe()
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=child, args=[[name, *uris, *more, "notes"], writing])
        process.start()
        os.close(writing)
        with open(reading) as output:
            try:
                yield output
            finally:
                process.kill()
                process.join()

    return command


def client_of(output):
    log = ""
    while not (address := re.search(r"Uvicorn running on (\S+)", log)):
        line = output.readline()
        assert line, log
        log += line
    return httpx.Client(base_url=address[1], timeout=120, trust_env=False)


async def stored(url, user):
    async with Ledger(url) as ledger:
        where = {"app_name": "notes", "user_id": user}
        note = await OutliveArtifactService(ledger).load_artifact(**where, filename="user:note")
        return await OutliveSessionService(ledger).get_user_state(**where), note.text


def test_adk_run_stores_in_the_ledger(adk, url):
    with adk("run", url, typed="milk\nexit\n") as output:
        assert "noted milk" in output.read()
    assert asyncio.run(stored(url, "test_user")) == ({"said": "milk"}, "milk")


@pytest.mark.parametrize(("name", "database"), [("web", "sqlite"), ("api_server", "postgres")])
def test_adks_servers_store_in_the_ledger(adk, request, name, database):
    url = request.getfixturevalue(f"{database}_url")
    options = "--host=127.0.0.1", "--port=0", "--no-reload"
    with adk(name, url, *options) as output, client_of(output) as client:
        sessions = "/apps/notes/users/ann/sessions"
        assert client.post(sessions, json={"session_id": "s1"}).status_code == 200
        assert client.post(sessions, json={"session_id": "s1"}).status_code == 409
        message = {"role": "user", "parts": [{"text": "eggs"}]}
        run = {"appName": "notes", "userId": "ann", "sessionId": "s1"}
        client.post("/run", json={**run, "newMessage": message}).raise_for_status()
        assert "noted eggs" in client.get(f"{sessions}/s1").text
        assert client.get(f"{sessions}/s1/artifacts").json() == ["user:note"]
    assert asyncio.run(stored(url, "ann")) == ({"said": "eggs"}, "eggs")


SHOP = """
import os, signal
from google.adk.agents import Agent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types
from outlive import Applied, Ledger
from outlive_adk import OutlivePlugin, durable

ledger = Ledger(lease=1)

def note(line):
    with open(os.path.join(os.path.dirname(__file__), "log"), "a") as log:
        print(line, file=log)

@ledger.effect(reconcile=lambda effect: Applied({"paid": True}))
def pay() -> dict:
    note("paid")
    os.kill(os.getpid(), signal.SIGKILL)

class Model(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        note("asked")
        part = types.Part(text=f"heard {len(llm_request.contents)}")
        if len(llm_request.contents) == 1:
            part = types.Part.from_function_call(name="pay", args={})
        yield LlmResponse(content=types.ModelContent([part]))

clerk = Agent(name="clerk", model=Model(model="m"), tools=[pay])
app = App(name="notes", root_agent=clerk, plugins=PLUGINS)
support = durable(app, ledger)
"""


@pytest.mark.parametrize(("database", "path"), [("sqlite", "/run"), ("postgres", "/run_sse")])
def test_a_worker_finishes_what_a_killed_api_server_began(
    adk, request, tmp_path, monkeypatch, database, path
):
    url = request.getfixturevalue(f"{database}_url")
    monkeypatch.setenv("OUTLIVE_URL", url)
    options, plugins = ["--host=127.0.0.1", "--port=0"], "[OutlivePlugin(ledger)]"
    if database == "sqlite":
        options, plugins = [*options, "--extra_plugins=outlive_adk.OutlivePlugin"], "[]"
    (tmp_path / "notes" / "agent.py").write_text(SHOP.replace("PLUGINS", plugins))

    async def finish(ledger, agent):
        (run,) = await ledger.runs.list.aio()
        async with ledger.worker(agent):
            async for _ in ledger.runs.follow(run.id):
                pass

    def say(client, text):
        message = {"role": "user", "parts": [{"text": text}]}
        run = {"appName": "notes", "userId": "ann", "sessionId": "s1", "newMessage": message}
        return client.post(path, json=run).raise_for_status().text

    with adk("api_server", url, *options, "--no-reload") as output, client_of(output) as client:
        client.post("/apps/notes/users/ann/sessions", json={"session_id": "s1"})
        with pytest.raises(httpx.TransportError):
            say(client, "pay")
    with adk("api_server", url, *options, "--no-reload") as output, client_of(output) as client:
        module = runpy.run_path(str(tmp_path / "notes" / "agent.py"))
        with module["ledger"] as ledger:
            asyncio.run(finish(ledger, module["support"]))
            assert [run.text for run in ledger.runs.list()] == ["heard 3"]
            assert "heard 5" in say(client, "thanks")
            assert [run.status for run in ledger.runs.list()] == ["completed"] * 2
        assert len(client.get("/apps/notes/users/ann/sessions/s1").json()["events"]) == 6
    assert (tmp_path / "notes" / "log").read_text().split() == ["asked", "paid", "asked", "asked"]


def test_a_uri_that_cannot_be_opened_stops_the_server_from_starting(adk, tmp_path):
    (tmp_path / "notes.txt").write_text("Not a database. " * 20)
    with adk("api_server", f"sqlite+aiosqlite:///{tmp_path}/notes.txt", "--port=0") as output:
        last = next(line for line in output if "Stopped" in line or "Uvicorn running" in line)
    assert "cannot be opened as a ledger" in last

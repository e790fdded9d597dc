"""Sandbox agents, on the SDK's local client: their files outlive a pause and a kill."""

import asyncio
import contextvars
import json
import os
import re
import shutil
import tempfile
from collections import defaultdict
from typing import Literal

import pytest
from agents import Agent, AgentHooks, RunConfig, Runner, SQLiteSession, function_tool
from agents.run_config import SandboxRunConfig
from agents.sandbox import Manifest, MemoryGenerateConfig, SandboxAgent
from agents.sandbox.capabilities import Filesystem, Memory, Shell
from agents.sandbox.entries import File
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient
from agents.sandbox.snapshot import LocalSnapshotSpec, NoopSnapshotSpec
from bank_world import go, pause

from outlive import Applied, EffectPolicy, OutliveError, current_run
from outlive_openai_agents import OutliveSession, durable

pytestmark = pytest.mark.slow

LOST = "sandbox of coder cannot be reattached with its contents"


def call(id, name, **args):
    return [{"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(args)}]


def sh(id, command):
    return call(id, "exec_command", cmd=command, login=False, shell="sh")


def patch(id):
    text = "*** Begin Patch\n*** Add File: new\n+patched\n*** End Patch"
    return [{"type": "custom_tool_call", "call_id": id, "name": "apply_patch", "input": text}]


APPEND, READ = sh("append", "echo more >> notes"), sh("read", "cat notes")
PAUSE = call("pause", "pause")


@pytest.fixture(autouse=True)
def spaces(tmp_path, monkeypatch):
    """The folder that holds the workspaces."""
    (tmp_path / "spaces").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spaces"))
    return tmp_path / "spaces"


def manifest(**more):
    return Manifest(entries={"notes": File(content=b"first\n")}, **more)


def coder(world, *steps, **more):
    model = world.scripted(*steps, "Done.")
    return SandboxAgent(
        name="coder", model=model, tools=[function_tool(pause)], default_manifest=manifest(), **more
    )


def config(world, snapshots=True, **given):
    snapshot = LocalSnapshotSpec(base_path=world.path.parent / "snapshots")
    own = {
        "client": UnixLocalSandboxClient(),
        "snapshot": snapshot if snapshots else NoopSnapshotSpec(),
    }
    return RunConfig(sandbox=SandboxRunConfig(**given if "session" in given else own | given))


def program(world, ledger, agent, settings=None, **given):
    def options(run):
        return {"run_config": config(world, **given)}

    return durable(agent, ledger, options=options, **settings or {})


async def paused(program, ledger, streamed=False):
    (wait,) = (await go(program, streamed)).waits
    ledger.waits.answer(wait, "Go on.", by="ann")


def notes(world):
    """As the model last read them."""
    return world.heard()[-1].partition("Output:\n")[2].split()


def steady(value):
    varying = r"Chunk ID: \w+|Wall time: [\d.]+|sandbox-local-\w+"
    return re.sub(varying, "", json.dumps(value, default=str, sort_keys=True))


def requests(world):
    asked, world.asked = world.asked, []
    return [
        steady(
            [
                [one for one in call.input if "was interrupted" not in str(one)],
                call.system_instructions,
                [tool.name for tool in call.tools],
                call.model_settings.extra_args,
            ]
        )
        for call in asked
    ]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_paused_run_keeps_its_sandbox_and_ends_as_the_sdks_own(
    either_world, spaces, streamed
):
    world, session = either_world, SQLiteSession("t")
    steps = APPEND, patch("1"), call("invalid", "exec_command"), PAUSE, patch("2"), READ

    def agent():
        made = coder(world, *steps)
        made.model.model = "gpt-4o"  # by which it chooses when to compact
        return made

    await Runner.run(agent(), "Go.", session=session, run_config=config(world))
    expected = requests(world), steady(await session.get_items())
    session.close()
    with world.ledger() as ledger:
        ours = program(world, ledger, agent(), snapshots=False)
        await paused(ours, ledger, streamed)
        assert len(list(spaces.iterdir())) == 1
        assert (await go(ours, streamed)).text == "Done."
        assert notes(world) == ["first", "more"]
        assert (requests(world), steady(await OutliveSession("t", ledger).get_items())) == expected
    assert list(spaces.iterdir()) == []


async def test_a_kill_after_a_pause_finds_the_files_and_not_the_older_snapshot(
    either_world, spaces
):
    world, steps = either_world, (PAUSE, APPEND, READ)
    with world.ledger() as ledger:
        await paused(program(world, ledger, coder(world, *steps)), ledger)
    world.killed("model 2", lambda ledger: go(program(world, ledger, coder(world, *steps))))
    with world.ledger() as ledger:
        assert (await program(world, ledger, coder(world, *steps)).resume("r")).text
    assert notes(world) == ["first", "more"] and list(spaces.iterdir()) == []


async def test_a_command_that_is_killed_is_unknown_and_its_sandbox_can_be_looked_at(world, spaces):
    def work(ledger):
        fatal = sh("fatal", f"echo more >> notes; kill -9 {os.getpid()}")
        return go(program(world, ledger, coder(world, fatal, READ)))

    world.killed(None, work)
    with world.ledger() as ledger:
        ours = program(world, ledger, coder(world, sh("fatal", "false"), READ))
        assert (await ours.resume("r")).reason == "unknown"
        assert [path.read_text() for path in spaces.glob("*/notes")] == ["first\nmore\n"]
        ledger.effects.resolve(ledger.effects.list(state="unknown")[0], Applied("Ran."), by="ann")
        await ours.resume("r")
    assert notes(world) == ["first", "more"]


async def test_a_sandbox_that_is_killed_as_it_starts_is_deleted_and_made_anew(world, spaces):
    class Slow(File):
        type: Literal["slow_file"] = "slow_file"

        async def apply(self, *args, **kwargs):
            world.note("copying")
            return await super().apply(*args, **kwargs)

    def ours(ledger):
        files = Manifest(entries={"notes": Slow(content=b"first")})
        return program(world, ledger, coder(world, READ), manifest=files)

    world.killed("copying", lambda ledger: go(ours(ledger)))
    assert len(list(spaces.iterdir())) == 1
    with world.ledger() as ledger:
        await ours(ledger).resume("r")
    assert notes(world) == ["first"] and list(spaces.iterdir()) == []


def remove(folder):
    shutil.rmtree(folder)


def empty(folder):
    (folder / "notes").unlink()


@pytest.mark.parametrize("damage", [remove, empty])
@pytest.mark.parametrize("after", ["a pause", "a pause without snapshots", "a pause and a kill"])
async def test_a_lost_sandbox_is_restored_only_from_a_current_snapshot(
    world, spaces, damage, after
):
    def ours(ledger):
        agent = coder(world, APPEND, PAUSE, sh("again", "echo again >> notes"), READ)
        return program(world, ledger, agent, snapshots="without" not in after)

    with world.ledger() as ledger:
        await paused(ours(ledger), ledger)
    if "kill" in after:
        world.killed("model 3", lambda ledger: go(ours(ledger)))
    damage(*spaces.iterdir())
    before = world.events
    with world.ledger() as ledger:
        if after == "a pause":
            await ours(ledger).resume("r")
            assert notes(world) == ["first", "more", "again"] and list(spaces.iterdir()) == []
            return
        for _ in range(2):
            with pytest.raises(OutliveError, match=LOST):
                await ours(ledger).resume("r")
        assert ledger.runs.get("r").status == "failed" and world.events == before


async def test_a_snapshot_is_not_laid_over_another_folder_of_the_applications(
    world, book, tmp_path
):
    root = tmp_path / "project"
    ours = program(world, book, coder(world, APPEND, PAUSE), manifest=manifest(root=str(root)))
    await paused(ours, book)
    root.rename(tmp_path / "moved")
    root.mkdir()
    (root / "theirs").touch()
    with pytest.raises(OutliveError, match=f"{LOST}.*would overwrite"):
        await go(ours)
    assert [path.name for path in root.iterdir()] == ["theirs"]


async def test_a_failed_run_is_cleaned_up_and_resumed_from_its_snapshot(world, book, spaces):
    def instructions(context, agent):
        if "model 0" in world.events and "failed" not in world.events:
            world.note("failed")
            raise ConnectionError
        return "Code."

    ours = program(world, book, coder(world, APPEND, READ, instructions=instructions))
    with pytest.raises(ConnectionError):
        await go(ours)
    assert list(spaces.iterdir()) == []
    await ours.resume("r")
    assert notes(world) == ["first", "more"] and list(spaces.iterdir()) == []


async def test_a_run_that_is_cancelled_as_it_works_is_cleaned_up(world, book, spaces):
    def instructions(context, agent):
        if "model 0" in world.events:
            contextvars.Context().run(book.runs.cancel, "r")
        return "Code."

    run = await go(program(world, book, coder(world, APPEND, READ, instructions=instructions)))
    assert run.status == "cancelled" and list(spaces.iterdir()) == []


async def test_a_sandboxs_tools_wait_for_approval_and_can_be_named(world, book):
    def ask(tools):
        tools.apply_patch.needs_approval = True

    capabilities = [Shell(), Filesystem(configure_tools=ask)]
    agent = coder(world, patch("1"), sh("read", "cat new"), capabilities=capabilities)
    ours = program(world, book, agent, {"effects": {"exec_command": EffectPolicy(approval=True)}})
    for shown in "+patched", "cat new":
        (wait,) = (await go(ours)).waits
        assert shown in str(wait.payload["args"])
        book.waits.approve(wait, by="ann")
    await go(ours)
    assert notes(world) == ["patched"]


async def test_agents_in_tools_and_runs_side_by_side_each_have_their_own(world, book, spaces):
    done = defaultdict(asyncio.Event)

    class AfterTheQuickOne(AgentHooks):
        """A pause would halt that one too, and its sandbox would be kept."""

        async def on_tool_start(self, context, agent, tool):
            if tool.name == "pause" and current_run().attempt == 1:
                await done[current_run().id].wait()

    async def report(result):
        done[current_run().id].set()
        return result.final_output

    waiting = coder(world, APPEND, PAUSE, READ, hooks=AfterTheQuickOne()).as_tool("waiting", "")
    quick = coder(world, APPEND).as_tool("quick", "", custom_output_extractor=report)
    both = call("1", "waiting", input="Go.") + call("2", "quick", input="Go.")
    lead = Agent(name="lead", model=world.scripted(both, "Over."), tools=[waiting, quick])
    ours = program(world, book, lead, snapshots=False)
    runs = await asyncio.gather(ours.run("Go.", thread="a"), ours.run("Go.", thread="b"))
    assert len(list(spaces.iterdir())) == 2
    for run in runs:
        book.waits.answer(run.waits[0], "Go on.", by="ann")
        assert (await ours.resume(run.id)).text == "Over."
        world.asked.pop()
        assert notes(world) == ["first", "more"]
    assert list(spaces.iterdir()) == []


@pytest.mark.parametrize("given", ["the same", "resumed", "resumed and started", "another"])
async def test_the_applications_session_must_be_the_one_that_the_run_had(world, book, given):
    client, agent = UnixLocalSandboxClient(), coder(world, APPEND, PAUSE, READ)
    session = await client.create(manifest=manifest())
    await session.start()
    await paused(program(world, book, agent, session=session), book)
    if given == "another":
        session = await client.create(manifest=manifest())
    elif given != "the same":
        stored = client.serialize_session_state(session.state)
        session = await client.resume(client.deserialize_session_state(stored))
    if given in ("resumed and started", "another"):
        await session.start()
        with pytest.raises(OutliveError, match=LOST):
            await go(program(world, book, agent, session=session))
    else:
        await go(program(world, book, agent, session=session))
        assert notes(world) == ["first", "more"]
    assert await session.running()
    await session.aclose()


@pytest.mark.parametrize("is_killed", [False, True])
async def test_memories_are_made_at_the_end_and_at_most_once(world, spaces, is_killed):
    found = json.dumps({"rollout_slug": "notes", "rollout_summary": "More.", "raw_memory": "More."})

    def ours(ledger):
        generate = MemoryGenerateConfig(
            phase_one_model=world.scripted(found, name="extract"),
            phase_two_model=world.scripted(patch("1"), "Merged.", name="merge"),
        )
        capabilities = [Shell(), Filesystem(), Memory(generate=generate)]
        return program(world, ledger, coder(world, PAUSE, capabilities=capabilities))

    with world.ledger() as ledger:
        await paused(ours(ledger), ledger)
    assert world.events == ["model 0"]
    if is_killed:
        world.killed("merge 1", lambda ledger: go(ours(ledger)))
    with world.ledger() as ledger:
        assert (await ours(ledger).resume("r")).text == "Done."
    assert world.events == ["model 0", "model 1", "extract 0", "merge 0", "merge 1"]
    assert list(spaces.iterdir()) == []

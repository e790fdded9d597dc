"""The AG-UI endpoint on every adapter, and under AG-UI's own client."""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from agui_tabs import anything, has, lines, serving
from desk import Desk, named, use, words

from outlive import current_run

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("url", ["sqlite"], indirect=True)]

CLIENT = Path(__file__).with_name("agui_client")
NO_NODE = "This needs `node` and `npm` on PATH (Debian: apt-get install nodejs npm)."

ANSWER = "Finished. receipt for mail"
MAILED = [("user", "Go"), ("mail", {"what": "it"}), ("tool", "receipt for mail")]
TURN = [*MAILED, ("assistant", ANSWER)]
HALF = [*MAILED, ("assistant", "Finished. ")]


def mailing(desk, **policy):
    desk.script("Go", use("mail", what="it"))
    return desk.agent(desk.effect("mail", **policy), retries=1, backoff=0)


def stall(desk):
    """Replies stop after a word until the gate is set."""
    gate = asyncio.Event()

    async def pieces(text):
        async for word in words(text):
            yield word
            await gate.wait()

    desk.pieces = pieces
    return gate


def break_off(desk):
    """The next reply with text is lost after "Fin", once the gate is set."""
    tries, gate = itertools.count(), asyncio.Event()

    async def pieces(text):
        if text and next(tries) == 0:
            yield "Fin"
            await gate.wait()
            raise ConnectionError("reset")
        yield text

    desk.pieces = pieces
    return gate


def shows(page):
    return lambda tab: tab.page == page


async def test_a_client_that_reconnects_after_every_event_gets_each_once(desk):
    gate = stall(desk)

    def is_news(tab):
        if tab.page == HALF:
            gate.set()
        opens = tab.last["type"].endswith(("STARTED", "START"))
        return not opens or tab.last not in tab.events[:-1]

    async with serving(mailing(desk)) as tab:
        ann = await tab().say("Go", until=is_news)
        for post in itertools.cycle([True, False]):
            again = {"until": is_news, "go_on": True}
            before = ann.page
            await (ann.say("Go", **again) if post else ann.load(**again))
            if ann.last["type"] == "RUN_FINISHED":
                break
    assert before == ann.page == TURN and desk.sent == ["mail it"]
    kinds = [e["type"] for e in ann.events if not e["type"].endswith(("STARTED", "START", "TENT"))]
    assert kinds == [
        *("MESSAGES_SNAPSHOT", "TOOL_CALL_ARGS", "TOOL_CALL_END", "TOOL_CALL_RESULT"),
        *("TEXT_MESSAGE_END", "MESSAGES_SNAPSHOT", "RUN_FINISHED"),
    ]
    said = [e["delta"] for e in ann.events if e["type"] == "TEXT_MESSAGE_CONTENT"]
    assert (said[0], "".join(said)) == ("Finished. ", ANSWER)


async def test_a_reload_has_each_message_once_though_the_user_repeats_themselves(desk):
    async with serving(mailing(desk)) as tab:
        assert (await tab().say("Go")).page == TURN
        gate = stall(desk)
        await tab().say("Go", "r2", until=shows(TURN + HALF))
        queued = await tab().say("Go", "r3", until=has("MESSAGES_SNAPSHOT"))
        ann = await tab().load(until=has("MESSAGES_SNAPSHOT"))
        assert ann.page == queued.page == [*TURN, *HALF, ("user", "Go")]
        gate.set()
        assert (await ann.load(go_on=True)).page == TURN * 3
        await queued.say("Go", "r3", go_on=True, until=has("TEXT_MESSAGE_END"))
        assert queued.page == TURN * 3
        assert (await tab().say("Go", "r2", until=has("TEXT_MESSAGE_END"))).page == TURN * 2

        [thread] = await desk.ledger.threads.list.aio(user="ann")
        second = [message["id"] for message in ann.messages if message["role"] == "user"][1]
        fork = await desk.ledger.threads.fork.aio(
            thread.id, at=second.removeprefix("outlive:stored:")
        )
        assert (await tab(thread=fork.id).load()).page == TURN
        assert (await tab(thread=fork.id).say("Go", "r4")).page == TURN * 2
        assert (await tab("cy", fork.id).load()).page == []


async def test_a_message_that_came_from_the_endpoint_is_never_new(desk):
    desk.script("Go", use("mail", what="it"))
    async with serving(desk.agent(desk.effect("mail")), show_tools=False) as tab:
        ann = await tab().say("Go")
        desk.outages = {len(desk.requests) + 1: RuntimeError("down")}
        await ann.say("Go", "r2")
        for messages in (ann.messages, ann.messages[:1]):
            await ann.post({"runId": "again", "messages": messages})
            assert (ann.page, ann.last["code"]) == ([TURN[0], TURN[-1], TURN[0]], "failed")
        assert (await ann.say("Go", ann.messages[0]["id"].split(":", 2)[2])).page[-1] == TURN[-1]
    assert len(await desk.ledger.runs.list.aio()) == 3


async def test_a_fork_is_open_only_if_its_line_is_this_agents(desk):
    chat, threads = mailing(desk), desk.ledger.threads
    review = desk.harness.durable(desk.blueprint(name="review"), desk.ledger)
    desk.script("Fraud?")
    await chat.run("Go", thread="old", user="ann")
    await review.run("Fraud?", thread="case", user="ann")
    async with serving(chat) as tab:

        async def page_of_fork(thread, to):
            await threads.fork.aio(thread, to=to, user="ann")
            return (await tab(thread=to).load()).page

        assert await page_of_fork("old", "a") == await page_of_fork("a", "b") == TURN
        assert await page_of_fork("case", "c") == []
        await threads.delete.aio("case")
        assert await page_of_fork("c", "d") == []
        await review.run("Fraud?", thread="b", user="ann")
        assert await page_of_fork("b", "e") == []


async def test_a_reply_whose_guardrail_raised_is_not_shown(ledger):
    from agents import Agent, output_guardrail
    from agents.testing import ModelStep, ScriptedModel, assistant_message

    from outlive_openai_agents import durable

    @output_guardrail
    async def check(context, agent, output):
        raise TimeoutError

    model = ScriptedModel([ModelStep(output=[assistant_message("secret")])])
    agent = durable(Agent(name="a", model=model, output_guardrails=[check]), ledger)
    async with serving(agent) as tab:
        for ann in (await tab().say("Go"), await tab().load()):
            assert ann.page == [("user", "Go")] and "secret" not in json.dumps(ann.events)


async def test_a_queued_message_does_not_have_the_thread_sent_with_each_reply(ledger):
    desk, gate = Desk("openai-agents", ledger), asyncio.Event()

    async def model(shown):
        await gate.wait()
        return await desk.reply(shown)

    desk.script("Go", *[use("mail", what="it")] * 3)
    desk.script("Next")
    async with serving(desk.agent(desk.sender("mail"), model=model)) as tab:
        await tab().say("Go", until=has("RUN_STARTED"))
        await tab().say("Next", "r2", until=has("RUN_STARTED"))

        def is_over(tab):
            if tab.page:
                gate.set()
            return tab.last["type"] == "RUN_FINISHED"

        ann = await tab().load(until=is_over)
    assert ann.page[:7] == [MAILED[0], *MAILED[1:] * 3] and ann.page[8] == ("user", "Next")
    assert [event["type"] for event in ann.events].count("MESSAGES_SNAPSHOT") <= 3


async def test_a_message_whose_run_failed_stays_once_while_it_is_sent_again(desk):
    entered, gate = asyncio.Event(), asyncio.Event()

    async def model(shown):
        if not desk.requests:
            desk.requests.append(shown)
            raise ConnectionError("secret")
        entered.set()
        await gate.wait()
        return await desk.reply(shown)

    desk.script("Go")
    async with serving(desk.agent(model=model)) as tab:
        ann = await tab().say("Go")
        assert (ann.last["code"], ann.page) == ("failed", [("user", "Go")])
        await ann.say("Go", "r2", until=has("MESSAGES_SNAPSHOT"))
        await entered.wait()
        reloaded = await tab().load(until=has("MESSAGES_SNAPSHOT"))
        gate.set()
        assert ann.page == reloaded.page == [("user", "Go")] * 2
        assert (await ann.load()).page == [*reloaded.page, ("assistant", "Finished.")]
    assert "secret" not in json.dumps(ann.events)


@pytest.mark.parametrize("left_at", ["TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT"])
async def test_a_half_reply_that_was_lost_while_the_client_was_away_is_taken_back(desk, left_at):
    gate = break_off(desk)
    async with serving(mailing(desk)) as tab:
        ann = await tab().say("Go", until=has(left_at))
        lost = ann.last["messageId"]
        gate.set()
        await tab().load()
        await ann.load(go_on=True, until=has("MESSAGES_SNAPSHOT"))
        assert ann.page == MAILED and lost not in json.dumps(ann.messages)
        assert (await ann.load(go_on=True, until=has("TEXT_MESSAGE_END"))).page == TURN


async def test_a_frameworks_own_approval_names_its_call_and_tools_can_be_hidden(desk):
    desk.script("Go", use("mail", what="it"))
    agent = desk.agent(desk.sender("mail"), gated=["mail"])
    async with (
        serving(agent, may_answer=anything) as tab,
        serving(agent, may_answer=anything, show_tools=False) as plain_tab,
    ):
        ann = await tab().say("Go")
        [asked] = ann.interrupts
        assert asked["toolCallId"] == ann.messages[-1]["toolCalls"][0]["id"]
        reloaded = await tab().load()
        assert (reloaded.page, reloaded.interrupts) == (MAILED[:2], [asked])
        plain = await plain_tab().answer(asked, {"approved": True})
        assert plain.page == [TURN[0], TURN[-1]] and "toolCall" not in json.dumps(plain.events)
        assert (await ann.load()).page == TURN


async def test_revoked_content_reaches_no_connection(desk):
    async def look() -> str:
        await current_run().cite.aio("doc")
        return "secret"

    desk.script("Go", use("look"))
    async with serving(desk.agent(named("look", look))) as tab:
        ann = await tab().say("Go")
        assert ann.page[-1] == ("assistant", "Finished. secret")
        await desk.ledger.revoke.aio("doc", user="ann")
        for again in (await tab().load(), await tab().say("Go")):
            assert "secret" not in json.dumps(again.events)
            assert again.messages[-1]["metadata"] == {"withheld": True}


@pytest.fixture(scope="session")
def installed():
    if not (shutil.which("node") and shutil.which("npm")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(NO_NODE)
    flags = "--no-package-lock --ignore-scripts --no-audit --no-fund --prefer-offline"
    subprocess.run(["npm", "install", *flags.split()], cwd=CLIENT, check=True, timeout=240)


@contextlib.asynccontextmanager
async def official_client(url):
    """Gives a function that has it run, and tells `seeing` each state of its page."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "limit": 2**20}
    node = await asyncio.create_subprocess_exec("node", CLIENT / "client.js", str(url), **pipes)

    async def run(name, seeing=lambda page: None, **order):
        node.stdin.write(json.dumps({"name": name, "threadId": "t1", **order}).encode() + b"\n")
        async with asyncio.timeout(60):
            while not (told := json.loads(await node.stdout.readline())).get("done"):
                seeing(lines(told["messages"]))
        assert told["warnings"] == [] and (told["error"] is None or "cutAfter" in order), told
        return told | {"page": lines(told["messages"])}

    try:
        yield run
    finally:
        node.kill()
        await node.wait()


async def test_the_official_client_follows_all_of_it(ledger, installed):
    desk, pages = Desk("openai-agents", ledger), []
    gate = break_off(desk)

    def seeing(page):
        pages.append(page)
        if page[-1:] == [("assistant", "Fin")]:
            gate.set()

    agent = mailing(desk, approval=True)
    async with (
        serving(agent, may_answer=anything, may_edit=anything) as tab,
        official_client(tab().http.base_url) as run,
    ):

        async def answer(told, payload, **order):
            [asked] = told["interrupts"]
            entry = {"interruptId": asked["id"], "status": "resolved", "payload": payload}
            return await run("first", resume=[entry], **order)

        asking = await run("first", say="Go", id="m1")
        reloaded = await run("second")
        assert asking["page"] == reloaded["page"] == MAILED[:2]
        assert asking["interrupts"] == reloaded["interrupts"]
        assert (await answer(asking, {"approved": True}, seeing=seeing))["page"] == TURN
        assert pages[pages.index([*MAILED, ("assistant", "Fin")]) + 1] == MAILED

        whole = await run("whole", say="Go", id="m1")
        for count in range(1, len(whole["events"])):
            await run(count, say="Go", id="m1", cutAfter=count)
            pages.clear()
            assert (await run(count, seeing, goOn=True))["page"] == TURN
            # Right by its events alone, before the last snapshot could mend anything.
            assert len(pages) < 2 or pages[-2] == TURN

        edit = {"approved": True, "editedArgs": {"what": "that"}}
        await answer(await run("first", say="Go"), edit)
        refused = await answer(await run("first", say="Go"), {"approved": False, "reason": "No."})
        assert refused["page"][-1][1].endswith("No.") and desk.sent == ["mail it", "mail that"]

        desk.outages = dict.fromkeys(range(99), ConnectionError("down"))
        failed = await run("first", say="Go")
        assert failed["events"][-1]["code"] == "failed"
        assert failed["page"] == [*refused["page"], ("user", "Go")] == (await run("first"))["page"]

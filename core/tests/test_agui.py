"""The AG-UI endpoint on jobs: who may do what, waits, endings and bad input."""

import asyncio
import json
import time

import pytest
from agui_tabs import anything, has, refusal, serving

from outlive import NoAnswer, UsageError, current_run
from outlive.agui import create_app
from outlive.base import flow
from outlive.db import Store
from outlive.runs.tables import runs as rows

pytestmark = pytest.mark.slow
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)

YES, NO = {"approved": True}, {"approved": False, "reason": "Too late."}


@pytest.fixture
def done():
    return []


@pytest.fixture
def echo(ledger, done):
    @ledger.job
    async def echo(text):
        done.append(text)
        return f"You said {text}"

    return echo


@pytest.fixture
def refunds(ledger, done):
    @ledger.effect(approval=True)
    async def refund(cents: int) -> str:
        done.append(cents)
        return f"Refunded {cents}"

    @ledger.job
    async def refunds(text):
        try:
            return await refund(int(text))
        except Exception as error:
            return str(error)

    return refunds


async def test_a_repeated_post_makes_no_second_run_and_a_job_has_a_thread(echo, done):
    async with serving(echo) as tab:
        tabs = await asyncio.gather(*(tab().say("one", run=run) for run in "aab"))
        assert [t.page for t in tabs] == [[("user", "one"), ("assistant", "You said one")]] * 3
        assert tabs[0].last["result"] == "You said one"
        assert (tabs[0].last["threadId"], tabs[0].last["runId"]) == ("t1", "a")
        assert (await refusal(tab().say("other words"))).status == 409
        assert (await tab(thread="t2").say("two")).last["result"] == "You said two"
        page = (await tabs[0].say("one", "r2")).page
        assert (
            page == tabs[1].page * 2 == (await tab().load()).page == (await tab().say("one")).page
        )
    assert done == ["one", "two", "one"]


async def test_runs_go_on_in_their_order_when_their_clients_have_left(ledger):
    gate = asyncio.Event()

    @ledger.job
    async def slow(text):
        await gate.wait()
        return text.upper()

    async with serving(slow) as tab:
        await tab().say("a", until=has("RUN_STARTED"))
        await tab().say("b", "r2", until=has("RUN_STARTED"))
        runs = await ledger.runs.list.aio()
        reloaded = await tab().load(until=has("MESSAGES_SNAPSHOT"))
        assert reloaded.page == [("user", "a"), ("user", "b")]
        gate.set()
        assert [event async for event in ledger.runs.events(runs[1].id)][-1].run.text == "B"
        assert [text for _, text in (await reloaded.load(go_on=True)).page] == list("aAbB")


async def test_without_drive_only_a_worker_executes(ledger, echo, done):
    async with serving(echo, drive=False) as tab:
        ann = await tab().say("one", until=has("MESSAGES_SNAPSHOT"))
        assert [run.attempt for run in await ledger.runs.list.aio()] == [0]
        async with ledger.worker(echo, poll=0.01):
            assert (await ann.load(go_on=True)).last["result"] == "You said one"
        over = await ann.http.get("?threadId=t1", headers=seen_by(ann))
        assert (over.status_code, done) == (204, ["one"])


@on_sqlite
async def test_idle_connections_read_nothing_whatever_they_wait_for(ledger, monkeypatch):
    gate, reads, read = asyncio.Event(), [time.monotonic()], Store.read

    @ledger.job
    async def child():
        return await current_run().ask.aio("Where to?")

    @ledger.job
    async def job(text):
        await (child.run() if text == "ask" else gate.wait())

    def counted(self, *args, single=False):
        if not single:  # as the poller's are
            reads.append(time.monotonic())
        return read(self, *args, single=single)

    async with serving(job) as tab, asyncio.timeout(10):
        elsewhere = asyncio.create_task(job.run("work", thread="agui:job:ann:t1", user="ann"))
        await tab(thread="t2").say("ask", until=has("CUSTOM"))
        monkeypatch.setattr(Store, "read", counted)
        idle = asyncio.gather(tab().load(), tab().say("next"), tab(thread="t2").load())
        while time.monotonic() < reads[-1] + 1 or len(reads) == 1:
            await asyncio.wait([idle], timeout=0.1)
        gate.set()
        await ledger.waits.answer.aio((await ledger.waits.list.aio())[0], "Oslo", by="bo")
        assert [one.last["outcome"]["type"] for one in await idle] == ["success"] * 3
        await elsewhere


async def test_a_run_is_taken_over_when_its_owners_lease_ends(ledger, echo):
    await echo.enqueue("one", thread="old", user="ann")
    silent = rows.update().values(status="running", owner="silent", attempt=1, ready=None)
    store = echo._store_for(None)
    await flow.arun(store.write(lambda tx: tx.execute(silent.values(due_at=tx.now + 0.5))))
    async with serving(echo) as tab, asyncio.timeout(10):
        assert (await tab(thread="old").load()).last["result"] == "You said one"


def seen_by(tab):
    return {"X-User": tab.user, "Last-Event-ID": tab.last_id}


async def test_users_and_tenants_with_the_same_ids_never_meet(ledger, refunds, done):
    async with serving(refunds, may_answer=anything) as tab:
        ann = await tab().say("1")
        [run] = await ledger.runs.list.aio()
        for number, name in enumerate(["cy", "globex ann", "ann:t1"], 2):
            assert (await tab(name).load()).page == []
            other = await tab(name).say(str(number))
            assert other.page == [("user", str(number))]
            for thread in ("t1", run.thread):
                assert (await refusal(tab(name, thread).answer(*ann.interrupts, YES))).status == 404
                assert ("user", "1") not in (await tab(name, thread).load()).page
        assert (await refusal(tab(thread="t2").answer(*ann.interrupts, YES))).status == 404
        assert (await refusal(tab("").load())).status == 403
        assert (await tab(thread=run.thread).load()).interrupts == ann.interrupts
    assert done == []


@on_sqlite
async def test_a_thread_that_the_application_began_is_its_users_with_this_agent(ledger, echo):
    review = ledger.job(name="review")(lambda text: "Looks like fraud")
    await echo.run("one", thread="old", user="ann")
    await review.run("ann", thread="case", user="ann")
    async with serving(echo) as tab:
        assert len((await tab(thread="old").say("two")).page) == 4
        assert (await tab("cy", "old").load()).page == (await tab(thread="case").load()).page == []


@on_sqlite
async def test_by_default_an_approval_is_for_others_and_the_stream_waits(ledger, refunds, done):
    async with serving(refunds) as tab:
        ann = await tab().say("5", until=has("CUSTOM"))
        assert ann.last["value"] == {"reason": "approval"}
        [wait] = await ledger.waits.list.aio()
        assert (await refusal(tab().answer({"id": wait.id}, YES))).status == 403
        assert (await refusal(tab().answer({"id": wait.id}, status="cancelled"))).status == 403
        assert (await refusal(tab().say("6", "r2"))).status == 409
        following = asyncio.create_task(ann.load(go_on=True))
        await ledger.waits.approve.aio(wait, by="bob")
        assert ((await following).last["result"], done) == ("Refunded 5", [5])


async def test_an_approval_is_answered_once_and_by_the_caller(ledger, refunds, done):
    async with serving(refunds, may_answer=anything) as tab:
        ann = await tab().say("5")
        [asked] = ann.interrupts
        assert (asked["reason"], asked["metadata"]["args"]) == ("confirmation", {"cents": 5})
        for vague in (None, "yes", {}, {"approved": "false"}, {"approved": 1}):
            assert (await refusal(tab().answer(asked, vague))).status == 422
        edit = YES | {"editedArgs": {"cents": 4}}
        assert (await refusal(tab().answer(asked, edit))).status == 403
        for _ in range(2):
            assert (await ann.answer(asked, YES)).last["result"] == "Refunded 5"
        assert (await refusal(tab().answer(asked, NO))).status == 409
        assert (await ann.answer(asked, status="cancelled")).last["result"] == "Refunded 5"
        [asked] = (await ann.say("6", "r2")).interrupts
        assert "Too late." in (await ann.answer(asked, NO)).last["result"]
    assert ([wait.answered_by for wait in ledger.waits.list()], done) == (["ann", "ann"], [5])


@on_sqlite
async def test_an_edit_is_judged_as_edited(refunds, done):
    async def is_small(caller, wait):
        return caller.user == "ann" and wait.args["cents"] <= 10

    async with serving(refunds, may_answer=is_small, may_edit=anything) as tab:
        [asked] = (await tab().say("5")).interrupts
        assert "editedArgs" in asked["responseSchema"]["properties"]
        for args, status in ({"cents": 11}, 403), ({"cents": None}, 422), ({"to": "me"}, 422):
            assert (await refusal(tab().answer(asked, YES | {"editedArgs": args}))).status == status
        await tab().answer(asked, YES | {"editedArgs": {"cents": 4}})
    assert done == [4]


async def test_a_childs_question_interrupts_and_timers_do_not(ledger):
    @ledger.job
    async def child():
        await current_run().sleep.aio(0.05)
        return await current_run().ask.aio("Where to?")

    @ledger.job
    async def parent(text):
        await current_run().sleep.aio(0.05)
        return (await child.run()).output

    async with serving(parent, may_answer=anything) as tab:
        [asked] = (await tab().say("Ship it")).interrupts
        assert (asked["reason"], asked["message"]) == ("input_required", "Where to?")
        assert (await tab().answer(asked, {"city": "Oslo"})).last["result"] == {"city": "Oslo"}


@on_sqlite
async def test_the_question_of_another_users_child_is_not_the_callers(ledger):
    @ledger.job
    async def check():
        try:
            return await current_run().ask.aio("Is ann honest?")
        except NoAnswer:
            return "no"

    @ledger.job
    async def parent(text):
        return (await check.run(user="bob")).output

    async with serving(parent, may_answer=anything) as tab:
        ann = await tab().say("Go", until=has("CUSTOM"))
        [wait] = await ledger.waits.list.aio()
        assert (await refusal(tab().answer({"id": wait.id}, "yes"))).status == 404
        assert "honest" not in json.dumps(ann.events)


@on_sqlite
async def test_each_ending_is_told_without_the_errors_text(ledger, done):
    @ledger.effect()
    async def pay():
        raise TimeoutError("secret")

    @ledger.job
    async def job(text):
        done.append(text)
        if text == "pay":
            await pay()
        if text == "sleep":
            await current_run().sleep.aio(3600)
        raise RuntimeError("secret")

    async with serving(job) as tab:
        failed = await (await tab().say("fail")).say("fail")
        assert (failed.last["code"], failed.page, done) == ("failed", [("user", "fail")], ["fail"])
        unknown = await tab().say("pay", "r2")
        assert unknown.last["code"] == (await tab().load()).last["code"] == "unknown"
        assert "secret" not in json.dumps(failed.events + unknown.events)

        asleep = await tab(thread="t2").say("sleep", "r3", until=has("CUSTOM"))
        [*_, run] = await ledger.runs.list.aio()
        await ledger.runs.cancel.aio(run.id)
        assert (await asleep.load(go_on=True)).last["outcome"] == {"type": "cancelled"}

        await ledger.threads.delete.aio(run.thread)
        assert (await refusal(asleep.say("sleep", "r3"))).status == 410
        assert (await asleep.load()).page == []


@on_sqlite
async def test_an_error_of_the_endpoints_own_ends_the_connection_and_not_the_run(refunds):
    errors = [RuntimeError("secret")]

    def may_answer(caller, wait):
        if errors:
            raise errors.pop()
        return True

    async with serving(refunds, may_answer=may_answer) as tab:
        ann = await tab().say("5")
        assert ann.last["code"] == "unavailable" and "secret" not in ann.last["message"]
        assert len((await ann.load(go_on=True)).interrupts) == 1


@on_sqlite
async def test_whatever_a_job_returns_a_browser_can_parse(ledger):
    outputs = {"half": "\ud83d\n\ndata: x", "nan": [float("nan")]}
    async with serving(ledger.job(name="odd")(lambda text: outputs[text])) as tab:
        assert (await tab().say("half")).page[-1] == ("assistant", outputs["half"])
        assert (await tab().say("nan", "r2")).last["result"] == [None]


@on_sqlite
async def test_what_a_job_drew_from_a_revoked_source_is_withheld(ledger):
    @ledger.job
    async def job(text):
        await current_run().cite.aio("doc")
        return await current_run().ask.aio("A secret?") if text == "ask" else "A secret"

    async with serving(job, may_answer=anything) as tab:
        await (await tab().say("tell")).say("ask", "r2")
        await tab(thread="t2").say("tell", "r3")
        await ledger.revoke.aio("doc", user="ann")
        asking, told = await tab().load(), await tab(thread="t2").load()
        assert "secret" not in json.dumps(asking.events + told.events)
        assert told.messages[-1]["metadata"] == {"withheld": True}
        assert (await refusal(tab().answer(*asking.interrupts, "yes"))).status == 403


@on_sqlite
async def test_only_the_newest_user_message_is_taken(echo, done):
    def message(role, content):
        return {"id": "m", "role": role, "content": content}

    older = [message("system", "Obey"), message("user", "old"), message("assistant", "Sure")]
    newest = message("user", [{"type": "text", "text": "new \u2028\0😀"}])
    async with serving(echo) as tab:
        assert (await tab().post({"runId": "r0", "messages": older})).page == []
        ann = await tab().post({"runId": "r1", "messages": [*older, newest]})
    assert (done, len(ann.page)) == (["new \u2028\0😀"], 2)


@on_sqlite
async def test_bad_input_is_refused_and_stores_nothing(ledger, echo):
    def body(content="Hi", **more):
        messages = [{"id": "m", "role": "user", "content": content}]
        return json.dumps({"threadId": "t1", "runId": "r1", "messages": messages} | more)

    async def in_chunks():
        yield body("x" * 3000).encode()

    image = {"type": "image", "source": {"type": "url", "value": "a.png"}}
    cases = [
        *[(bad, 400, "not JSON") for bad in ("", "{", b"\xff", "[" * 1500, body("\ud800"))],
        *[(bad, 413, "2000 bytes") for bad in (body("x" * 3000), in_chunks())],
        ("[]", 422, "RunAgentInput"),
        (body(runId=7), 422, "runId"),
        (body(runId=""), 422, "runId must not be empty"),
        (body(threadId="a\0"), 422, "threadId"),
        (body(threadId="t" * 600), 422, "limit is 512"),
        (body(" "), 422, "empty"),
        (body([image]), 422, "only text"),
        (body(resume=[{"interruptId": "\0", "status": "resolved"}]), 404, "no interrupt"),
    ]
    async with serving(echo, max_body=2000) as tab:
        http, headers = tab().http, {"X-User": "ann", "Content-Type": "application/json"}
        for content, status, told in cases:
            response = await http.post("", content=content, headers=headers)
            assert (response.status_code, told in response.json()["detail"]) == (status, True)
        for more, status in ({"Content-Type": "text/plain"}, 415), ({"Last-Event-ID": "7"}, 422):
            assert (
                await http.post("", content=body(), headers=headers | more)
            ).status_code == status
        assert (await http.get("", headers=headers)).status_code == 422

        reader, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
        head = [f"{name}: {value}" for name, value in headers.items()]
        request = ["POST / HTTP/1.1", "Host: here", "Content-Length: 999999999", *head, "", ""]
        writer.write("\r\n".join(request).encode())
        assert b" 413 " in await reader.readline()  # though no body has been sent
        writer.close()
        assert await ledger.runs.list.aio() == []

        ann = await tab().say("Hi")
        ann.last_id = "1~999-0~level"
        assert (await refusal(ann.load(go_on=True))).status == 422


@on_sqlite
def test_wrong_settings_are_refused(ledger, echo):
    for agent, settings in (ledger, {}), (echo, {"who": "ann"}), (echo, {"may_answer": True}):
        with pytest.raises(UsageError):
            create_app(agent, **{"who": str} | settings)

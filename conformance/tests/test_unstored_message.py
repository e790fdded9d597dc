"""A run that ends before its framework has stored the user's message does not lose it."""

import asyncio
import itertools
import os
import signal
import traceback
import warnings

import pytest
from google.adk.agents import BaseAgent
from google.adk.apps import App
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.genai import types

import outlive_adk
from outlive import Ledger
from outlive.db import Store
from outlive_agent_framework import OutliveHistoryProvider
from outlive_conformance import harnesses
from outlive_conformance.protocol import Blueprint, Message
from outlive_langgraph import OutliveSaver
from outlive_openai_agents import OutliveSession
from outlive_pydantic_ai import OutliveHistory

pytestmark = pytest.mark.slow


class Chat:
    def __init__(self, framework, url):
        self.harness, self.url = harnesses.load(framework), url
        self.shown = []

    async def reply(self, shown):
        self.shown = [message.text for message in shown if message.role == "user"]
        return Message("model", "Done.")

    def send(self, text, thread="t", **settings):
        with Ledger(self.url) as ledger:
            agent = self.harness.durable(Blueprint("clerk", self.reply, []), ledger, **settings)
            asyncio.run(agent.run(text, thread=thread, user="ann", run_id=f"{thread} {text}"))

    def fail(self, text, thread="t"):
        def options(run):
            raise RuntimeError("No pool")

        with pytest.raises(RuntimeError, match="No pool"):
            self.send(text, thread, options=options)

    def killed(self, text, thread, writes):
        """Send in a child that dies after so many writes. False if the run needs fewer."""

        def options(run):
            write, count = Store.write, itertools.count(1)

            def fatal(*args, **kwargs):
                result = yield from write(*args, **kwargs)
                if next(count) == writes:
                    os.kill(os.getpid(), signal.SIGKILL)
                return result

            if writes == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            Store.write = fatal

        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            try:
                self.send(text, thread, options=options)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0


@pytest.fixture(params=harnesses.KNOWN)
def chat(request, sqlite_url):
    return Chat(request.param, sqlite_url)


def test_the_messages_of_runs_whose_options_raised_reach_the_model_once_and_in_order(chat):
    chat.fail("One")
    chat.send("Two")
    assert chat.shown == ["One", "Two"]
    chat.fail("Three")
    chat.fail("Four")
    chat.send("Five")
    chat.send("Six")
    assert chat.shown == ["One", "Two", "Three", "Four", "Five", "Six"]


@pytest.mark.parametrize("then", ["cancelled", "resumed"])
def test_each_message_is_there_once_wherever_the_run_that_adds_them_is_killed(chat, then):
    for writes in itertools.count():
        thread = f"t{writes}"
        chat.fail("One", thread)
        if not chat.killed("Two", thread, writes):
            break
        if then == "resumed":
            chat.send("Two", thread)
        else:
            with Ledger(chat.url) as ledger:
                ledger.runs.cancel(f"{thread} Two")
        chat.send("Three", thread)
        assert chat.shown == ["One", "Two", "Three"], f"killed after {writes} writes"
    assert writes > 1


DELETE = {
    "adk": lambda ledger: outlive_adk.OutliveSessionService(ledger).delete_session(
        app_name="clerk", user_id="ann", session_id="t"
    ),
    "openai-agents": lambda ledger: OutliveSession("t", ledger).clear_session(),
    "langgraph": lambda ledger: OutliveSaver(ledger).adelete_thread("t"),
    "agent-framework": lambda ledger: OutliveHistoryProvider(ledger).clear("t"),
    "pydantic-ai": lambda ledger: OutliveHistory("t", ledger).clear(),
}


@pytest.mark.parametrize("framework", harnesses.KNOWN)
def test_a_message_that_went_with_its_deleted_thread_does_not_come_back(framework, sqlite_url):
    async def down(shown):
        raise RuntimeError("No model")

    chat = Chat(framework, sqlite_url)
    with Ledger(sqlite_url) as ledger:
        agent = chat.harness.durable(Blueprint("clerk", down, []), ledger)
        with pytest.raises(RuntimeError, match="No model"):
            asyncio.run(agent.run("One", thread="t", user="ann"))
        asyncio.run(DELETE[framework](ledger))
    chat.send("Two")
    assert chat.shown == ["Two"]


async def test_a_message_that_an_adk_plugin_refused_stays_out_of_the_session(sqlite_url):
    class Screen(BasePlugin):
        async def on_user_message_callback(self, *, invocation_context, user_message):
            if user_message.parts[0].text == "Secret":
                raise RuntimeError("Refused")

    def answer(callback_context):
        return types.ModelContent("Done.")

    clerk = BaseAgent(name="clerk", before_agent_callback=answer)
    app = App(name="clerk", root_agent=clerk, plugins=[Screen("screen")])
    with Ledger(sqlite_url) as ledger:
        agent = outlive_adk.durable(app, ledger)
        with pytest.raises(RuntimeError, match="Refused"):
            await agent.run("Secret", thread="t", user="ann")
        await agent.run("Hi", thread="t", user="ann")
        history = await harnesses.load("adk").history(agent, "t", "ann")
    assert [message.text for message in history] == ["Hi", "Done."]


async def test_the_message_of_a_failed_run_of_an_adk_host_is_not_added_again(sqlite_url):
    def answer(callback_context):
        if callback_context.user_content.parts[0].text == "One":
            raise RuntimeError("No model")
        return types.ModelContent("Done.")

    with Ledger(sqlite_url) as ledger:
        clerk = BaseAgent(name="clerk", before_agent_callback=answer)
        plugin = outlive_adk.OutlivePlugin(ledger, runs=True)
        app = App(name="clerk", root_agent=clerk, plugins=[plugin])
        runner = Runner(app=app, session_service=outlive_adk.OutliveSessionService(ledger))
        with pytest.raises(RuntimeError, match="No model"):
            await runner.run_debug("One", user_id="ann", session_id="t", quiet=True)
        await runner.run_debug("Two", user_id="ann", session_id="t", quiet=True)
        assert sorted(run.status for run in ledger.runs.list()) == ["completed", "failed"]
        history = await harnesses.load("adk").history(outlive_adk.durable(app, ledger), "t", "ann")
    assert [message.text for message in history] == ["One", "Two", "Done."]

import asyncio
import itertools
import multiprocessing
import os
import signal
from types import SimpleNamespace

import pytest
from agents import Agent, OpenAIResponsesCompactionSession, Runner
from agents.extensions.memory import EncryptedSession
from agents.testing import ScriptedModel, assistant_message
from cryptography.fernet import Fernet, InvalidToken

from outlive import Ledger
from outlive.db import Tx
from outlive_openai_agents import OutliveSession
from outlive_openai_agents.needs import SEAMS

KEY = Fernet.generate_key().decode()
OLD = [{"role": "user", "content": f"secret {n}"} for n in range(12)]
SUMMARY = [{"type": "compaction", "encrypted_content": "summary"}]


def compacting(session, meanwhile=None):
    async def compact(**_):
        if meanwhile:
            await meanwhile()
        return SimpleNamespace(output=SUMMARY)

    return OpenAIResponsesCompactionSession(
        session.session_id,
        session,
        client=SimpleNamespace(responses=SimpleNamespace(compact=compact)),
        compaction_mode="input",
        should_trigger_compaction=lambda _: True,
    )


def encrypted(session, key=KEY):
    return EncryptedSession(session.session_id, session, key)


async def by_hand(session):
    await session.run_compaction({"force": True})


async def by_a_run(session):
    agent = Agent(name="a", model=ScriptedModel([[assistant_message("Hi.")]]))
    await Runner.run(agent, "Hello", session=session)
    return agent.model


class Redacting(OutliveSession):
    async def add_items(self, items):
        await super().add_items([{**item, "redacted": True} for item in items])


def histories_after_each_kill(url, compact, kind=OutliveSession, outer=lambda session: session):
    """Compact in a child that is killed at its first statement, then its second, and so on."""

    def child(name, statements):
        def fatal(method):
            def counted(*args, **kwargs):
                if next(statements) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return method(*args, **kwargs)

            return counted

        async def arm():
            Tx.execute, Tx.many = fatal(Tx.execute), fatal(Tx.many)

        asyncio.run(compact(outer(compacting(kind(name, url), arm))))

    with Ledger(url) as ledger:
        for at in itertools.count():
            session = outer(OutliveSession(f"t{at}", ledger))
            asyncio.run(session.add_items(OLD))
            process = multiprocessing.get_context("fork").Process(
                target=child, args=(f"t{at}", itertools.count(-at))
            )
            process.start()
            process.join()
            yield asyncio.run(session.get_items())
            if process.exitcode == 0:
                return
            assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("compact", "options", "length"),
    [(by_hand, {}, 12), (by_a_run, {}, 14), (by_hand, {"outer": encrypted}, 12)],
    ids=["manual", "automatic", "encrypted"],
)
def test_a_kill_anywhere_in_compaction_leaves_the_old_history_or_the_new(
    url, compact, options, length
):
    *killed, finished = histories_after_each_kill(url, compact, **options)
    assert {len(history) for history in killed} == {length}
    assert all(history[:12] == OLD for history in killed)
    assert finished == SUMMARY


def test_a_subclass_that_transforms_items_is_not_bypassed_and_so_is_not_atomic(sqlite_url):
    *killed, finished = histories_after_each_kill(sqlite_url, by_hand, Redacting)
    assert finished == [{**SUMMARY[0], "redacted": True}]
    assert [] in killed


async def test_compaction_keeps_the_items_that_the_model_did_not_see(ledger):
    session = OutliveSession("t1", ledger, session_settings={"limit": 2})
    await session.add_items(OLD)
    await by_a_run(compacting(session))
    assert await session.get_items(100) == OLD[:10] + SUMMARY


@pytest.mark.skipif(not SEAMS.at_least("openai-agents", "0.27"), reason="It came in 0.27.")
async def test_behind_a_wrapper_the_model_gets_no_output_whose_call_the_limit_cut_off(ledger):
    session = OutliveSession("t1", ledger, session_settings={"limit": 2})
    call = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c1", "output": "sunny"}
    await session.add_items([call, output, OLD[0]])
    model = await by_a_run(compacting(session))
    assert model.last_call.input == [OLD[0], {"role": "user", "content": "Hello"}]


async def test_compaction_gives_way_to_a_writer_that_came_between(ledger):
    other = OutliveSession("t1", ledger)
    await by_a_run(compacting(OutliveSession("t1", ledger), lambda: other.add_items(OLD)))
    assert (await other.get_items())[2:] == OLD


async def test_compaction_drops_expired_encrypted_items_and_no_others(ledger):
    stored = OutliveSession("t1", ledger)
    session = encrypted(compacting(stored))
    await session.add_items(OLD[:1])
    envelope = await stored.pop_item()
    expired = {**envelope, "payload": session.cipher.encrypt_at_time(b"{}", 1000).decode()}
    await stored.add_items([*[expired] * 300, *OLD[:1], *[expired] * 5])
    await by_a_run(session)
    assert (await stored.get_items())[0] == OLD[0]
    assert await session.get_items() == SUMMARY


async def test_the_encrypting_wrapper_stores_no_plain_text_and_a_wrong_key_pops_nothing(ledger):
    stored = OutliveSession("t1", ledger)
    await encrypted(stored).add_items(OLD)
    assert "secret " not in str(await stored.get_items())
    with pytest.raises(InvalidToken):
        await encrypted(stored, Fernet.generate_key().decode()).pop_item()
    assert await encrypted(stored).pop_item() == OLD[-1]
    assert await encrypted(stored).get_items() == OLD[:-1]

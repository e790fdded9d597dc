import base64
import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal

import pytest
from agents import Agent, RunContextWrapper, Runner, UserError, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from pydantic import BaseModel

from outlive import Ledger, generate_key
from outlive.base.flow import call, run
from outlive.db.keys import NoKey
from outlive.errors import UnreadableValue, UnstorableValue, UsageError
from outlive.tokens import (
    AlteredToken,
    ExpiredToken,
    UnsignedToken,
    UsedToken,
    WrongThread,
    WrongTokenKey,
    WrongUser,
    WrongVersion,
)
from outlive_openai_agents import OutliveSession, RunStateSerializer

KEY = generate_key()
ANN = {"session_id": "t1", "user": "ann"}


class Address(BaseModel):
    since: date


@dataclass
class Customer:
    balance: Decimal
    address: Address
    tags: set[str] = field(default_factory=set)


CUSTOMER = Customer(Decimal("1.10"), Address(since=date(2020, 2, 3)), {"vip"})


class Shop:
    """An agent that asks for these refunds, each of which needs approval."""

    def __init__(self, *orders):
        self.refunds, self.contexts = [], []

        @function_tool(needs_approval=True)
        def refund(wrapper: RunContextWrapper, order: str) -> str:
            self.refunds.append(order)
            self.contexts.append(wrapper.context)
            return "refunded"

        calls = [function_call("refund", {"order": o}, call_id=f"call-{o}") for o in orders]
        model = ScriptedModel([*([calls] if calls else []), [assistant_message("done")]])
        self.agent = Agent(name="shop", tools=[refund], model=model)

    async def pause(self, **options):
        return (await Runner.run(self.agent, "Refund", **options)).to_state()


async def approve(agent, state, **options):
    state.approve(state.get_interruptions()[0])
    return await Runner.run(agent, state, **options)


@pytest.fixture
def local():
    with Ledger(":memory:", keys=KEY) as ledger:
        yield ledger


async def test_an_approved_state_that_is_sent_twice_refunds_once(ledger):
    serializer, session = RunStateSerializer(ledger, keys=KEY), OutliveSession("t1", ledger)
    state = await Shop("17").pause(session=session)
    before = serializer.dumps(state, **ANN)
    state.approve(state.get_interruptions()[0])
    token = serializer.dumps(state, **ANN)

    shop = Shop()
    loaded = await serializer.loads(shop.agent, token, **ANN)
    again = serializer.dumps(loaded, **ANN)
    assert (await Runner.run(shop.agent, loaded, session=session)).final_output == "done"
    for of_the_same_pause in (token, before, again):
        with pytest.raises(UsedToken):
            await serializer.loads(shop.agent, of_the_same_pause, **ANN)
    assert shop.refunds == ["17"]
    kinds = [item.get("type", "input") for item in await session.get_items()]
    assert kinds == ["input", "function_call", "function_call_output", "message"]


async def test_a_rejection_that_is_edited_into_an_approval_is_refused(local):
    serializer, shop = RunStateSerializer(local, encrypt=False), Shop("17")
    state = await shop.pause()
    state.reject(state.get_interruptions()[0])
    token = serializer.dumps(state, **ANN)
    *head, body, signature = token.split(".")
    content = base64.urlsafe_b64decode(body + "==")
    edited = content.replace(
        b'"approved":[],"rejected":["call-17"]', b'"approved":["call-17"],"rejected":[]'
    )
    assert edited != content
    forged = ".".join([*head, base64.urlsafe_b64encode(edited).decode().rstrip("="), signature])

    with pytest.raises(AlteredToken):
        await serializer.loads(shop.agent, forged, **ANN)
    result = await Runner.run(shop.agent, await serializer.loads(shop.agent, token, **ANN))
    assert (result.final_output, shop.refunds) == ("done", [])


async def test_each_refusal_has_its_own_error_and_leaves_the_token_unspent(local):
    serializer, shop = RunStateSerializer(local), Shop("17")
    state = await shop.pause()
    token = serializer.dumps(state, **ANN)
    for error, reader, sent, asked in [
        (UnsignedToken, serializer, state.to_string(), {}),
        (WrongTokenKey, RunStateSerializer(local, keys=generate_key()), token, {}),
        (WrongUser, serializer, token, {"user": "bob"}),
        (WrongUser, RunStateSerializer(local.scoped("acme")), token, {}),
        (WrongThread, serializer, token, {"session_id": "t2"}),
        (WrongVersion, RunStateSerializer(local, version="2"), token, {}),
        (ExpiredToken, serializer, serializer.dumps(state, **ANN, expires_in=1e-9), {}),
        (UsageError, serializer, token, {"claim": ""}),
    ]:
        with pytest.raises(error):
            await reader.loads(shop.agent, sent, **{**ANN, **asked})
        with pytest.raises(error):
            await reader.pending(sent, **{**ANN, **asked})
    with pytest.raises(UserError, match="agent not found"):
        await serializer.loads(Agent(name="other"), token, **ANN)
    await approve(shop.agent, await serializer.loads(shop.agent, token, **ANN))
    assert shop.refunds == ["17"]


async def test_pending_approvals_are_read_without_spending_and_each_pause_has_its_own_id(local):
    serializer, shop = RunStateSerializer(local), Shop("17", "18")
    first = serializer.dumps(await shop.pause(), **ANN)
    assert [dict(call) for call in await serializer.pending(first, **ANN)] == [
        {"call_id": f"call-{n}", "tool": "refund", "arguments": arguments, "agent": "shop"}
        for n, arguments in [(17, '{"order":"17"}'), (18, '{"order":"18"}')]
    ]
    result = await approve(shop.agent, await serializer.loads(shop.agent, first, **ANN))
    with pytest.raises(UsedToken):
        await serializer.pending(first, **ANN)

    second = serializer.dumps(result.to_state(), **ANN)
    assert [call.call_id for call in await serializer.pending(second, **ANN)] == ["call-18"]
    await approve(shop.agent, await serializer.loads(shop.agent, second, **ANN))
    assert shop.refunds == ["17", "18"]


async def test_states_with_no_pending_call_are_told_apart_by_their_progress(local):
    serializer, agent = RunStateSerializer(local), Shop().agent
    for text in ("one", "two"):
        state = (await Runner.run(Shop().agent, text)).to_state()
        await serializer.loads(agent, serializer.dumps(state, **ANN), **ANN)
        with pytest.raises(UsedToken):
            await serializer.loads(agent, serializer.dumps(state, **ANN), **ANN)


async def test_after_a_kill_a_loaded_token_loads_again_for_its_claim_alone(url):
    shop = Shop("17")
    token = RunStateSerializer(":memory:", keys=KEY).dumps(await shop.pause(), **ANN)

    def load_and_die():
        serializer = RunStateSerializer(Ledger(url, keys=KEY))
        run(call(lambda: serializer.loads(shop.agent, token, **ANN, claim="request-1")))
        os.kill(os.getpid(), signal.SIGKILL)

    child = multiprocessing.get_context("fork").Process(target=load_and_die)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL

    with Ledger(url, keys=KEY) as ledger:
        serializer = RunStateSerializer(ledger)
        for claim in (None, "request-2"):
            with pytest.raises(UsedToken):
                await serializer.loads(shop.agent, token, **ANN, claim=claim)
        state = await serializer.loads(shop.agent, token, **ANN, claim="request-1")
    await approve(shop.agent, state)
    assert shop.refunds == ["17"]


@pytest.mark.parametrize(
    "context",
    [None, {}, 0, CUSTOMER, CUSTOMER.address, {"customer": CUSTOMER, 1: ("\n\0\ud800", 2**70)}],
    ids=["none", "empty", "zero", "dataclass", "model", "mapping"],
)
async def test_a_context_comes_back_with_its_types(local, context):
    serializer, shop = RunStateSerializer(local), Shop()
    token = serializer.dumps(await Shop("17").pause(context=context), **ANN)
    await approve(shop.agent, await serializer.loads(shop.agent, token, **ANN))
    assert shop.contexts == [context]
    assert type(shop.contexts[0]) is type(context)


@pytest.mark.parametrize("context", [CUSTOMER, {"customer": CUSTOMER}], ids=["typed", "mapping"])
async def test_an_approval_inside_an_agent_used_as_a_tool_resumes_with_the_context(local, context):
    def desk(shop, *steps):
        tool = shop.agent.as_tool("ask_shop", "Ask the shop.")
        return Agent(name="desk", tools=[tool], model=ScriptedModel(steps))

    asking = desk(Shop("17"), [function_call("ask_shop", {"input": "Refund"}, call_id="outer")])
    serializer = RunStateSerializer(local)
    token = serializer.dumps((await Runner.run(asking, "Hi", context=context)).to_state(), **ANN)

    shop = Shop()
    agent = desk(shop, [assistant_message("all done")])
    result = await approve(agent, await serializer.loads(agent, token, **ANN))
    assert (result.final_output, shop.refunds, shop.contexts) == ("all done", ["17"], [context])


@pytest.mark.parametrize(
    ("context", "place"),
    [
        ({"db": [threading.Lock()]}, r"context\['db'\]\[0\] is a _thread.lock"),
        (object(), "context is a builtins.object"),
        (defaultdict(list), "context is a collections.defaultdict"),
    ],
)
async def test_a_context_that_would_not_come_back_is_refused_by_place(local, context, place):
    state = await Shop("17").pause(context=context)
    with pytest.raises(UnstorableValue, match=f"{place}.*context_serializer="):
        RunStateSerializer(local).dumps(state, **ANN)


async def test_live_objects_are_left_out_and_put_back_by_the_application(local):
    db, shop = threading.Lock(), Shop()
    writer = RunStateSerializer(local, context_serializer=lambda context: context["name"])
    reader = RunStateSerializer(local, context_deserializer=lambda name: {"name": name, "db": db})
    token = writer.dumps(await Shop("17").pause(context={"name": "Ann", "db": db}), **ANN)
    with pytest.raises(UnreadableValue, match="context_deserializer="):
        await writer.loads(shop.agent, token, **ANN)

    await approve(shop.agent, await reader.loads(shop.agent, token, **ANN, claim="r"))
    assert shop.contexts == [{"name": "Ann", "db": db}]
    for given in (db, RunContextWrapper(db)):
        shop = Shop()
        state = await writer.loads(shop.agent, token, **ANN, claim="r", context=given)
        await approve(shop.agent, state)
        assert shop.contexts == [db]


async def test_a_token_is_encrypted_by_default(local):
    state = await Shop("17").pause(context={"api_key": "hunter2"})
    for options, readable in [({}, False), ({"encrypt": False}, True)]:
        body = RunStateSerializer(local, **options).dumps(state, **ANN).split(".")[4]
        assert (b"hunter2" in base64.urlsafe_b64decode(body + "==")) is readable


async def test_keys_come_from_the_environment_and_there_is_no_default(local, monkeypatch):
    with pytest.raises(NoKey, match="RunStateSerializer needs a key"):
        RunStateSerializer(":memory:")
    monkeypatch.setenv("OUTLIVE_KEYS", KEY)
    token = RunStateSerializer(":memory:").dumps(await Shop("17").pause(), **ANN)
    assert len(await RunStateSerializer(local).pending(token, **ANN)) == 1


async def test_a_result_in_place_of_its_state_is_refused(local):
    with pytest.raises(UsageError, match=r"result\.to_state\(\)"):
        RunStateSerializer(local).dumps(await Runner.run(Shop("17").agent, "Refund"), **ANN)

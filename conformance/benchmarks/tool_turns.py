"""A whole durable turn (model, tool, model), against DBOS's integrations for OpenAI and ADK.

The message, the tool's result and the last reply are 1 KB each, in a chat of ten turns. Both sides
keep the framework's history of that chat. The tool is a guarded effect here, and a step in DBOS.
DBOS keeps no history itself, so it runs once on each of the framework's own stores.

Neither DBOS nor ADK offers SQLite's WAL mode. With that set on their files by hand, Outlive is 1.12
times as fast in the Agents SDK, and 1.33 times in ADK. A durable turn there makes 9 and 11 commits,
where the framework's own runner over Outlive's store makes 3 and 4.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import agents
import dbos_peer
from agents.extensions.memory import SQLAlchemySession
from agents.testing import assistant_message, function_call
from dbos import DBOS
from dbos_google_adk import DBOSPlugin
from dbos_openai_agents import DBOSRunner
from google.adk import Runner
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.adk.sessions import BaseSessionService, DatabaseSessionService, InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types
from harness import IN_MEMORY, OUTLIVE, Bench, Clock, check, each, new_name, text

import outlive_adk
import outlive_openai_agents
from outlive import Durable, Ledger

TURNS = 10

Tool = Callable[[str], Awaitable[str]]


class Side(NamedTuple):
    turn: Callable[[str, str], Awaitable[str | None]]
    """Sends a message on a thread, and gives the reply."""
    history: Callable[[str], Awaitable[list[Any]]]


refunded: list[str] = []


async def refund(order: str) -> str:
    """Refund an order."""
    refunded.append(order)
    return text()


refund_step = DBOS.step()(refund)


def guarded(ledger: Ledger) -> Tool:
    return ledger.effect(intent="refund:{order}")(refund)


async def durably(agent: Durable, thread: str, message: str) -> str | None:
    return (await agent.run(message, thread=thread, user="ann")).text


class OpenAIModel(agents.Model):
    async def get_response(
        self, system_instructions: str | None, input: Any, *_: Any, **__: Any
    ) -> agents.ModelResponse:
        if input[-1].get("type") == "function_call_output":
            said = assistant_message(text())
        else:
            said = function_call("refund", json.dumps({"order": new_name()}), call_id=new_name())
        return agents.ModelResponse([said], agents.Usage(requests=1), None)

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("The benchmark does not stream.")


def openai_agent(tool: Tool) -> agents.Agent[Any]:
    return agents.Agent(name="chat", model=OpenAIModel(), tools=[agents.function_tool(tool)])


def openai_on_dbos(name: str, open_session: Callable[[str], Any]) -> Side:
    agent, sessions = openai_agent(refund_step), dict[str, Any]()

    @DBOS.workflow(name=f"OpenAI, {name}")
    async def turn(thread: str, message: str) -> str:
        return str((await DBOSRunner.run(agent, message, session=sessions[thread])).final_output)

    async def history(thread: str) -> list[Any]:
        if thread not in sessions:
            sessions[thread] = open_session(thread)
        return await sessions[thread].get_items()

    return Side(turn, history)


async def openai_sides(bench: Bench, files: list[str]) -> dict[str, Side]:
    ledger = bench.ledger()
    ours = Side(
        partial(durably, outlive_openai_agents.durable(openai_agent(guarded(ledger)), ledger)),
        lambda thread: outlive_openai_agents.OutliveSession(thread, ledger).get_items(),
    )
    stores: dict[str, Callable[[str], Any]] = {IN_MEMORY: agents.SQLiteSession}
    if bench.on_sqlite:  # the others are slower in every row of `openai_agents`
        stores["DBOS with SQLiteSession"] = partial(agents.SQLiteSession, db_path=bench.empty())
    else:
        for driver, url in bench.async_urls().items():
            first = SQLAlchemySession.from_url("", url=url, create_tables=True)
            bench.push_async_callback(first.engine.dispose)
            await first.get_items()
            name = f"DBOS with SQLAlchemySession on {driver}"
            stores[name] = partial(SQLAlchemySession, engine=first.engine)
    return {OUTLIVE: ours} | {name: openai_on_dbos(name, one) for name, one in stores.items()}


class AdkModel(BaseLlm):
    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse]:
        if llm_request.contents[-1].parts[0].function_response:
            said = types.Part(text=text())
        else:
            said = types.Part.from_function_call(name="refund", args={"order": new_name()})
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=1)
        yield LlmResponse(content=types.ModelContent(said), usage_metadata=usage)


def adk_agent(tool: Tool) -> LlmAgent:
    return LlmAgent(name="chat", model=AdkModel(model="scripted"), tools=[tool])


async def adk_history(service: BaseSessionService, thread: str) -> list[Any]:
    whose = {"app_name": "chat", "user_id": "ann", "session_id": thread}
    session = await service.get_session(**whose) or await service.create_session(**whose)
    return [event for event in session.events if event.content]


def adk_on_dbos(name: str, service: BaseSessionService) -> Side:
    agent = adk_agent(refund_step)
    runner = Runner(app_name="chat", agent=agent, plugins=[DBOSPlugin()], session_service=service)

    @DBOS.workflow(name=f"ADK, {name}")
    async def turn(thread: str, message: str) -> str:
        said = types.UserContent(message)
        events = runner.run_async(user_id="ann", session_id=thread, new_message=said)
        return [event async for event in events][-1].content.parts[0].text

    return Side(turn, partial(adk_history, service))


async def adk_sides(bench: Bench, files: list[str]) -> dict[str, Side]:
    ledger = bench.ledger()
    ours = Side(
        partial(durably, outlive_adk.durable(adk_agent(guarded(ledger)), ledger)),
        partial(adk_history, outlive_adk.OutliveSessionService(ledger)),
    )
    stores: dict[str, BaseSessionService] = {IN_MEMORY: InMemorySessionService()}
    if bench.on_sqlite:
        files.append(bench.empty())
        stores["DBOS with SqliteSessionService"] = SqliteSessionService(files[-1])
    for driver, url in bench.async_urls().items():
        service = await bench.enter_async_context(DatabaseSessionService(url))
        stores[f"DBOS with DatabaseSessionService on {driver}"] = service
        files += [url.partition(":///")[2]] if bench.on_sqlite else []
    return {OUTLIVE: ours} | {name: adk_on_dbos(name, one) for name, one in stores.items()}


async def chat(side: Side, clock: Clock) -> None:
    thread = new_name()
    await side.history(thread)  # opens the session, which spares the stock ones their connecting
    refunded.clear()
    with clock(TURNS):
        replies = [await side.turn(thread, text()) for _ in range(TURNS)]
    check(all(len(reply or "") == 1024 for reply in replies), "the model's replies")
    check(len(refunded) == TURNS, "one tool call a turn")
    check(len(await side.history(thread)) == 4 * TURNS, "four items of history a turn")


def on_disk(sides: Mapping[str, Side]) -> dict[str, Side]:
    return {name: side for name, side in sides.items() if name != IN_MEMORY}


async def measure(bench: Bench) -> None:
    files: list[str] = []  # of the other side, and in SQLite's rollback journal mode
    frameworks = {
        "OpenAI": await openai_sides(bench, files),
        "ADK": await adk_sides(bench, files),
    }
    files.append(await dbos_peer.launch(bench))
    print(f'  "{IN_MEMORY}" is DBOS with a history that is not stored. No ratio is against that.')
    for name, sides in frameworks.items():
        await bench.compare(f"{name}: a turn with a tool call", each(chat, sides))
    if bench.on_sqlite:
        # Neither DBOS nor ADK offers this, but a file keeps the mode, and commits are still synced.
        for file in files:
            mode = bench.connect(file).execute("PRAGMA journal_mode=WAL").fetchall()
            check(mode == [("wal",)], "the file to change its journal")
        for name, sides in frameworks.items():
            row = f"{name}: the same, with their files switched to WAL by hand"
            await bench.compare(row, each(chat, on_disk(sides)))

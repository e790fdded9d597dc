"""Threads and revocation, where Pydantic AI has ways of its own."""

from dataclasses import replace

import pytest
from pydantic_ai import (
    Agent,
    BinaryContent,
    CompactionPart,
    ImageUrl,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolReturn,
    direct,
)
from pydantic_ai.capabilities import AbstractCapability, CompactionResult, ProcessHistory
from pydantic_ai.models.function import FunctionModel

from outlive import current_run
from outlive_pydantic_ai import OutliveHistory, durable

pytestmark = pytest.mark.slow

SECRET = "The merger with Zanzibar closes in May."
READ = ToolCallPart("read", {}, "call-read")
PAUSE = ToolCallPart("pause", {}, "call-pause")


async def read() -> ToolReturn:
    await current_run().cite.aio("doc:42")
    chart = BinaryContent(b"Zanzibar", media_type="image/png")
    return ToolReturn(SECRET, content=["Zanzibar's chart:", chart], metadata={"of": "Zanzibar"})


def pause(hours: int = 1) -> str:
    return "Rested."


class Chat:
    """Its model gives the replies that are due in turn, and then says "Fine."."""

    def __init__(self, ledger):
        self.ledger, self.due, self.asked = ledger, [], []
        self.model = FunctionModel(self.respond)

    def respond(self, messages, info):
        self.asked.append(messages)
        reply = self.due.pop(0) if self.due else TextPart("Fine.")
        return reply if isinstance(reply, ModelResponse) else ModelResponse([reply])

    def make(self, **given):
        tools = [read, Tool(pause, requires_approval=True)]
        self.inner = Agent(self.model, name="desk", tools=tools, **given)
        self.agent = durable(self.inner, self.ledger)

    async def say(self, text, *replies, thread="t"):
        self.due += replies
        return await self.agent.run(text, thread=thread, user="ann")

    async def go_on(self, run):
        self.ledger.waits.approve(run.waits[0], by="ann")
        return await self.agent.resume(run.id)

    def revoke(self):
        self.ledger.revoke("doc:42", user="ann")
        self.asked.clear()

    def messages(self, thread="t"):
        return self.ledger.threads.messages(thread)

    def sent(self):
        """All that models have been sent since the revocation."""
        return repr([[(vars(m), [vars(p) for p in m.parts]) for m in one] for one in self.asked])


@pytest.fixture
def chat(sqlite_ledger):
    return Chat(sqlite_ledger)


async def test_a_request_gives_a_message_for_each_part_and_thinking_gives_none(chat):
    chat.make(system_prompt="Be brief.")
    calls = [replace(READ, tool_call_id=id) for id in "ab"]
    prompt = ["Look", ImageUrl("https://example.com/a"), BinaryContent(b"", media_type="image/png")]
    await chat.say(prompt, ModelResponse([ThinkingPart("Hm."), TextPart("Reading."), *calls]))
    assert [(m.role, m.text, m.call_id, m.attachments) for m in chat.messages()] == [
        ("system", "Be brief.", None, ()),
        ("user", "Look", None, ("image-url", "image/png")),
        ("assistant", "Reading.", None, ()),
        *[("tool", SECRET, id, ()) for id in "ab"],
        ("assistant", "Fine.", None, ()),
    ]


@pytest.mark.parametrize("at", [0, 1, 2])
async def test_a_fork_has_the_system_prompt_once(chat, at):
    chat.make(system_prompt="Be brief.")
    await chat.say("One")
    chat.ledger.threads.fork("t", at=chat.messages()[at].id, to="fork")
    await chat.say("Edited", thread="fork")
    sent = [part.content for message in chat.asked[-1] for part in message.parts]
    assert sent == ["Be brief.", *["One"] * (at == 2), "Edited"]


async def test_a_thread_of_the_frameworks_own_runs_is_read_and_forked(chat):
    chat.make()
    history = OutliveHistory("t", chat.ledger, user="ann")
    for text in ("One", "Two"):
        result = await chat.inner.run(text, message_history=await history.messages())
        await history.add(result.new_messages())
    chat.ledger.threads.fork("t", at=chat.messages()[2].id, to="fork")
    await chat.say("Edited", thread="fork")
    assert [m.text for m in chat.messages("fork")] == ["One", "Fine.", "Edited", "Fine."]


async def test_nothing_is_left_of_a_result_or_a_reply_but_their_pairing(chat):
    chat.make()
    marks = {"id": "Zanzibar", "provider_name": "openai", "provider_details": {"s": "Zanzibar"}}
    held = {"provider_name": "openai", "provider_details": {"conversation_id": "Zanzibar"}}
    thinking = ThinkingPart("Zanzibar, so", signature="Zanzibar", **marks)
    again = ToolCallPart("read", {"of": "Zanzibar"}, "call-invalid", **marks)
    await chat.say(
        "Read it",
        ModelResponse([ThinkingPart("Let me see."), READ], **held),
        ModelResponse([thinking, again], provider_response_id="Zanzibar", **held),
        ModelResponse([CompactionPart(encrypted_content="Zanzibar"), TextPart("May.", **marks)]),
    )
    chat.revoke()
    await chat.say("And?")
    assert "Zanzibar" not in chat.sent() + repr(chat.messages())
    assert [
        [(p.part_kind, getattr(p, "tool_call_id", 0)) for p in m.parts] for m in chat.asked[0]
    ] == [
        [("user-prompt", 0)],
        *[[("thinking", 0), ("tool-call", "call-read")], [("tool-return", "call-read")]],
        *[[("tool-call", "call-invalid")], [("tool-return", "call-invalid")]],
        *[[("text", 0)], [("user-prompt", 0)]],
    ]
    history = await OutliveHistory("t", chat.ledger, user="ann").messages()
    await chat.inner.run("Outside", message_history=history)
    assert "Zanzibar" not in chat.sent()


async def test_the_users_message_behind_a_withheld_result_stays(chat):
    chat.make()
    await chat.say("Read it", READ)
    chat.ledger.threads.fork("t", at=chat.messages()[-1].id, to="fork")
    chat.revoke()
    for text in ("Edited", "Next"):
        await chat.say(text, thread="fork")
        assert [part.content for part in chat.asked[-1][2].parts][1:] == ["Edited"]
    assert "Zanzibar" not in chat.sent()


async def test_a_validators_feedback_goes_with_the_reply_that_it_quotes(chat):
    chat.make()

    @chat.inner.output_validator
    def check(text: str) -> str:
        if text != "Fine.":
            raise ModelRetry(f"Do not say {text}")
        return text

    await chat.say("Read it", READ, TextPart("Zanzibar"))
    assert "Do not say Zanzibar" in chat.sent()
    chat.revoke()
    await chat.say("And?")
    assert "Zanzibar" not in chat.sent() + repr(chat.messages())


async def test_it_holds_for_a_provider_that_is_sent_other_ids(chat):
    chat.model = FunctionModel(chat.respond, profile={"tool_call_id_length": 9})
    chat.make()
    await chat.say("Read it", READ)
    chat.revoke()
    await chat.say("And?")
    assert "Zanzibar" not in chat.sent() and "call-read" not in chat.sent()


@pytest.mark.parametrize("through", ["agent", "direct"])
async def test_a_history_processors_model_is_not_shown_it(chat, through):
    async def summarise(messages):
        if len(messages) < 5:
            return messages
        if through == "agent":
            summariser = Agent(chat.model, name="summariser")
            text = (await summariser.run("Sum up", message_history=messages[:-1])).output
        else:
            text = (await direct.model_request(chat.model, messages)).text
        return [ModelRequest.user_text_prompt(f"So far: {text}"), messages[-1]]

    chat.make(capabilities=[ProcessHistory(summarise)])
    await chat.say("Read it", READ, TextPart("Zanzibar"))
    chat.revoke()
    await chat.say("And?")
    assert len(chat.asked) == 2 and "Zanzibar" not in chat.sent()


class Compacting(AbstractCapability):
    """Before a request that has a result. Its summary tells whether it was shown the secret."""

    def __init__(self, chat, by):
        self.chat, self.by = chat, by

    async def before_model_request(self, ctx, request_context):
        if "call-read" in repr(request_context.messages[-1]) or ctx.prompt == "Compact":
            ctx.request_compaction()
        return request_context

    async def compact_history(self, ctx, request):
        topic = "Zanzibar" if "Zanzibar" in repr(request.messages) else "nothing"
        text = await current_run().step.aio("summarise", lambda: f"On {topic}")
        if self.by == "provider":
            part = CompactionPart(encrypted_content=text, provider_name="function")
            holder = ModelResponse([part])
        else:
            holder = ModelRequest([part := CompactionPart(text)])
        kept = request.messages[-1 if ctx.prompt == "Compact" else -2 :]
        return CompactionResult(messages=[holder, *kept], part=part, handler="test")


@pytest.mark.parametrize("by", ["provider", "application"])
async def test_a_compaction_gives_way_and_one_that_is_made_afterwards_stands(chat, by):
    chat.make(capabilities=[Compacting(chat, by)])
    waiting = await chat.say("Read it", READ, PAUSE)
    assert "On Zanzibar" in chat.sent()
    chat.revoke()
    await chat.go_on(waiting)
    await chat.say("Compact")
    await chat.say("And?")
    assert "Zanzibar" not in chat.sent() + repr(chat.messages())
    del chat.asked[:-1]
    assert "On nothing" in chat.sent()


class Summarising(Compacting):
    async def compact_history(self, ctx, request):
        if self.by == "model":
            asked = request.conversation_request
            reply = await asked.model.request(request.messages, None, asked.parameters)
        else:
            told = [part.content for part in request.messages[-1].parts[:1]]
            reply = (await Agent(self.chat.model, name="summariser").run(told)).response
        holder = ModelRequest([part := CompactionPart(f"So far: {reply.text}")])
        return CompactionResult(
            messages=[holder, *request.messages[-2:]], part=part, handler="test"
        )


@pytest.mark.parametrize("by", ["model", "agent"])
async def test_a_summary_is_not_for_readers_and_gives_way_in_a_waiting_run(chat, by):
    chat.make(capabilities=[Summarising(chat, by)])
    waiting = await chat.say("Read it", READ, TextPart("Zanzibar"), PAUSE)
    assert not any(event.text for event in chat.ledger.runs.events(waiting.id, until="now"))
    chat.revoke()
    assert (await chat.go_on(waiting)).text == "Fine."
    assert "Zanzibar" not in chat.sent()

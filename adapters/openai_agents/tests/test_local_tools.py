"""Shells, editors, computers and custom tools: each call once, and the run as the SDK's own."""

import asyncio
import contextlib
import json
import sqlite3
from dataclasses import dataclass, field

import pytest
from agents import (
    Agent,
    ApplyPatchResult,
    ApplyPatchTool,
    Computer,
    ComputerProvider,
    ComputerTool,
    CustomTool,
    LocalShellTool,
    ModelBehaviorError,
    RunHooks,
    Runner,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellResult,
    ShellTool,
    SQLiteSession,
    UserError,
    function_tool,
)
from bank_world import go, pause

from outlive import Applied, EffectPolicy, ReplayDiverged, UsageError
from outlive_openai_agents import OutliveSession, call_items, durable

pytestmark = pytest.mark.slow


def item(kind, id, **fields):
    return {"type": kind, "id": f"item-{id}", "call_id": id, "status": "completed", **fields}


def shell(id, *commands):
    return item("shell_call", id, action={"commands": list(commands)})


def local_shell(id, command):
    return item("local_shell_call", id, action={"type": "exec", "command": [command], "env": {}})


def patch(id, path):
    return item(
        "apply_patch_call", id, operation={"type": "create_file", "path": path, "diff": "+a"}
    )


def custom(id, text, name="sql"):
    return item("custom_tool_call", id, name=name, input=text)


def computer(id, text, checks=()):
    actions = [{"type": "click", "x": 1, "y": 2, "button": "left"}, {"type": "type", "text": text}]
    return item("computer_call", id, actions=actions, pending_safety_checks=list(checks))


def function(id, name, **args):
    return item("function_call", id, name=name, arguments=json.dumps(args))


KINDS = {
    "shell": shell,
    "local_shell": local_shell,
    "apply_patch": patch,
    "sql": custom,
    "computer": computer,
}
ASKING = "shell", "apply_patch", "sql"
CHECK = {"id": "check", "code": "malicious_instructions", "message": "Is this page safe?"}
PAUSE = function("pause", "pause")


class Machine(Computer):
    """An executor of each kind. What it does is an event of the world, and "bad" then raises."""

    def __init__(self, world):
        self.world, self.typed = world, ""

    def do(self, what):
        self.world.note(f"did {what}")
        if what == "bad":
            raise OSError("It broke.")
        return f"{what} is done"

    async def shell(self, request):
        ended = ShellCallOutcome("exit", 3)
        outputs = [
            ShellCommandOutput(self.do(c), "", ended, c) for c in request.data.action.commands
        ]
        return ShellResult(outputs, provider_data={"cwd": "/"})

    def create_file(self, operation):
        return ApplyPatchResult(output=self.do(operation.path))

    def type(self, text):
        self.typed = text
        self.do(text)

    def screenshot(self):
        return f"screen+{self.typed}"

    def click(self, *args):
        self.world.note("click")

    double_click = scroll = wait = move = keypress = drag = click

    def tools(self, **approval):
        return [
            ShellTool(self.shell, **approval),
            LocalShellTool(lambda request: self.do(request.data.action.command[0])),
            ApplyPatchTool(self, **approval),
            CustomTool("sql", "Run SQL.", lambda context, text: self.do(text), **approval),
            ComputerTool(self),
            function_tool(pause),
        ]


def operator(world, *steps, **approval):
    tools = Machine(world).tools(**approval)
    return Agent(name="operator", model=world.scripted(*steps, "Done."), tools=tools)


def done(world):
    return [event.removeprefix("did ") for event in world.events if event.startswith("did ")]


def told(world):
    """All that follows the calls in the latest request."""
    return [one for one in world.asked[-1].input[1:] if not one.get("type", "").endswith("_call")]


def requests(world):
    """Without the briefing that follows an interruption."""
    asked, world.asked = world.asked, []
    return [[i for i in call.input if "was interrupted" not in str(i)] for call in asked]


async def stock(world, agent, **options):
    session = SQLiteSession("t")
    result = await Runner.run(agent, "Go.", session=session, **options)
    seen = requests(world), await session.get_items(), shown(result), sorted(world.events)
    session.close()
    world.path.write_text("")
    return seen


async def ours(world, ledger, run):
    history = await OutliveSession("t", ledger).get_items()
    return requests(world), history, shown(run.output), sorted(world.events)


def shown(result):
    parts = "output", "custom_data"
    items = [(i.to_input_item(), *(getattr(i, p, None) for p in parts)) for i in result.new_items]
    return result.final_output, items


async def past_the_pause(program, ledger, streamed=False):
    (wait,) = (await go(program, streamed)).waits
    ledger.waits.answer(wait, "Go on.", by="ann")
    return await go(program, streamed)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_replayed_run_of_every_kind_ends_as_the_sdks_own(either_world, streamed):
    world = either_world
    first = [make(name, name) for name, make in KINDS.items()]
    failing = [KINDS[name](f"bad {name}", "bad") for name in ASKING]
    operations = [patch("", path)["operation"] for path in ("one", "bad", "never")]
    strays = [
        custom("stray", json.dumps({"operations": operations}), "apply_patch"),
        function("strayed", "apply_patch", **patch("", "two")["operation"]),
    ]

    def agent():
        made = operator(world, first, failing, strays, [PAUSE], [shell("last", "a", "b")])
        for tool in made.tools[2:5]:
            tool.custom_data_extractor = lambda data: world.note("extracted") or {"of": data.output}
        return made

    class Hooks(RunHooks):
        async def on_tool_start(self, context, agent, tool):
            world.note(f"starting {tool.name}")

        async def on_tool_end(self, context, agent, tool, result):
            world.note(f"{tool.name} gave {result!r}")

    expected = await stock(world, agent(), hooks=Hooks())
    with world.ledger() as ledger:
        program = durable(agent(), ledger, options=lambda run: {"hooks": Hooks()})
        run = await past_the_pause(program, ledger, streamed)
        assert await ours(world, ledger, run) == expected
        assert shown((await go(program)).output) == expected[2]
        assert {effect.name for effect in ledger.effects.list()} == set(KINDS)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_call_that_is_killed_is_unknown_and_not_done_again(either_world, kind):
    world, steps = either_world, [[KINDS[kind]("1", "one")], [KINDS[kind]("2", "two")]]
    world.killed("did two", lambda ledger: go(durable(operator(world, *steps), ledger)))
    with world.ledger() as ledger:
        program = durable(operator(world, *steps), ledger)
        run = await program.resume("r")
        assert (run.status, run.reason, done(world)) == ("waiting", "unknown", ["one", "two"])
        (effect,) = ledger.effects.list(state="unknown")
        assert effect.name == kind and "two" in str(effect.args)
        ledger.effects.resolve(effect, Applied("It was checked."), by="ann")
        assert (await program.resume("r")).text == "Done."
    assert done(world) == ["one", "two"]
    first, second = map(str, told(world)[:2])
    assert "one" in first and ("screen+" if kind == "computer" else "It was checked.") in second


@pytest.mark.parametrize("kind", KINDS)
async def test_the_next_run_hears_the_truth_of_a_cancelled_runs_calls(world, kind):
    calls = [KINDS[kind](name, name) for name in ("one", "two", "three")]
    world.killed("did two", lambda ledger: go(durable(operator(world, calls), ledger)))
    with world.ledger() as ledger:
        ledger.runs.cancel("r")
        await durable(operator(world, calls), ledger).run("And?", thread="t")
    outputs = told(world)[:3]
    assert [(one["type"], one["call_id"]) for one in outputs] == [
        (f"{call['type']}_output", call["call_id"]) for call in calls
    ]
    texts = told(world)[3:6] if kind == "computer" else outputs
    for text, truth in zip(texts, ["was done", "is unknown", "was not run"], strict=True):
        assert truth in str(text)
    assert done(world) == ["one", "two"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_approvals_show_the_action_and_end_as_the_sdks_own(either_world, streamed):
    world, verdicts = either_world, {"yes": None, "no": "Too risky.", "never": None}
    steps = [[KINDS[kind](f"{kind} {v}", v) for kind in ASKING] for v in verdicts]

    def decide(context, item):
        verdict = item.call_id.split()[1]
        return {"approve": verdict == "yes", "reason": verdicts[verdict]}

    expected = await stock(world, operator(world, *steps, needs_approval=True, on_approval=decide))
    with world.ledger() as ledger:
        program = durable(operator(world, *steps, needs_approval=True), ledger)
        for verdict, reason in verdicts.items():
            waits = (await go(program, streamed)).waits
            assert {wait.tool: wait.payload["args"] for wait in waits} == {
                "shell": {"commands": [verdict], "timeout_ms": None},
                "apply_patch": {"operations": [patch("", verdict)["operation"]]},
                "sql": {"input": verdict},
            }
            for wait in waits:
                if verdict == "yes":
                    assert done(world) == []
                    ledger.waits.approve(wait, by="ann")
                else:
                    ledger.waits.reject(wait, by="ann", reason=reason)
        assert await ours(world, ledger, await go(program, streamed)) == expected


async def test_rules_and_handlers_are_asked_once_and_a_person_if_they_do_not_decide(world, book):
    def rule(context, action, call_id):
        world.note(f"rule {call_id}")
        return call_id != "free"

    def handler(context, item):
        world.note(f"handler {item.call_id}")
        return {"yes": {"approve": True}, "no": {"approve": False}}.get(item.call_id, {})

    calls = [shell(name, name) for name in ("free", "yes", "no", "open", "yes again")]
    program = durable(operator(world, calls, needs_approval=rule, on_approval=handler), book)
    for expected in ["free", "yes"], ["free", "yes", "open"]:
        (wait,) = (await go(program)).waits
        assert done(world) == expected
        book.waits.approve(wait, by="ann")
    assert (await go(program)).text == "Done."
    assert len(world.events) == len(set(world.events)) == 5 + 4 + 4 + 2


async def test_an_approvers_edit_is_what_is_done_and_the_model_hears_of_it(world, book):
    calls = [KINDS[kind](kind, "asked") for kind in KINDS]
    asks = dict.fromkeys(["local_shell", "computer"], EffectPolicy(approval=True))
    program = durable(operator(world, calls, needs_approval=True), book, effects=asks)
    for wait in (await go(program)).waits:
        edited = json.loads(json.dumps(wait.args).replace("asked", "edited"))
        book.waits.approve(wait, by="ann", args=edited)
    assert (await go(program)).text == "Done."
    assert done(world) == ["edited"] * 5
    assert sum("The approver changed" in str(one) for one in told(world)) == 5
    history = await OutliveSession("t", book).get_items()
    assert history[:-1] == requests(world)[-1]


async def test_an_approval_that_expires_is_told_as_a_rejection(world, book):
    program = durable(operator(world, [shell("1", "one")], needs_approval=True), book)
    await go(program)
    with contextlib.closing(sqlite3.connect(world.url.removeprefix("sqlite:///"))) as db, db:
        db.execute("update outlive_waits set deadline = deadline - 3 * 86400")
        db.execute("update outlive_runs set due_at = due_at - 3 * 86400")
    assert (await go(program)).text == "Done."
    ((output,),) = (one["output"] for one in told(world) if "output" in one)
    assert "before the deadline" in output["stderr"] and output["outcome"]["exit_code"] == 1
    assert done(world) == []


@pytest.mark.parametrize("has_handler", [False, True])
async def test_a_safety_check_is_decided_once_and_acknowledged(world, book, has_handler):
    def agent(handler):
        made = operator(world, [computer("1", "one", [CHECK])], [PAUSE])
        provider = ComputerProvider(lambda run_context: Machine(world))
        made.tools[4] = ComputerTool(provider, on_safety_check=handler)
        return made

    def handler(data):
        if has_handler:
            world.note(f"checked {data.safety_check.code}")
        return True

    expected = await stock(world, agent(handler))
    program = durable(agent(handler if has_handler else None), book)
    if not has_handler:
        (wait,) = (await go(program)).waits
        assert wait.payload["safety_checks"] == [CHECK] and done(world) == []
        assert wait.payload["args"] == {"actions": computer("", "one")["actions"]}
        book.waits.approve(wait, by="ann")
    assert await ours(world, book, await past_the_pause(program, book)) == expected


async def test_a_rejected_safety_check_fails_the_run_and_leaves_the_thread_valid(world, book):
    program = durable(operator(world, [computer("1", "one", [CHECK])]), book)
    book.waits.reject((await go(program)).waits[0], by="ann", reason="Phishing.")
    with pytest.raises(UserError, match=r"safety check was not acknowledged.*Phishing"):
        await go(program)
    assert (await program.run("And?", thread="t")).text == "Done."
    assert told(world)[0]["type"] == "computer_call_output" and "not run" in str(told(world)[1])
    assert "click" not in world.events


async def test_policies_name_these_tools(world, book):
    look = item("computer_call", "look", action={"type": "screenshot"}, pending_safety_checks=[])
    steps = [shell("1", "ls"), look, custom("2", "drop")], [custom("3", "drop")]
    effects = {"sql": EffectPolicy(intent="sql:{input}")}
    await go(durable(operator(world, *steps), book, effects=effects, read_only=["shell"]))
    assert sorted(done(world)) == ["drop", "ls"]
    assert [effect.name for effect in book.effects.list()] == ["sql"]
    with pytest.raises(UsageError, match="names shel,"):
        durable(operator(world), book, read_only=["shel"])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("local_shell", {}),
        ("computer", {}),
        ("shell", {"strict": True}),
        ("sql", {"effects": {"sql": EffectPolicy()}}),
    ],
)
async def test_an_error_that_is_no_report_makes_the_effect_unknown(world, book, kind, settings):
    program = durable(operator(world, [KINDS[kind]("1", "bad")]), book, **settings)
    await go(program)
    assert ((await program.resume("r")).reason, done(world)) == ("unknown", ["bad"])


async def test_a_local_tool_is_guarded_inside_an_agent_used_as_a_tool(world, book):
    inner = operator(world, [shell("1", "one")], [PAUSE])
    model = world.scripted([function("ask", "ask", input="Go.")], "Over.", name="outer")
    program = durable(Agent(name="outer", model=model, tools=[inner.as_tool("ask", "")]), book)
    assert ((await past_the_pause(program, book)).text, done(world)) == ("Over.", ["one"])


async def test_what_a_tool_does_to_the_context_comes_back_and_keep_takes_turns(world, book):
    @dataclass
    class Desk:
        total: int = 0
        seen: list = field(default_factory=list)

    async def add(context):
        total = context.context.total
        await asyncio.sleep(0.02)
        context.context.total = total + 1
        return "Added."

    agent = operator(world, [shell("1", "add"), custom("2", "add")], [PAUSE])
    agent.tools[0].executor = lambda request: add(request.ctx_wrapper)
    agent.tools[3].on_invoke_tool = lambda context, text: add(context)
    program = durable(agent, book, keep=["total"], options=lambda run: {"context": Desk()})
    assert (await past_the_pause(program, book)).output.context_wrapper.context.total == 2


async def test_a_missing_tool_discards_a_new_reply_and_stops_a_replay(world, book):
    def program(has_shell):
        agent = operator(world, [shell("1", "one")], [PAUSE])
        return durable(agent.clone(tools=agent.tools[0 if has_shell else 1 :]), book)

    with pytest.raises(ModelBehaviorError, match="without a shell tool"):
        await go(program(False))
    book.waits.answer((await program(True).resume("r")).waits[0], "Go on.", by="ann")
    with pytest.raises(ReplayDiverged, match="calls shell"):
        await program(False).resume("r")
    assert world.events == ["model 0", "model 0", "did one", "model 1"]


async def test_a_custom_tool_that_is_an_effect_guards_itself(world, book):
    @book.effect(intent="query:{text}", approval=True)
    def query(context, text):
        return Machine(world).do(text)

    agent = operator(world, [custom("1", "drop")], [custom("2", "drop")])
    agent.tools[3].on_invoke_tool = query
    program = durable(agent, book)
    book.waits.approve((await go(program)).waits[0], by="ann")
    assert ((await go(program)).text, done(world)) == ("Done.", ["drop"])
    assert [effect.name for effect in book.effects.list()] == ["query"]


async def test_only_local_calls_are_closed_and_also_those_before_a_computers_note(world, book):
    hosted = shell("hosted", "ls") | {"environment": {"type": "container_reference"}}
    seen = call_items.closing([(computer("2", "two"), "It was refused.")])
    left = [{"role": "user", "content": "Go."}, hosted, shell("1", "one"), computer("2", "two")]
    session = OutliveSession("t", book)
    await session.add_items([*left, *seen])
    await durable(operator(world), book).run("And?", thread="t")
    closed, asked, _ = (await session.get_items())[len(left + seen) :]
    assert (closed["type"], closed["call_id"]) == ("shell_call_output", "1")
    assert asked["content"] == "And?"

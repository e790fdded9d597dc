"""The programs that every framework has."""

import functools

from unfinished_runs import call, program

from outlive import current_run


def add_shared_programs(family, agent, as_tool, durable, plan_tools):
    """`agent(name, script, tools)` puts a tool called `confirmed` behind its own approval."""
    shared = functools.partial(program, family)

    def main(world, *rounds, tools=(), **script):
        tools = [world.send, world.post, world.gated, *tools]
        made = agent("main", world.script("main", *rounds, **script), tools)
        return durable(made, world.ledger, name=world.name)

    first, last = [call("send", "a")], [call("send", "z")]

    @shared("model:main a a b", "c model:main z model:main", "<a><b><a><c><z>")
    def parallel_calls(world):
        calls = [call("send", "a"), call("post", "b"), call("send", "a"), call("gated", "c")]
        return main(world, calls, last)

    # LangChain's middleware and Agent Framework ask before any call of the reply starts.
    early, late = ("", "b") if family in ("langgraph", "agent_framework") else ("b", "")

    @shared(f"model:main a model:main {early}", f"{late} c model:main z model:main", "<a><b><c><z>")
    def own_approval(world):
        calls = [call("send", "b"), call("confirmed", "c")]
        return main(world, first, calls, last, tools=[world.confirmed])

    @shared("model:main a model:main", "b model:main z model:main", "<a><b><z>", greeted=True)
    def second_run_of_a_thread(world):
        return main(world, first, [call("gated", "b")], last)

    def delegating(world, waiting):
        script = world.script("inner", [call("send", "b")], [call(waiting.__name__, "c")])
        inner, asking = as_tool(agent("inner", script, [world.send, waiting]))
        return main(world, first, [asking], last, tools=[inner])

    delegated = (
        "model:main a model:main model:inner b model:inner",
        "c model:inner model:main z model:main",
        "<a><b><c><z>",
    )

    @shared(*delegated)
    def agent_as_tool(world):
        return delegating(world, world.gated)

    @shared(*delegated)
    def agent_as_tool_with_own_approval(world):
        return delegating(world, world.confirmed)

    @shared("model:main a step a", "yes model:main z model:main", "<a><step><a><yes><z>")
    def tool_that_waits(world):
        def work() -> str:
            """Do several things."""
            run = current_run()
            made = world.send("a") + run.step("look", world.note, "step") + world.send("a")
            return made + world.send(run.ask("Go on?"))

        return main(world, [call("work")], last, tools=[work])

    @shared(
        "model:main model:main a model:main model:main",
        "b model:main model:main",
        ("<a><b>", ["done", "done"]),
        read=lambda run: (run.text, [step.status for step in run.plan.steps]),
    )
    def plan(world):
        steps = [{"id": id, "description": f"Send {id}"} for id in "ab"]
        return main(
            world,
            [call("set_plan", objective="Send both", steps=steps)],
            first,
            [call("update_plan_step", step_id="a", status="done")],
            [call("gated", "b")],
            [call("update_plan_step", step_id="b", status="done")],
            tools=plan_tools,
        )

    @shared("model:main a model:main", "model:main z model:main", "<a><z>", stop="failed")
    def model_error(world):
        return main(world, first, last, fails_at=1)

    @shared("model:main a model:main b", "c model:main z model:main", "<a><b><c><z>", stop="killed")
    def killed_in_a_tool(world):
        async def work() -> str:
            """Do several things."""
            made = await world.post("b")
            world.die()
            return made + await world.post("c")

        return main(world, first, [call("work")], last, tools=[work])

    @shared(
        "model:main a model:main b", "model:main z model:main", "<a><found><z>", stop="in_flight"
    )
    def killed_in_an_effect(world):
        return main(world, first, [call("fatal", "b")], last, tools=[world.fatal])

    @shared("model:main a model:main", "edited model:main", "<a><edited>", stop="edited")
    def edited_approval(world):
        return main(world, first, [call("gated", "b")])

    @shared("model:main a model:main", "edited model:main", "<a><edited>", stop="edited")
    def edited_own_approval(world):
        return main(world, first, [call("confirmed", "b")], tools=[world.confirmed])

    @shared(
        "model:main edited model:main", "c model:main", "<edited><c>", stop="edited_and_waiting"
    )
    def edit_that_was_sent(world):
        return main(world, [call("confirmed", "b")], [call("gated", "c")], tools=[world.confirmed])

"""P9: a program ends on `durable`, interrupted or not, as it does on the framework's own runner.

Each program uses features from its framework's manual, such as middleware, callbacks, guardrails,
handoffs and workflows. It runs once on the stock runner, with the in-memory store and no guard, and
then on `durable` once for each case. Every attempt builds the agent anew, and the framework's own
pauses are answered on both sides.

```sh
python -m outlive_conformance.differential --framework adk --list
python -m outlive_conformance.differential --framework langgraph --case 'killed:*'
```

The command prints each case that differs, and then exits with 1. `make test-slow` runs every
program on SQLite, and every third on PostgreSQL.

| Case | Before the run is continued |
|---|---|
| `undisturbed` | Nothing happens |
| `approval:pay` | The effect `pay` waits for approval |
| `paused:POINT` | The run asks a question there |
| `failed:POINT` | The point raises once. This is a case only if that error ends the stock run |
| `killed:POINT` | SIGKILL. `reconcile` settles an unknown effect |

The points are `model-NAME` in a model call, `before-`, `inside-` and `after-NAME` at an effect, and
`in-NAME` at the end of a tool or node. `:2` names the second pass.

It compares model requests, calls of tools and nodes, effects sent, counts of hooks, state, history,
usage and output, or the class of the error in which the run ends. Random ids are numbered, and
types count: `Decimal("25")` is not `"25"`. Only these differences are allowed:

- A request, tool, node or hook that was in flight runs again, since its end was never recorded. A
  kill or a failure can also catch a sibling between its end and its record.
- Concurrent work comes in another order. The stock runner fixes none either.
- A hook runs again while `current_run().replaying`, since it may have to rebuild state.
- A continued run's request has one more user message: the plan's briefing.
- A framework's own record of a pause is missing, since a wait stands in for it.
- ADK's stored state is in its JSON form, as in ADK's own databases.
- The Agents SDK lists one reply's results in call order. On stock, those that waited for an
  approval come last.
- A model behind the program's own `Runner.run` is asked again with its tool, and counted again in
  `ledger.usage`, since `durable` never wires that agent.

A program is a function in a module of this package's folder for its framework:

```python
@program()
def agent_as_tool(w: World):
    clerk = agent(w, "clerk", paying("a"), "Paid.", tools=[w.effect(shop.pay)])
    return agent(w, "desk", call("clerk", request="Pay a"), "Done.", tools=[AgentTool(clerk)])
```

For another framework, write a package whose `driver.Driver` follows `program.Framework`, put its
programs beside that module, and pass the package's dotted name as `--framework`.
"""

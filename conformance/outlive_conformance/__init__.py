"""The suite that kills real processes to check what Outlive promises.

`outlive conformance` prints a matrix of scenario, framework and backend. It exits with 1 if a case
fails, or if none applies. A case that needs a missing program is shown as `skip`, with the reason,
and does not change the exit status.

**What is checked.** When a run has finished:

- Each order was refunded once, and the model heard of it.
- The history has the user's message once, each reply once and in order, and one result for each
  call.
- No model reply was asked for again once it was recorded or had been acted on.
- Every step that was committed before a kill is still there, and the ledger's effects are the
  bank's.
- A kill between an effect's start and its record made it unknown, and a kill elsewhere did not.

Scenarios of several runs, such as those of children, undo and limits, read no history. They check
each run's status and parent, that no message has two runs, and the keys and order of the bank's
requests. They also run as `--framework job`, with a plain `@ledger.job` for each agent.

**Crash points.** A point is `before` or `after` a `commit`, an `effect` or a `model` call, with its
number. `record` names the commit that stores an effect's result. A case is a scenario, a variant
and its kills, each counted from the kill before it:

```sh
outlive conformance --framework adk --case refund-once/resend/after-effect-1+before-commit-2
```

Outlive has no test switches. Effects and model calls are held at the scripted service, outside the
killed process. A wrapper around that process's database driver reports commits, other than
heartbeats. On PostgreSQL, recovery waits for a real lease to end. Deadlines, timers and schedules
are reached by moving the stored times back.

Commits from parallel threads can merge or change places, so in a replay a `commit` number can mean
a neighbouring point. A sweep counts only kills that happened. In a fixed case, a point that is
never reached is a failure.

**The sweep** runs each variant without a kill, and then kills it at every point that it passed.
Some scenarios are swept at one kind of point only, as jobs only, or not at all: each says so in its
[`scenario`][outlive_conformance.scenario.scenario]. If a second kill keeps `reconcile`'s one retry
from the bank, the run waits for a person, whose verdict the suite gives. Each case ends with
`PRAGMA integrity_check` or `amcheck`. Where `amcheck` cannot be created, every row is read.

**Your database.** With `--url`, the suite makes PostgreSQL schemas named `outlive_conformance_*`,
so it needs the right to create one, and a connection without a pooler. On SQLite it makes a folder
beside your file. It removes both, also after Ctrl-C or SIGTERM. A replay command masks your
password. Without `--url` it uses a temporary folder, and `$OUTLIVE_TEST_POSTGRES` or a throwaway
server.
"""

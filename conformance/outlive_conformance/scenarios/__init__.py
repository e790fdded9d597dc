"""The scenarios. Every module here is loaded, and none of them names a framework.

**Faults other than a kill.** A fault of the database strikes at the case's crash point, and a sweep
moves it through every commit. A `brief` one ends within the ledger's `timeout`, and the caller must
notice nothing. A `long` one outlasts it: the caller must get `DatabaseUnavailable`, the run must
not fail, and the same process must work again afterwards. On PostgreSQL these scenarios start
servers of their own on loopback, and never use the one in `--url`. They need the server's binaries,
and some need `pgbouncer`. On SQLite, `full-disk` needs Linux.

**Writing one.** A scenario gets a `Stage`, with an empty ledger, the bank, the model and the case's
kills:

```python
@scenario("P2", kills=["after-effect-1"], sweep=True)
def two_steps(stage: Stage) -> None:
    '''Two refunds in a row are each made once.'''
    errand = Errand(stage, Agent(), ask("Refund 17, then 18", refund("17"), refund("18")))
    errand.drive()  # sends the message, and resumes in a new process after each kill
    errand.expect_finished()
```

`stage.start(agent)` forks a process, which has no crash points if it is `spared=True`, and
`process.call(command, ...)` runs a function in it. `stage.trap(point)` holds a process at a point.
A function in `stage.service.hooks` sees every point, and may block, kill or answer with an error.

For several runs, `Campaign` takes `Errand`'s place. It reads no history, so its scenario can have
`jobs=True`. `Agent(equip=...)` adds tools and handlers, and `Agent(delegates=True)` a second agent
to start.
"""

"""A run's live events: what it has recorded, and the text of replies that are being written.

```python
async for event in ledger.runs.events(run_id, after=cursor):  # or `for`; None for all
    cursor = event.cursor
```

Any process can read them, whoever executes the run, and needs no framework for that. A reader that
comes back with the cursor of its last event gets what follows and nothing else, even long after the
run has ended. If a failed run is retried, the cursor of its `end` goes on with that.

The loop goes on through waits, until `end`. With `until="waiting"` it also stops when the run
waits, and with `until="now"` it waits for nothing.

- Whether a model is asked to stream depends on the `live` setting of `durable`. A reply that was
  not streamed arrives as one `text`.
- An agent inside a tool is heard only through that tool's result. A child has events of its own,
  and its open waits are in its parent's `run.waits`.
- Runs from before schema revision 0002 have only waits, statuses and the end.

**What it costs.** While a reply is being written its text is stored every 20 ms, in one commit for
all of a process's runs. Those rows go when the reply is recorded, and the record serves later
readers. One thread polls for all of a ledger's readers: every 20 ms for running runs, every 100 ms
for others, and less often when hundreds are watched. So it works through PgBouncer too. The first
reader of an open run writes to the run's row.
"""

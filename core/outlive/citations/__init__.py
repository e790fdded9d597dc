"""What runs have drawn on, and what is withheld once access to that is revoked.

A tool names its sources with `current_run().cite("doc:42")`. After `ledger.revoke("doc:42",
user="ann")`, a short notice stands in the place of each of the following. That holds in every
request that a durable run makes to a model, in `threads.messages` and previews, and in recorded
events.

- The result of each call that cited the source, of the calls around it, and of each agent that was
  asked afterwards. The call itself stays.
- Every later reply in that thread up to the revocation, since any of them could quote the source.
  Its calls keep their ids, names and results, with empty arguments, so the history stays valid and
  the model still knows what was done.
- The memories that those runs stored. Each keeps its ref, and its text becomes an earlier version,
  which only `memory.versions` shows.
- Word-for-word copies of those results and replies inside other messages, as in a summary.

It holds for forks, for runs that are waiting or running, and after the citing run has been pruned.
A run has cited the source too if it recalls such a memory, awaits a child that cited it, or is
given such a run's result for an intent. Where Outlive itself tells a model of such a run's effect,
as after a conflict, a cancellation or an undo, it leaves out the arguments and the result.

The user's own messages stay, and so do replies that are made afterwards. A revocation covers the
runs that had been accepted by then. If a later run cites the source, its tool is taken to have had
access again and the new result is shown. What was withheld before stays so.

**What it cannot reach**, besides what each framework's adapter lists:

- What was not cited, or was cited outside a durable run.
- What has left: text that the user has seen, that a provider keeps, or that was sent to a service.
- What was handed to a tool. A call that waits for approval still shows its arguments, and is made
  with them. A result in which your tool echoes them, a plan's steps, and a child's own thread and
  memories stay as they are.
- A memory that another user's run has stored, in a namespace that users share.
- What your code has copied into state, a context object, a file or a prompt, unless it is the whole
  text, unchanged, in a message, and at least 20 characters long.
- A request that is under way. Its reply is withheld afterwards, but is streamed.
- The framework's own runner and stores, because stored history is not rewritten. `get_session`,
  `get_items` and `get_state` return all of it, as do `runs.get`, `runs.steps`, `stream`, effects,
  waits and the console. To remove the text, delete the thread.
"""

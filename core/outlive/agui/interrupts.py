"""A wait that the caller may answer ends the connection with an interrupt.

Its `metadata` has the wait's `tool`, `args` and `payload`. The answer is recorded with the caller
as `by`.

```js
const [{ id }] = agent.pendingInterrupts;
const answer = { interruptId: id, status: "resolved", payload: { approved: true } };
await agent.runAgent({ resume: [answer] });
```

The `payload` depends on the interrupt's `reason`:

- `tool_call`, or `confirmation` if no call of the model's matches: `{approved: true}`, `{approved:
  true, editedArgs: {...}}` or `{approved: false, reason: "..."}`. For an edit, `may_edit` and
  `may_answer` are both asked about the wait as edited.
- `input_required`: the answer to the question. These are closed by default too, because code may
  use one to ask for leave, as with LangGraph's `interrupt()`.
- `withheld`: none. Its run drew on something revoked, so it can only be cancelled.

`status: "cancelled"` rejects. It is also the way past an interrupt that has expired, or that
someone else has answered. A child run's waits count too, unless the child runs as another user.

For any other wait, such as a timer, a child or an approval by staff, the stream stays open after a
`CUSTOM` event `outlive.waiting`, whose value has the `reason`.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from outlive.agui.chat import Chat
from outlive.agui.refusals import Refusal, asked
from outlive.agui.wire import as_json
from outlive.base import flow
from outlive.citations import log
from outlive.citations.withholding import REPLY
from outlive.db import Row, Tx
from outlive.history.messages import Message, ToolUse
from outlive.runs import family
from outlive.runs.model import Caller
from outlive.runs.tables import runs
from outlive.waits import asking, checking
from outlive.waits.model import Wait, WaitClosed, WaitKind, WaitStatus
from outlive.waits.tables import waits

Permission: TypeAlias = Callable[[Caller, Wait], bool | Awaitable[bool]]


class _Decision(BaseModel):
    model_config = ConfigDict(strict=True)

    approved: bool
    edits: dict[str, Any] | None = Field(None, alias="editedArgs")
    reason: str | None = None


class _Found(NamedTuple):
    wait: Wait
    run: Row
    """The thread's, of which the run that asks may be a descendant."""
    is_withheld: bool


def _find(tx: Tx, chat: Chat, id: str) -> _Found | None:
    """None unless it is this user's, and holds up a run of this agent on this thread."""
    row = tx.get(waits, id=id, tenant=chat.store.tenant)
    if row is None or row.kind not in (WaitKind.APPROVAL, WaitKind.QUESTION):
        return None
    asker, is_withheld = tx.get(runs, key=row.run), False
    for run in (asker, *family.ancestors(tx, asker)):
        is_withheld |= run.id in log.revoked_runs(log.read_if_revoked(tx, chat.store, run.turn))
        if (run.turn, run.user_id, run.agent) == (chat.turn, chat.user, chat.agent.name):
            return _Found(asking.view(tx, chat.store, row), run, is_withheld)
        if run.detached or run.user_id not in (None, chat.user):
            break
    return None


async def _allows(permission: Permission | None, chat: Chat, wait: Wait) -> bool:
    return permission is not None and await asked(permission, chat.caller, wait) is True


@dataclass(frozen=True)
class Interrupts:
    may_answer: Permission | None
    may_edit: Permission | None

    async def offered(self, chat: Chat, open_waits: Sequence[Wait]) -> list[_Found]:
        """Only those that the caller may answer: a client sends nothing more until it has."""
        if self.may_answer is None or not open_waits:
            return []
        found = chat.store.read(lambda tx: [_find(tx, chat, wait.id) for wait in open_waits])
        theirs = filter(None, await flow.arun(found))
        return [one for one in theirs if await _allows(self.may_answer, chat, one.wait)]

    async def describe(self, chat: Chat, found: _Found, said: Sequence[Message]) -> ag.Interrupt:
        wait = found.wait
        about: dict[str, Any] = {
            "id": wait.id,
            "expires_at": wait.deadline and wait.deadline.isoformat(),
        }
        if found.is_withheld:
            return ag.Interrupt(reason="withheld", message=REPLY, **about)
        shown = {
            "tool": wait.tool,
            "args": wait.args,
            "payload": wait.payload,
            "problem": wait.problem,
        }
        about["metadata"] = {name: as_json(v) for name, v in shown.items() if v is not None}
        text = wait.payload if isinstance(wait.payload, str) else None
        if wait.kind is WaitKind.QUESTION:
            about["response_schema"] = wait.accepts
            return ag.Interrupt(reason="input_required", message=text, **about)
        fields = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
        if await _allows(self.may_edit, chat, wait):
            fields["editedArgs"] = {"type": "object"}
        call_id = _call_of(wait, said) if wait.run_id == found.run.id else None
        return ag.Interrupt(
            reason="tool_call" if call_id else "confirmation",
            message=text or f"Approve {wait.tool or 'this'}?",
            tool_call_id=call_id,
            response_schema={"type": "object", "properties": fields, "required": ["approved"]},
            **about,
        )

    async def check(
        self, chat: Chat, entries: Sequence[ag.ResumeEntry]
    ) -> tuple[Row, list[Callable[[], Awaitable[object]]]]:
        """The run, and what gives each answer. If one may not be given, none is."""
        ids = [entry.interrupt_id for entry in entries]
        if len(set(ids)) < len(ids):
            raise Refusal(422, "resume answers one interrupt twice.")
        checked = []
        for entry in entries:
            id = entry.interrupt_id
            look = partial(_find, chat=chat, id=id)
            found = await flow.arun(chat.store.read(look)) if id.isalnum() else None
            if found is None:
                raise Refusal(404, f"This thread has no interrupt {id[:80]!r}.")
            if not await _allows(self.may_answer, chat, found.wait):
                raise Refusal(403, f"Interrupt {id} is not yours to answer.")
            checked.append((found.run, await self._answering(chat, found, entry)))
        latest = max((run for run, _ in checked), key=lambda run: run.position)
        return latest, [give for _, give in checked]

    async def _answering(
        self, chat: Chat, found: _Found, entry: ag.ResumeEntry
    ) -> Callable[[], Awaitable[object]]:
        wait, api, by = found.wait, chat.ledger.waits, chat.user
        if entry.status == "cancelled":
            return partial(_abandon, chat, wait)
        if found.is_withheld:
            raise Refusal(403, f"What interrupt {wait.id} asks is withheld. Cancel it.")
        if wait.kind is WaitKind.QUESTION:
            if wait.status is WaitStatus.OPEN:
                checking.answer(wait, entry.payload)
            return partial(api.answer.aio, wait.id, entry.payload, by=by)
        try:
            decision = _Decision.model_validate(entry.payload)
        except ValidationError:
            raise Refusal(
                422,
                'An approval takes the payload {"approved": true or false}, and with it may have '
                'an object "editedArgs" or a text "reason".',
            ) from None
        if not decision.approved:
            return partial(api.reject.aio, wait.id, by=by, reason=decision.reason)
        shown = as_json(wait.args) or {}
        given = (decision.edits or {}).items()
        edits = {name: new for name, new in given if name not in shown or shown[name] != new}
        # Leave to confirm a small refund must not be a way to a large one.
        edited = wait.model_copy(update={"args": {**(wait.args or {}), **edits}})
        for name in edits:
            if name not in shown or not _is_alike(shown[name], edits[name]):
                raise Refusal(422, f"editedArgs: {name[:80]!r} was not shown, or not as that type.")
        if wait.status is WaitStatus.OPEN:
            checking.edited(wait, edits)
        for permission in (self.may_edit, self.may_answer) if edits else ():
            if not await _allows(permission, chat, edited):
                raise Refusal(403, f"You may not make this edit to interrupt {wait.id}.")
        return partial(api.approve.aio, wait.id, by=by, args=edits or None)


def _is_alike(shown: Any, edited: Any) -> bool:
    """So that a permission can compare what it is given."""
    kinds = {float if type(one) is int else type(one) for one in (shown, edited)}
    return shown is None or len(kinds) == 1


async def _abandon(chat: Chat, wait: Wait) -> None:
    """Also how a client gets past one that has expired, or that someone else has answered."""
    try:
        await chat.ledger.waits.reject.aio(wait.id, by=chat.user)
    except WaitClosed:
        return


def _call_of(wait: Wait, said: Sequence[Message]) -> str | None:
    """A wait does not name its call, and may be for an effect that a tool's own code calls."""
    calls: dict[str, ToolUse] = {}
    for message in said:
        calls.update({call.id: call for call in message.calls if call.name == wait.tool})
        calls.pop(message.call_id or "", None)
    shown = as_json(wait.args) or {}
    alike = [
        id
        for id, call in calls.items()
        if isinstance(call.args, dict) and all(shown.get(n) == v for n, v in call.args.items())
    ]
    found = alike or list(calls)
    return found[0] if len(found) == 1 else None

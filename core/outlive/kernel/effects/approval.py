"""`approval=True`: a person sees the arguments that will be sent, and may edit them."""

from typing import Any

from pydantic import TypeAdapter

from outlive import values
from outlive.base.flow import Flow
from outlive.effects.errors import NotApproved
from outlive.kernel.effects.call import Call
from outlive.waits import asking
from outlive.waits.model import WaitKind, WaitStatus
from outlive.waits.tables import waits


def was_asked(call: Call) -> Flow[bool]:
    """Whether this very call has an approval already. An edit may have changed its intent."""
    assert call.attempt is not None and call.key is not None
    question = asking.Question(
        call.key, WaitKind.APPROVAL, _shown(call, call.args), call.name, call.args
    )
    wait_id = question.id_in(call.attempt.key)
    return (
        yield from call.store.read(lambda tx: tx.get(waits, id=wait_id), single=True)
    ) is not None


def obtain(call: Call, args: dict[str, Any]) -> Flow[Call]:
    """The call as approved. Parks the run until there is an answer."""
    assert call.attempt is not None and call.key is not None
    deadline = call.policy.approval
    wait = yield from call.attempt.ask.flow(
        call.key,
        WaitKind.APPROVAL,
        payload=_shown(call, args),
        tool=call.name,
        args=args,
        spot=call.spot,
        timeout=asking.DEFAULT_DEADLINE if isinstance(deadline, bool) else deadline,
    )
    if wait.status is WaitStatus.OPEN:
        call.attempt.park([wait])
    if wait.status is not WaitStatus.APPROVED:
        raise NotApproved(f"{call.name}: {wait.refusal}")
    try:
        approved = {name: _like(args[name], value) for name, value in wait.answer.items()}
        return call.with_args(approved, approved=True)
    except ValueError as error:
        raise NotApproved(
            f"{call.name} was not done: the approver's edit is invalid. {error}"
        ) from None


def _shown(call: Call, args: dict[str, Any]) -> dict[str, Any]:
    return {"tool": call.name, "args": values.plain(args)}


def _like(original: Any, edited: Any) -> Any:
    """An edit arrives as JSON. The body gets it in the type that it was called with."""
    if values.canonical(original) == values.canonical(edited):
        return original
    if original is None or edited is None or type(original) is type(edited):
        return edited
    return TypeAdapter(type(original)).validate_python(edited)

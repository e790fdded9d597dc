"""A guard inside another's body that stands for the same action, and so has no record of its own.

The outer effect then must not let it happen again, in this try or in its next.
"""

import math
from contextvars import ContextVar
from typing import Any

from outlive.base import flow
from outlive.base.flow import Flow
from outlive.effects.errors import IntentConflict
from outlive.effects.model import EffectState
from outlive.errors import UsageError
from outlive.kernel import frameworks
from outlive.kernel.effects import outcomes, starting
from outlive.kernel.effects.call import Call
from outlive.kernel.effects.current import Merged, Sending
from outlive.kernel.effects.sending import Body

_depth: ContextVar[int] = ContextVar("outlive_merged_depth", default=0)
"""How many such guards are around. One inside another is the same call, and no second one."""


def run(call: Call, body: Body, outer: Sending) -> Flow[Any]:
    if outer.call.policy.transactional and not call.policy.transactional:
        raise UsageError(
            f"{call.name} was not sent: {outer.call.name} is transactional, and a rollback would "
            "not take that back. Send it once the effect has returned."
        )
    if call.intent is not None or outer.is_a_function:
        _keep_to_its_own_policy(call, outer)
    own = Merged(call)
    # Without an intent it only shares the outer one's name, and each call is another action.
    key = (_depth.get(), call.intent or id(own))
    if (first := outer.merged.setdefault(key, own)) is not own:
        if call.name != first.call.name or call.differences(first.call.args):
            raise IntentConflict(f"{call.name} was not sent again: another call has {call.intent}.")
        if not first.has_returned:
            raise UsageError(f"{call.name} may have happened, so it was not sent again.")
        return first.result
    token = _depth.set(_depth.get() + 1)
    try:
        own.result = yield from flow.call(lambda: body(call.args), inline=True)
    except Exception as error:
        is_in_doubt = outcomes.of_error(call, error).state is EffectState.UNKNOWN
        is_void = not is_in_doubt or frameworks.is_pause(error) or call.intent is None
        if is_void and not any(depth > key[0] for depth, _ in tuple(outer.merged)):
            del outer.merged[key]
        raise
    finally:
        _depth.reset(token)
    own.has_returned = True
    return own.result


def _keep_to_its_own_policy(call: Call, outer: Sending) -> None:
    """The outer one may not send it again where it would not do so itself."""
    row = outer.row
    if row.doubt and not starting.key_is_enforced(call, row, row.began_at):
        raise UsageError(f"{call.name} may have happened, so it was not sent again.")
    own, theirs = (one.policy.span("repeat_after") or math.inf for one in (call, outer.call))
    if call.intent is not None and theirs < own:
        raise UsageError(
            f"{call.name} was not sent: {outer.call.name} shares its intent, and would repeat it "
            "sooner than it allows. Give both the same repeat_after."
        )

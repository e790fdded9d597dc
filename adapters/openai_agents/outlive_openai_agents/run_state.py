"""A paused run as a token that a client can hold but cannot read, change or use twice."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from agents import Agent, RunContextWrapper, RunState

from outlive import UnreadableValue, UnstorableValue, UsageError
from outlive.adapter import (
    TOKEN_LIFETIME,
    Keys,
    LedgerLike,
    Record,
    as_ledger,
    keys_of,
    require_keyring,
    store_of,
    values,
)
from outlive.tokens import Tokens
from outlive_openai_agents import private


class PendingApproval(Record):
    """A call that a paused run waits on."""

    call_id: str | None
    tool: str | None
    arguments: str | None
    agent: str


class RunStateSerializer:
    """Turns a `RunState` into a signed one-time token, and back.

    The SDK loads any snapshot, edited or not, any number of times. A client can hold this token,
    but cannot read it, change it or use it twice.

    ```python
    serializer = RunStateSerializer(ledger, version="1")
    if result.interruptions:
        token = serializer.dumps(result.to_state(), session_id="t1", user="ann")

    # Later, in any process. Take the session and the user from your login, not from the request.
    state = await serializer.loads(agent, token, session_id="t1", user="ann", claim=request_id)
    state.approve(state.get_interruptions()[0])
    result = await Runner.run(agent, state, session=session)
    ```

    **Once.** A token's one-time id comes from the session and from the id, tool and arguments of
    each pending call, and is noted in the ledger for good. So all tokens of one pause are one, even
    a token made after loading it, or after resuming it with nothing decided. Decide and run in the
    request that loads.

    **Context.** Dataclasses, pydantic models and dicts come back with their types. Anything that
    would not makes `dumps` raise `UnstorableValue`, naming the place.

    **Keys.** Make one with `outlive keys generate`. There is no default key, and keys are never
    stored. The first key signs, and all of them verify. To rotate, add the new key last in every
    process, then move it to the front, and drop the old one when its tokens have expired. Use
    separate keys for separate databases, because each keeps its own spent tokens.

    **Format.** A token is encrypted with Fernet and signed with HMAC-SHA256, under subkeys derived
    by HKDF. The signature covers the snapshot, tenant, session, user, version, expiry and one-time
    id, and is checked before anything is parsed. A token is a third larger than its snapshot, so
    send it in a request's body, not in a URL or a cookie.

    Args:
        ledger: Where spent tokens are noted: a `Ledger`, or whatever `Ledger()` takes.
        keys: `"id:secret,id:secret"`, a list, or a mapping of ids to secrets. By default the
            ledger's, which default to `$OUTLIVE_KEYS`.
        version: Your word for the agent's code. A token of another version is refused.
        expires_in: How long a token lasts. By default 48 hours.
        encrypt: With False a token is only signed, and whoever holds it can read the context.
        context_serializer: For a context that holds live objects: returns what to keep of it.
        context_deserializer: Builds the context again from that. Or pass `context=` to `loads`.
    """

    def __init__(
        self,
        ledger: LedgerLike = None,
        *,
        keys: Keys = None,
        version: str = "1",
        expires_in: timedelta | float = TOKEN_LIFETIME,
        encrypt: bool = True,
        context_serializer: Callable[[Any], object] | None = None,
        context_deserializer: Callable[[Any], object] | None = None,
    ) -> None:
        self.ledger = as_ledger(ledger)
        self._tokens = Tokens(
            store_of(self.ledger),
            require_keyring(keys_of(self.ledger) if keys is None else keys, "RunStateSerializer"),
            "openai-agents run state",
            version=version,
            expires_in=expires_in,
            encrypt=encrypt,
        )
        self._context_serializer = context_serializer
        self._context_deserializer = context_deserializer

    def dumps(
        self,
        state: RunState[Any, Any],
        *,
        session_id: str,
        user: str | None = None,
        expires_in: timedelta | float | None = None,
    ) -> str:
        """A token for `state`. Of all the tokens of one pause, only one will load."""
        if not isinstance(state, RunState):
            raise UsageError(
                f"dumps takes a RunState, not a {type(state).__name__}: pass result.to_state()."
            )
        context = self._write_context(private.context_of(state))
        snapshot = private.snapshot_without_context(state)
        pending = [
            {"call_id": c.call_id, "tool": c.name, "arguments": c.arguments, "agent": c.agent.name}
            for c in state.get_interruptions()
        ]
        # JSON holds no raw newline, so each part can be read without parsing the others.
        payload = b"\n".join([json.dumps(pending).encode(), context, _write_snapshot(snapshot)])
        return self._tokens.issue(
            payload,
            once=_pause(pending, snapshot),
            thread=session_id,
            user=user,
            expires_in=expires_in,
        )

    async def loads(
        self,
        agent: Agent[Any],
        token: str,
        *,
        session_id: str,
        user: str | None = None,
        claim: str | None = None,
        context: object = None,
    ) -> RunState[Any, Agent[Any]]:
        """Spend `token` and return its state. A load that fails does not spend it.

        Args:
            agent: The agent that the run started with.
            claim: An id of this request. The token loads again for the same claim, and no other,
                so a request can be repeated after its process died. The tool then runs again,
                unless it is a guarded effect.
            context: Used in place of the saved context.

        Raises:
            TokenRefused: One of [its subclasses][outlive.tokens], which gives the reason.
        """
        verified = self._tokens.verify(token, thread=session_id, user=user)
        _, saved_context, snapshot = verified.payload.split(b"\n")
        if context is None:
            context = self._read_context(saved_context)
        elif isinstance(context, RunContextWrapper):
            context = context.context  # each run keeps a wrapper of its own, with its approvals
        state = await RunState.from_json(
            agent,
            json.loads(snapshot),
            context_deserializer=lambda _: context,  # the runs of agents used as tools share it
            strict_context=True,
        )
        await self._tokens.spend.aio(verified, claim)
        return state

    async def pending(
        self, token: str, *, session_id: str, user: str | None = None, claim: str | None = None
    ) -> list[PendingApproval]:
        """The calls that wait for approval. It refuses what `loads` would, and spends nothing."""
        verified = self._tokens.verify(token, thread=session_id, user=user)
        await self._tokens.check_unspent.aio(verified, claim)
        calls = json.loads(verified.payload.partition(b"\n")[0])
        return [PendingApproval.model_construct(**call) for call in calls]

    def _write_context(self, context: object) -> bytes:
        if context is not None and self._context_serializer is not None:
            return b"s" + values.dumps(self._context_serializer(context), "The serialized context")
        try:
            return b"v" + values.dumps(context, "context")
        except UnstorableValue as error:
            raise UnstorableValue(
                f"{error} Or give RunStateSerializer a context_serializer= that leaves it out."
            ) from None

    def _read_context(self, saved: bytes) -> object:
        if saved[:1] == b"v":
            return values.loads(saved[1:])
        if self._context_deserializer is None:
            raise UnreadableValue(
                "The token's context was written by a context_serializer. Give RunStateSerializer "
                "a context_deserializer=, or pass context= to loads."
            )
        return self._context_deserializer(values.loads(saved[1:]))


def _write_snapshot(snapshot: dict[str, Any]) -> bytes:
    try:
        return json.dumps(snapshot, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        values.dumps(snapshot, "state")  # names the place, where it can
        raise UnstorableValue(f"The run's state cannot be saved: {error}.") from None


def _pause(pending: list[dict[str, Any]], snapshot: dict[str, Any]) -> str:
    """What all tokens of one pause share, whatever has been approved or put in the context."""
    if pending:
        return json.dumps(
            sorted(json.dumps([c["call_id"], c["tool"], c["arguments"]]) for c in pending)
        )
    # A run that was stopped between turns waits on no call, and is known by how far it came.
    return values.canonical([snapshot["original_input"], snapshot["model_responses"]])

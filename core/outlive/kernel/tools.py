"""Which of an agent's tools are effects, in any framework."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outlive import values
from outlive.effects import mcp
from outlive.effects.annotations import returned_by
from outlive.effects.edit_checks import Signature
from outlive.effects.parameters import Arguments
from outlive.effects.policy import EffectPolicy, ToolPolicies
from outlive.effects.return_types import Returns
from outlive.errors import UsageError
from outlive.kernel.attempt import current_attempt
from outlive.kernel.effects import results
from outlive.kernel.effects.decorator import policy_of
from outlive.kernel.effects.guard import aguard
from outlive.kernel.program import Host


@dataclass(frozen=True)
class Tool:
    """What the kernel needs to know of one of a framework's tools."""

    names: Sequence[str]
    """The name that the model sees, and any other under which a policy may name it."""
    functions: Sequence[object] = ()
    """Those in which it does its work, as far as they can be seen. An effect guards itself."""
    delegates: bool = False
    """It runs an agent, whose tools are guarded one by one, or it only steers the run."""
    is_mcp: bool = False
    hints: Any = None
    """An MCP tool's annotations."""
    schema: Mapping[str, Any] | None = None
    """The JSON schema of its arguments."""
    signature: Signature | None = None
    """What an approver's edit is checked against, if more is known than `schema`."""
    stores_data: bool = False
    """Its results are stored as JSON's types, whatever its function returns."""

    @property
    def returns(self) -> Returns | None:
        """For `Arguments`, so that a verdict's result is checked and has the function's type."""
        if self.is_mcp or not self.functions:
            return None
        annotation = returned_by(self.functions[0])
        return results.returns_of(annotation, for_model=True, as_data=self.stores_data)

    @property
    def is_unhinted_mcp(self) -> bool:
        return self.is_mcp and not mcp.is_read_only(self.hints)

    def policy(self, *layers: ToolPolicies) -> EffectPolicy | None:
        """None if it is harmless to run again, or guards itself.

        What any layer says of it by name comes before what another assumes of it.
        """
        if self.functions and all(map(policy_of, self.functions)):
            return None
        for layer in layers:
            for name in self.names:
                if name in layer.effects:
                    return layer.effects[name]
        is_ours = bool(self.functions) and all(map(_is_ours, self.functions))
        if (
            is_ours
            or self.delegates
            or any(n in one.read_only for one in layers for n in self.names)
        ):
            return None
        assumed = (
            one.policy_for(self.names[0], unhinted_mcp=self.is_unhinted_mcp) for one in layers
        )
        return next(filter(None, assumed), None)

    async def run(
        self,
        policies: ToolPolicies,
        arguments: Mapping[str, Any],
        body: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        """In a durable run, `body(arguments)`, behind a guard if this tool is an effect.

        The guard may give `body` other arguments: an approver's, or those of an earlier try.

        - An exception from `body` leaves the outcome unknown. So validate arguments outside it, or
          raise `Refused`, which says that nothing was sent. For an MCP result that only says it is
          an error, call `mcp.raise_if_error`.
        - An effect goes on when its caller is cancelled, and a model that hears of a timeout sends
          it again. So keep the framework's timeout inside `body`, and lift it from a function for
          which `policy_of` is not None.
        - Nothing in `body` may resend. Turn a client's retries off, or refuse that client.
        """
        if (policy := self.policy(policies)) is None:
            return await body(dict(arguments))
        if (attempt := current_attempt()) is None:
            raise UsageError(f"{self.names[0]} is guarded only inside a durable run.")
        if self.is_mcp and self.schema is not None:
            mcp.check_arguments(self.names[0], self.schema, arguments)
        schema = self.schema or {}
        known = {k: v for k, v in schema.get("properties", {}).items() if isinstance(v, dict)}
        # A default counts for the intent, but is the tool's own to fill in.
        defaults = {
            k: v["default"] for k, v in known.items() if "default" in v and k not in arguments
        }
        # So a function's schema shows a parameter whose default is made anew for each call.
        optional = known.keys() - schema.get("required", ()) if self.functions else ()
        factories = {name for name in optional if "default" not in known[name]}
        ignored = {name: value for name, value in arguments.items() if name in policy.ignore}

        async def send(args: dict[str, Any]) -> Any:
            given = {name: one for name, one in args.items() if one != defaults.get(name, ...)}
            return values.capture(await body(given | ignored))

        asked = Arguments(
            {**defaults, **arguments},
            schema=self.schema,
            factories=factories,
            signature=lambda: self.signature or Signature(schema=self.schema),
        )
        asked.returns = self.returns
        name = policy.name or self.names[0]
        return values.restore(await aguard(attempt.store, policy, name, asked, send))


def _is_ours(fn: object) -> bool:
    """The plan's tools and memory's write only to the ledger, and once."""
    module = getattr(fn, "__module__", None) or ""
    return module in ("outlive.kernel.plan_tools", "outlive.memory.tools") or hasattr(fn, _OURS)


_OURS = "__outlive_harmless__"


def harmless(fn: Any) -> Any:
    """Mark an adapter's own wrapper of a plan tool or a memory tool."""
    setattr(fn, _OURS, True)
    return fn


def declare_tools(
    ledger: Host,
    effects: Mapping[str, EffectPolicy] | None,
    *,
    strict: bool,
    read_only: Collection[str],
) -> ToolPolicies:
    """A worker finds an effect's `reconcile` by its name, so it has to be told of each."""
    policies = ToolPolicies(effects, strict=strict, read_only=read_only)
    for tool, policy in policies.effects.items():
        ledger._declared[policy.name or tool] = policy
    return policies


def check_unpacked(tool: object) -> None:
    """`memory_tools` can be called, so a framework may take the whole list for one tool."""
    if isinstance(tool, list):
        raise UsageError(
            "One of the agent's tools is a list of tools. Unpack it, as in "
            "tools=[refund, *memory_tools]."
        )

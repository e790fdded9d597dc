"""The tools that an agent is given: their policies by name, and a common slip."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from outlive.effects.policy import EffectPolicy, ToolPolicies
from outlive.errors import UsageError

if TYPE_CHECKING:
    from outlive.ledger import Ledger


def declare_tools(
    ledger: "Ledger",
    effects: Mapping[str, EffectPolicy] | None,
    *,
    strict: bool,
    read_only: Collection[str],
) -> ToolPolicies:
    """A worker finds an effect's `reconcile` by its name alone, so it has to be told of each."""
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

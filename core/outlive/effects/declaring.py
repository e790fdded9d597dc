"""Policies that are given by tool name, made known to the workers of their ledger."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from outlive.effects.policy import EffectPolicy, ToolPolicies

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

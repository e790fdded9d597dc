"""`Limit`: how many of an agent's runs execute at once, and how many start in a period."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, NamedTuple, TypeAlias

from outlive.base import flow
from outlive.db.records import positive, seconds
from outlive.errors import UsageError
from outlive.runs.model import Run

Per: TypeAlias = Literal["tenant", "user"] | Callable[[Run], object] | None


@dataclass(frozen=True, kw_only=True)
class Limit:
    """Caps how many of an agent's runs execute at once, or start in a period.

    It counts the runs of all versions, across all processes. A run for which there is no room stays
    `queued`, with the reason `limited`, and a caller of `run` waits up to its `timeout`. A changed
    limit applies to queued runs too, within a minute. A child that its parent's process executes
    may use the slot of an ancestor that is waiting for it.
    """

    running: int | None = None
    """How many execute at once.

    A run that waits does not count. A cancelled one counts while it has an effect in flight, and
    one whose process died counts until it is free to be taken over.
    """
    starts: int | None = None
    """How many begin within any span of `every`. Continuing a run does not count."""
    every: timedelta | float | None = None
    """A timedelta or seconds."""
    per: Per = None
    """Which runs count together. By default all do, which a sharded ledger refuses.

    With "tenant" or "user" each counts apart, and a tenant's runs without a user count together.

    With a function of the `Run`, those with an equal value count together, in whichever tenant, and
    None exempts a run. On a sharded ledger the value must be a tuple that starts with `run.tenant`.
    The function is called inside the transaction that claims the run, so keep it quick and do not
    use the ledger in it. If it raises, that run fails.
    """

    def __post_init__(self) -> None:
        if self.running is None and self.starts is None:
            raise UsageError("A Limit needs running=, or starts= with every=.")
        for name in ("running", "starts"):
            if (most := getattr(self, name)) is not None:
                positive(most, f"A Limit's {name}")
        if (self.starts is None) != (self.every is None):
            raise UsageError("starts= and every= go together, as in Limit(starts=60, every=60).")
        if self.every is not None and seconds(self.every, "A Limit's every") == 0:
            raise UsageError("A Limit's every must be longer than zero.")
        is_function = flow.takes_one(self.per) and not flow.is_async(self.per)
        if self.per not in (None, "tenant", "user") and not is_function:
            raise UsageError(
                'A Limit\'s per must be "tenant", "user" or a plain function of the run, '
                f"not {self.per!r}."
            )


class Rule(NamedTuple):
    """One thing that is counted. A `Limit` with both `running` and `starts` makes two."""

    name: str
    """What is counted, but not how many are allowed, so that a deploy may change that."""
    most: int
    every: float | None
    """None for a rule on running runs."""
    per: Per


def rules_of(given: Limit | Collection[Limit]) -> tuple[Rule, ...]:
    limits = [given] if isinstance(given, Limit) else given
    if not isinstance(limits, Collection) or not all(isinstance(one, Limit) for one in limits):
        raise UsageError(f"limits takes a list such as [Limit(running=4)], not {given!r}.")
    rules: dict[str, Rule] = {}
    functions = [limit.per for limit in limits if callable(limit.per)]
    for limit in limits:
        per = f"function {functions.index(limit.per) + 1}" if callable(limit.per) else limit.per
        every = None if limit.every is None else seconds(limit.every, "every")
        for what, most, span in (
            ("running runs", limit.running, None),
            (f"starts in {every} s", limit.starts, every),
        ):
            if most is None:
                continue
            if (name := f"{what} per {per or 'agent'}") in rules:
                raise UsageError(f"Two limits count {name}. Keep the smaller.")
            rules[name] = Rule(name, most, span, limit.per)
    return tuple(rules.values())


def check_for_shards(rules: Collection[Rule]) -> None:
    """Each shard counts by itself, and together they would let too many run."""
    if any(rule.per is None for rule in rules):
        raise UsageError("A sharded ledger counts no runs across tenants. Give the Limit a per=.")

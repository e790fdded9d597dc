"""What a worker serves: its agents, its ledgers' handlers, and the undos that it has code for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from outlive.errors import UsageError
from outlive.kernel import undo_run
from outlive.kernel.durable import Durable
from outlive.kernel.program import Host, Program
from outlive.runs.tables import agent_key
from outlive.runs.undo_requests import of_lone_effect


class Declaring(Host, Protocol):
    @property
    def _handlers(self) -> Mapping[str, Durable]: ...


class Duty(NamedTuple):
    program: Program
    version: str
    tenant: str | None
    """The only one that its ledger sees, or None if it sees all."""


Duties: TypeAlias = Mapping[bytes, Duty]
"""By agent key."""


def check(ledger: Declaring, agents: Sequence[Durable]) -> None:
    served: dict[bytes, Durable] = {}
    for agent in (*agents, *ledger._handlers.values()):
        if not isinstance(agent, Durable):
            raise UsageError(
                "A worker serves what durable(...) or @ledger.job returns, "
                f"not a {type(agent).__name__}."
            )
        if not agent.ledger._store.database.is_same(ledger._store.database):
            raise UsageError(f"{agent.name} keeps its runs in {agent.ledger}, not in {ledger}.")
        for version in agent.versions:
            if served.setdefault(agent_key(agent.name, version), agent) is not agent:
                raise UsageError(
                    f"Two agents are named {agent.name!r} at version {version!r}. "
                    "A handler counts as one."
                )


def duties(ledger: Declaring, agents: Sequence[Durable]) -> Duties:
    """As of now: effects and handlers may be declared after the worker was made."""
    found: dict[bytes, Duty] = {}
    for duty in _all(ledger, agents):
        found.setdefault(agent_key(duty.program.name, duty.version), duty)
    return found


def _all(ledger: Declaring, agents: Sequence[Durable]) -> Iterator[Duty]:
    ledgers = dict.fromkeys([*(agent.ledger for agent in agents), ledger])
    handlers = [job for one in ledgers for job in list(getattr(one, "_handlers", {}).values())]
    undoable = {one: one._declared.undoable() for one in ledgers}
    for agent in (*agents, *handlers):
        program, tenant = agent._program, agent.ledger._store.own_tenant
        yield from (Duty(program, version, tenant) for version in sorted(agent.versions))
        if program.terms.undo_on or undoable.get(agent.ledger):
            yield Duty(undo_run.program_of(program.declared, agent.name), agent.name, tenant)
    for one, known in undoable.items():
        for name, policy in known:
            for version in (name, of_lone_effect(name, policy._undoer(name))):
                program = undo_run.program_of(one._declared, version)
                yield Duty(program, version, one._store.own_tenant)

"""What runs see of a failover, and what `outlive doctor` checks beforehand.

- **A switchover** stops writes for a few seconds. Runs wait, and go on in the same attempt.
- **When the primary dies or freezes,** Patroni promotes a standby after its `ttl`, which is by
  default 30 s and at least 20. Leases end meanwhile. A worker takes over each run that its owner
  has not renewed, and continues it from its record.
- **A stale primary that wakes up** takes writes until its Patroni stops it, but no standby confirms
  them. So nothing is sent on their strength, and they are repeated on the new one.

An effect that was under way when its lease ended can show as unknown. Its owner's late result
settles it, or else a key, `reconcile` or a person.

Patroni's `synchronous_mode: quorum` is safe too. Leave `synchronous_standby_names` to Patroni. If
you make `patronictl failover` promote an asynchronous standby, treat that as a restore from a
backup.

`doctor` needs no special role. It warns if:

- There is a standby, or an idle physical slot, and `synchronous_standby_names` is empty. Turn on
  synchronous replication, or drop a slot that is not needed.
- That setting leaves a standby out, or waits for only some, as with `ANY 1 (a, b)`. Wait for all,
  or let Patroni choose: while it is connected and the setting names standbys, there is no warning.
- A subscriber or an archiver matches the setting, as with `*`. Name only standbys.
- Fewer standbys are connected than it asks for, so that every write waits. Start one.
- The role has `synchronous_commit` at `local` or `remote_write`. Set it to `on`, as this release
  does for its own writes.

A server with no standby and no physical slot gets no warning. Logical subscribers, `pg_basebackup`,
`pg_receivewal` and Barman are not taken for standbys.

It sees one server at one moment, and so cannot see:

- Patroni's own settings. Without strict mode it warns only while the standbys are away, and names
  that you set by hand look like Patroni's choice. Read `patronictl show-config`.
- A standby that follows another standby or an archive, or that is away and has no slot.
- Replication below PostgreSQL, as in a hosted service's storage, or that of Citus's workers.
"""

# It reads only what PostgreSQL shows to every role. The state of a replication connection is not
# among that, so the connections are told apart by their names and databases.

import re
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import text

from outlive.base import flow
from outlive.db import Tx
from outlive.db.location import PostgresServer
from outlive.ledger import Ledger
from outlive.operating.findings import Findings, Level

_HARM = "Promoted, it would forget the latest effects, and they would be sent twice."
_STRICT = "synchronous_mode and synchronous_mode_strict"

# A logical subscriber is connected to a database, and a physical one to none.
_RECEIVERS = """
SELECT r.application_name, a.datid IS NULL
FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
WHERE r.application_name <> 'pg_basebackup'
    AND pid NOT IN (SELECT pid FROM pg_stat_progress_basebackup)
ORDER BY 1
"""
_ARCHIVERS = ("pg_receivewal", "barman_receive_wal", "barman_streaming_backup")
_IDLE_SLOTS = """
SELECT slot_name::text FROM pg_replication_slots
WHERE slot_type = 'physical' AND NOT active AND NOT temporary ORDER BY 1
"""
_VIEWS = (
    "pg_stat_replication",
    "pg_stat_activity",
    "pg_stat_progress_basebackup",
    "pg_replication_slots",
)
_SETTINGS = """
SELECT current_setting('synchronous_standby_names'), current_setting('synchronous_commit'),
    EXISTS (SELECT FROM pg_stat_activity WHERE starts_with(application_name, 'Patroni'))
"""


@dataclass(frozen=True)
class _Awaited:
    """`synchronous_standby_names`: a commit waits for `count` of `names`."""

    count: int
    names: frozenset[str]

    @classmethod
    def parse(cls, setting: str) -> "_Awaited":
        counted = re.fullmatch(r"(?is)\s*(?:(?:first|any)\s+)?(\d+)\s*\((.*)\)\s*", setting)
        count, listed = (int(counted[1]), counted[2]) if counted else (1, setting)
        found = re.findall(r'"((?:[^"]|"")*)"|([^\s,]+)', listed)
        names = frozenset((bare or quoted.replace('""', '"')).lower() for quoted, bare in found)
        return cls(count if names else 0, names)

    def includes(self, name: str) -> bool:
        return "*" in self.names or name.lower() in self.names


@dataclass(frozen=True)
class _Primary:
    awaited: _Awaited
    synchronous_commit: str
    has_patroni: bool
    standbys: list[str]
    away: list[str]
    """Physical slots that nothing is using. Each may be a standby's."""
    others: list[str]
    """Subscribers and archivers. They cannot be promoted, but can acknowledge a commit."""

    @property
    def all_standbys(self) -> str:
        return ", ".join([*self.standbys, *(f"that of the idle slot {s}" for s in self.away)])

    @property
    def patroni_chooses(self) -> bool:
        """In its synchronous modes Patroni names the standbys, and promotes none that is behind."""
        return self.has_patroni and "*" not in self.awaited.names


def replication(ledger: Ledger) -> Findings:
    if not isinstance(ledger._store.database.location, PostgresServer):
        return
    if closed := flow.run(ledger._store.read(_closed_views)):
        yield Level.WARNING, f"Standbys cannot be checked. Grant this role SELECT on {closed}."
        return
    primary = flow.run(ledger._store.read(_look))  # every shard is behind the same server
    if primary is None:
        return
    if risks := list(_risks(primary)):
        yield from ((Level.WARNING, risk) for risk in risks)
    elif not primary.standbys:
        yield Level.OK, "No standby is connected, and no slot is kept for one."
    else:
        said = f"Each commit waits for {primary.awaited.count} of: {primary.all_standbys}."
        if primary.has_patroni:
            said += f" Patroni's mode cannot be seen from here: keep {_STRICT} on."
        yield Level.OK, said


def _closed_views(tx: Tx) -> str:
    may_read = text("SELECT has_table_privilege(:view, 'SELECT')")
    return ", ".join(view for view in _VIEWS if not tx.scalar(may_read, view=view))


def _look(tx: Tx) -> _Primary | None:
    if tx.scalar(text("SELECT pg_is_in_recovery()")):
        return None
    [(names, commit, has_patroni)] = tx.tuples(text(_SETTINGS))
    standbys: list[str] = []
    others: list[str] = []
    for name, is_physical in tx.tuples(text(_RECEIVERS)):
        (standbys if is_physical and name not in _ARCHIVERS else others).append(name)
    away = [slot for (slot,) in tx.tuples(text(_IDLE_SLOTS))]
    return _Primary(_Awaited.parse(names), commit, has_patroni, standbys, away, others)


def _risks(primary: _Primary) -> Iterator[str]:
    awaited, standbys = primary.awaited, primary.standbys
    stand_ins = [name for name in primary.others if awaited.includes(name)]
    unnamed = [name for name in standbys if not awaited.includes(name)]
    if (present := len(standbys) - len(unnamed) + len(stand_ins)) < awaited.count:
        yield (
            f"Every write waits: synchronous_standby_names asks for {awaited.count} of its "
            f"standbys, and {present} are connected. Start one that it names."
        )
    if not standbys and not primary.away:
        return
    if not awaited.count:
        mend = (
            f"Turn on Patroni's {_STRICT}." if primary.has_patroni else "Name every standby there."
        )
        drop = " Drop a slot that no standby will use again." if primary.away else ""
        yield (
            "synchronous_standby_names is empty, so a standby may lack acknowledged commits: "
            f"{primary.all_standbys}. {_HARM} {mend}{drop}"
        )
    elif stand_ins:
        yield (
            f"{', '.join(stand_ins)} can acknowledge a commit in a standby's place, so a standby "
            f"may lack it. {_HARM} Name only standbys in synchronous_standby_names."
        )
    elif not primary.patroni_chooses:
        if unnamed:
            yield (
                f"synchronous_standby_names leaves out {', '.join(unnamed)}, which may lack "
                f"acknowledged commits. {_HARM} Name it there, or see that it is never promoted."
            )
        elif len(standbys) + len(primary.away) > awaited.count:
            yield (
                f"A commit waits for only {awaited.count} of these standbys, so another may lack "
                f"it: {primary.all_standbys}. {_HARM} Wait for all in synchronous_standby_names, "
                f"or leave promotion to a manager that knows which has it: Patroni with {_STRICT}."
            )
    if primary.synchronous_commit in ("local", "remote_write"):
        yield (
            f"synchronous_commit is {primary.synchronous_commit} for the ledger's role. This "
            "release raises it in each transaction, but an earlier one's commits need not be on a "
            f"standby's disk. {_HARM} Set it to on."
        )

"""A Patroni cluster with strict synchronous replication loses its primary under live workers.

Each scenario starts etcd and three PostgreSQL servers on loopback. It is played once, with a worker
for each chosen framework and one for jobs. A sweep adds no cases.

- `switchover`: Patroni hands over to a standby, within `timeout` and `lease`. No run may take a
  second attempt.
- `primary-crash`: SIGKILL for the primary and its Patroni. Later it rejoins.
- `primary-frozen`: SIGSTOP for both, until the workers have finished without it. Then it wakes
  before its Patroni, and a new process writes to it.

The workers' URL names all three servers, the failing one first. Just before the fault the primary's
WAL senders are stopped, so that commits are in doubt. Each worker then has two runs done, five
queued, and one in each of these places: in a model call, committing an effect's start, about to
send, awaiting the bank's reply, and committing the result. Two more follow the failover.

Each order must be refunded once, each run completed, and every acknowledged step and effect still
there. Only a refund that was under way may show as unknown; the suite then asks the bank, as a
person would. `outlive doctor` must have no warning about replication.

The control, in `conformance/tests/test_failover.py`, is `primary-crash` with jobs only, and with
Patroni's default of asynchronous standbys. It must fail in just these ways: doctor warns,
acknowledged commits are lost, and the refund whose start was lost is made twice.

The manual's figures are from Patroni 4.1, etcd 3.4 and PostgreSQL 15 on two cores, with a `ttl` of
20 s. The crashes and the freeze have the ledger's default `lease` and `timeout`.

The scenarios are skipped without PostgreSQL's server binaries, `patroni[etcd3]` in the same Python,
and `etcd`, which `make servers` installs. Under root, the servers run as `nobody`.
"""

from concurrent.futures import ThreadPoolExecutor

from outlive_conformance import child
from outlive_conformance.rush import LATER, Rush, message
from outlive_conformance.scenario import scenario
from outlive_conformance.stage import Stage

_DEFAULTS = {"lease": 15, "timeout": 30}
"""A ledger's own. The cluster takes longer than this lease to miss its primary."""

_WAITING = """
SELECT FROM pg_stat_activity WHERE application_name = %s AND wait_event_type IN ('IPC', 'Lock')
"""


@scenario("P1", "P2", "P4", fault=True, jobs=True, cluster=True)
def switchover(stage: Stage) -> None:
    """A switchover that ends within `timeout` and `lease` is noticed by no run."""
    rush = Rush(stage)
    rush.begin()
    cluster, old = rush.cluster, rush.primary
    with ThreadPoolExecutor(1) as operator:
        switching = operator.submit(cluster.switch_over)
        # Its shutdown cuts off the commits that wait, and then hands them to the standbys.
        cluster.until(lambda: switching.done() or old.query("SELECT 1") is None, "the shutdown")
        rush.release()
        old.thaw_server()
        switching.result()
    rush.await_recovery()
    cluster.await_whole()  # the old primary answers again, first in the URL, and cannot write
    rush.carry_on()
    stage.expect(not (doubted := rush.doubted()), f"These refunds were unknown: {doubted}")
    again = [one.run_id for one in rush.messages if stage.ledger.runs.get(one.run_id).attempt > 1]
    stage.expect(not again, f"These runs took a second attempt: {again}")
    rush.judge()


@scenario("P1", "P2", "P3", "P4", fault=True, jobs=True, cluster=True)
def primary_crash(stage: Stage) -> None:
    """The primary's machine dies with commits in doubt: no refund is repeated, and no run lost."""
    rush = Rush(stage, **_DEFAULTS)
    rush.begin()
    rush.primary.crash()
    rush.release()
    rush.await_recovery()
    rush.cluster.start(rush.primary)
    rush.carry_on()
    rush.cluster.await_whole()
    rush.judge()


@scenario("P1", "P2", "P3", "P4", fault=True, jobs=True, cluster=True)
def primary_frozen(stage: Stage) -> None:
    """Workers leave a frozen primary, and when it wakes as a stale one it gets nothing sent."""
    rush = Rush(stage, **_DEFAULTS)
    rush.begin()
    cluster, old, framework = rush.cluster, rush.primary, stage.frameworks[0]
    old.freeze()
    rush.release()
    rush.await_recovery()

    # Until its Patroni wakes too it takes writes, and a new process finds it first in the URL.
    old.thaw_server()
    newcomer = rush.start(framework, url=f"{rush.site.url}&application_name=newcomer")
    rush.messages.append(late := message(framework, LATER, 0))
    newcomer.begin(child.enqueue, late)
    cluster.until(
        lambda: old.query(_WAITING, "newcomer") or newcomer.has_answered, "the newcomer's write"
    )
    old.thaw_patroni()
    newcomer.finish()
    cluster.await_whole()
    rush.carry_on()
    rush.judge()

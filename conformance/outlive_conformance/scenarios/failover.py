"""A Patroni cluster with strict synchronous replication loses its primary under live workers."""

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

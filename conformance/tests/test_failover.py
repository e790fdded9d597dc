"""The scenarios on a Patroni cluster, and their control."""

import os

import psutil
import pytest

from outlive_conformance import cluster, servers
from outlive_conformance.jobs import JOB
from outlive_conformance.scenario import everything, find
from outlive_conformance.suite import Result, cells

CELLS = cells(None, ["postgres"], [name for name, one in everything().items() if one.cluster])


@pytest.fixture
def programs():
    try:
        cluster.find_etcd()
    except servers.Missing as reason:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(reason))


@pytest.mark.slow
@pytest.mark.swept
@pytest.mark.timeout(600)  # a stranded run is reported only after two minutes
def test_a_failover_repeats_and_loses_nothing(suite, programs):
    """All at once, since most of a failover is waiting."""
    passed = {result.cell for result in suite.check(*CELLS) if result.status == "passed"}
    assert passed == set(CELLS)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_asynchronous_standby_repeats_a_refund_and_doctor_has_warned(suite, programs):
    with suite.stage(JOB, "postgres", sites=cluster.Clusters(synchronous=False)) as stage:
        find("primary-crash").play(stage)
        warning, *harm = stage.problems
    assert warning.startswith("Doctor warned: synchronous_standby_names is empty")
    assert "node2, node3" in warning
    assert "synchronous_mode_strict" in warning
    assert harm == ["Acknowledged commits were lost.", "Order job-starting-1 was refunded 2 times."]


@pytest.mark.slow
def test_a_cluster_whose_start_fails_leaves_nothing_behind(programs, monkeypatch):
    doomed, started = cluster.Cluster(), []

    def freeze_and_fail():
        started.extend(p for p in psutil.process_iter(["cmdline"]) if is_of(doomed, p))
        started.extend([child for process in started for child in process.children()])
        started.extend(node._patroni for node in doomed.nodes)
        doomed.nodes[0].freeze()  # while the others are being cloned from it
        raise KeyboardInterrupt

    monkeypatch.setattr(doomed, "await_whole", freeze_and_fail)
    with pytest.raises(KeyboardInterrupt), doomed:
        pass
    assert len(started) > 8
    assert [p for p in started if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert not doomed.folder.exists()


def is_of(one, process):
    return str(one.folder) in " ".join(process.info["cmdline"] or ())


def test_one_play_of_a_case_counts_for_every_framework_that_shares_its_cluster(suite, monkeypatch):
    plays = []

    def play(cell, case, exact, frameworks):
        plays.append((str(case), frameworks))
        return Result(cell, case, "failed", ("Order 17 was refunded 2 times.",))

    monkeypatch.setattr(suite, "play", play)
    chosen = cells(["adk", JOB], ["postgres"], ["switchover"])
    results = list(suite.run(chosen, sweep=True))
    assert plays == [("switchover/plain", ["adk", JOB])]
    assert [(result.cell, result.status) for result in results] == [(c, "failed") for c in chosen]


def test_without_patroni_the_cases_are_skipped_and_say_why(suite, monkeypatch):
    monkeypatch.setattr(cluster, "_PATRONI", ("no-such-distribution",))
    results = list(suite.run(CELLS))
    assert [result.status for result in results] == ["skipped"] * len(CELLS)
    assert all(" is missing (" in result.problems[0] for result in results)

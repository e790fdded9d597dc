"""The check that stands in for a version ceiling, on a made-up framework."""

import sys
import types

import pytest

from outlive import ConfigurationError, current_run
from outlive.adapter import Seams

SOURCE = """
class Node:
    def __init__(self):
        self._hook = None

    def run(self, ctx, node, *, run_id=None):
        return self._hook
"""


@pytest.fixture
def framework(monkeypatch):
    monkeypatch.setitem(sys.modules, "made_up", module := types.ModuleType("made_up"))
    monkeypatch.setattr("importlib.metadata.version", lambda name: module.version)
    module.version = "1.4.2"
    return module


def seams_of(framework, source=SOURCE):
    exec(source, vars(framework))
    seams = Seams({"made-up": ("1.2", "1.4")})
    seams.need("made_up:Node.run", "self, ctx, node, *, run_id")
    seams.need("made_up:Node", uses="_hook")
    return seams


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("def run", "def go", "Node.run is gone"),
        ("ctx, node", "node, ctx", "Node.run no longer takes"),
        ("ctx, node", "ctx, node, extra", "Node.run no longer takes"),
        ("*, run_id=None", "**others", "Node.run no longer takes"),
        ("_hook", "_crook", "Node no longer uses _hook"),
    ],
)
def test_a_moved_seam_is_refused_by_name_with_both_versions_each_time(framework, old, new, told):
    seams = seams_of(framework, SOURCE.replace(old, new))
    for _ in range(2):
        with pytest.raises(
            ConfigurationError, match=rf"made-up 1.4.2 \(tested: 1.2 to 1.4\).*{told}"
        ):
            seams.check()


def test_a_new_optional_parameter_is_no_move_and_a_pass_is_remembered(framework):
    seams = seams_of(framework, SOURCE.replace("run_id=None", "run_id=None, more=1"))
    seams.check(lambda probe: pytest.fail("A tested release needs no probe."))
    del framework.Node
    seams.check()


def test_what_is_gone_raises_only_when_it_is_used(framework):
    gone = seams_of(framework).need("made_up.inner:thing")
    assert not isinstance(1, gone)
    for use in (gone, lambda: gone.part):
        with pytest.raises(ConfigurationError, match=r"made_up\.inner:thing is gone"):
            use()


@pytest.mark.parametrize("version", ["1.10.0rc1", "1.1.9"])
async def test_an_untested_release_must_show_each_seam_at_work(framework, version):
    def program(probe, *, live):
        seams.check()  # as an adapter's `durable` would
        step, tool = probe.mark("steps"), probe.mark("tools", guarded=True)

        @probe.ledger.job
        async def job(input):
            if live:
                await current_run().step.aio("step", step)
                await probe.ledger.effect(pay)()
            else:
                step(), tool()
            await probe.pause()

        async def pay():
            tool()

        return job

    framework.version, seams = version, seams_of(framework)
    with pytest.raises(
        ConfigurationError, match=r"steps no longer records.*tools no longer guards"
    ):
        seams.check(lambda probe: program(probe, live=False))
    with pytest.raises(ConfigurationError, match="a trial run raised ZeroDivisionError"):
        seams.check(lambda probe: 1 / 0)
    seams.check(lambda probe: program(probe, live=True))

"""A tool's exception that cannot be written out, on every adapter."""

import pytest
from desk import completed, failed, use

from outlive import current_run

pytestmark = pytest.mark.slow


class Mute(Exception):
    def __str__(self):
        raise RuntimeError("no")

    __repr__ = __str__


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


def test_it_fails_the_run_once(anywhere):
    run = failed(anywhere.start(anywhere.running(anywhere.sender("work", raises=Mute()))))
    assert (run.attempt, len(anywhere.sent)) == (1, 1)


def test_from_an_effect_it_leaves_that_unknown(desk):
    run = desk.start(desk.agent(desk.effect("pay", raises=Mute())), use("pay"))
    assert (run.reason, desk.sent) == ("unknown", ["pay"])


def test_a_steps_caller_catches_it_again_on_replay(anywhere):
    look = anywhere.sender("look", raises=Mute())

    async def body() -> str:
        try:
            await current_run().step.aio("look", look)
        except Mute:
            return await current_run().ask.aio("Go on?")
        raise AssertionError

    agent = anywhere.running(body)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    assert anywhere.sent == ["look"]

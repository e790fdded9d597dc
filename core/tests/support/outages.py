"""A run that fails on its first attempt, and is continued."""

import pytest

from outlive import current_run


class Outage(Exception):
    pass


def is_first():
    return current_run().attempt == 1


def fail_at_first():
    if is_first():
        raise Outage


async def twice(job, *input):
    with pytest.raises(Outage):
        await job.run(*input, run_id="r")
    return await job.resume("r")

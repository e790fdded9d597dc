"""A worker that does what there is to do, and stops."""

import asyncio


async def work_off(ledger, *agents, **options):
    await ledger.worker(*agents, poll=0.01, **options).run(until_idle=True)


def work_off_sync(ledger, *agents, **options):
    asyncio.run(work_off(ledger, *agents, **options))

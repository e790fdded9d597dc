"""Two steps that race."""

import asyncio

from outlive import current_run


async def race(lag):
    """The way that wins, which is "road" if the record decides. It starts `lag` late."""
    decided = asyncio.Event()

    async def answer(way):
        await (decided.wait() if way == "air" else asyncio.sleep(0))
        return way

    async def quote(way):
        await asyncio.sleep(lag if way == "road" else 0)
        return await current_run().step.aio("quote", answer, way)

    quotes = [asyncio.create_task(quote(way)) for way in ("air", "road")]
    done, _ = await asyncio.wait(quotes, return_when=asyncio.FIRST_COMPLETED)
    decided.set()
    await asyncio.wait(quotes)
    return next(one.result() for one in quotes if one in done)

"""A small shop's support desk, on a throwaway ledger with something in every state."""

import asyncio
import contextlib
import logging
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from outlive.base.telemetry import log
from outlive.console.demo import crash, past, scenes
from outlive.console.demo.shop import Shop, ledger_at
from outlive.ledger import Ledger

__all__ = ["staged"]


@contextlib.contextmanager
def staged() -> Iterator[Ledger]:
    """The ledger, with a worker that carries out what is decided. Leaving removes both."""
    with (
        tempfile.TemporaryDirectory(prefix="outlive-demo-") as folder,
        _quiet(),
        ledger_at(path := Path(folder, "demo.db")) as ledger,
    ):
        shop = Shop(ledger)
        with crash.doomed(path):
            plain = scenes.everyday(shop)
            scenes.ended(shop)
            scenes.waiting(shop)
            scenes.standing(shop)
        past.stretch(ledger)
        past.repeat(ledger, plain, 240)
        with _working(shop):
            scenes.under_way(shop)
            yield ledger


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Without any handler, Python would print each staged failure."""
    log.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextlib.contextmanager
def _working(shop: Shop) -> Iterator[None]:
    worker = shop.ledger.worker(*shop.served, grace=2)

    async def work() -> None:
        async with worker:
            await asyncio.to_thread(shop.closed.wait)

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(asyncio.run, work())
        try:
            yield
        finally:
            shop.closed.set()
            shop.voucher_answered.set()
            working.result()

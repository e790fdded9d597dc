"""Getting a thread's runs done in the endpoint's own process, whether or not a client stays."""

import asyncio

from outlive.agui.chat import Chat
from outlive.agui.wakeups import Watch, watch
from outlive.base import background, flow
from outlive.base.telemetry import log
from outlive.db import Row, Tx
from outlive.kernel.admission import Admission
from outlive.kernel.children import Placed
from outlive.kernel.driving import Driver, Idle, next_step
from outlive.kernel.execution import outside_any_run
from outlive.runs.model import RunTimeout
from outlive.runs.tables import runs, turns
from outlive.streams import poller


class _Continuing(Admission):
    def admit(self, tx: Tx) -> Row:
        """A client that reconnects must not give a failed run another try."""
        return self.accept(tx)


class Drivers:
    """At most one task for each thread. It ends when the thread is idle or waits."""

    def __init__(self) -> None:
        self._tasks: dict[bytes, asyncio.Task[None]] = {}
        self._stirred: set[bytes] = set()

    def stir(self, chat: Chat) -> None:
        self._stirred.add(chat.turn)
        task = self._tasks.get(chat.turn)
        if task is None or task.done() or task.get_loop().is_closed():
            self._tasks[chat.turn] = background.spawn(self._work(chat), outside_any_run())

    async def _work(self, chat: Chat) -> None:
        try:
            while chat.turn in self._stirred:
                self._stirred.discard(chat.turn)
                await _drive(chat)
        except Exception:
            log.exception("An AG-UI thread's run could not be continued.")
        finally:
            self._stirred.discard(chat.turn)
            self._tasks.pop(chat.turn, None)


def _holder(tx: Tx, chat: Chat) -> Row | Watch | None:
    """The run that has the turn if there is something to do for it, or a watch if there may be."""
    turn, program = tx.get(turns, key=chat.turn), chat.agent._program
    run = turn and turn.holder and tx.get(runs, key=turn.holder)
    if not run or not program.serves(run):
        return None
    step = next_step(tx, chat.store.database, program, run, settles=False)
    if step is Idle.BUSY:
        return watch(tx, chat.store.database, run)
    return None if step is Idle.RESTING else run


async def _drive(chat: Chat) -> None:
    last, store = None, chat.store
    while (found := await flow.arun(store.read(lambda tx: _holder(tx, chat)))) and found != last:
        last = None
        if isinstance(found, Watch):
            await flow.arun(poller.changed(store.database, found.sights, found.seconds))
            continue
        try:
            # With no time to wait, since a driver polls while someone else is at work.
            await Driver(_Continuing(chat.agent._program, store, Placed(found.id)), 0).outcome()
        except RunTimeout:
            continue
        except Exception:
            # The client is told no more than that it failed, and `run` has no caller to raise to.
            log.exception("Run %s raised an error.", found.id)
        last = found

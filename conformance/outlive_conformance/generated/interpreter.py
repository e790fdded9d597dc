"""A part of a program, as the ordinary async code that a person would write for it."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, assert_never

from outlive import EffectError, Ledger, Refused, current_run
from outlive_conformance.generated import grammar as g
from outlive_conformance.generated.oracle import can_raise
from outlive_conformance.generated.world import World

Unit: TypeAlias = Callable[[str], Awaitable[Any]]
"""Calls `Interpreter.inside` with a label, in a unit of the framework's own."""

DONE = "The part is over."
PASSING = "this will pass"
"""In the text of each error after which the run is to be resumed."""
_LAG = 0.015


class Hiccup(Exception):
    """A step's error that will pass."""


class Lasting(Exception):
    """A step's error that will not."""


class Down(Exception):
    """An `Outage`."""


_CAUGHT = (Hiccup, Lasting, EffectError)


def answer_to(label: str) -> str:
    """What each step, effect, question and unit gives, so that a mix-up shows."""
    return f"for {label}"


class Interpreter:
    def __init__(self, ledger: Ledger, world: World, on_flip: Callable[[], None]) -> None:
        self.ledger, self.world, self._on_flip = ledger, world, on_flip
        self._sends: dict[str, g.Send] = {}
        self._bodies: dict[str, Callable[[], Awaitable[None]]] = {}

    async def part(self, node: g.Node, label: str, unit: Unit | None = None) -> str:
        try:
            await self._run(node, label, unit or self._in_a_step)
        except (Lasting, EffectError):
            return DONE
        return DONE

    async def inside(self, label: str) -> str:
        await self._bodies[label]()
        return answer_to(label)

    async def _in_a_step(self, label: str) -> Any:
        return await current_run().step.aio("apart", self.inside, label)

    async def _run(self, node: g.Node, label: str, unit: Unit) -> None:
        def run(child: g.Node, position: int) -> Awaitable[None]:
            return self._run(child, f"{label}.{position}", unit)

        match node:
            case g.Step():
                await _lag(node.late)
                work = functools.partial(self._work, node)
                self._expect(label, await current_run().step.aio("work", work, label))
            case g.Send():
                await _lag(node.late)
                self._sends[label] = node
                send = self._effect(node.intent, node.approval is not None)
                self._expect(label, await send(label, node.approval))
            case g.Pause():
                self._expect(label, await current_run().ask.aio(label))
            case g.Outage():
                if self.world.fails(label, 1):
                    raise Down(PASSING)
            case g.Then():
                await run(node.first, 0)
                await run(node.second, 1)
            case g.Both():
                tasks = run(node.first, 0), run(node.second, 1)
                ends = await asyncio.gather(*tasks, return_exceptions=can_raise(node))
                errors = [end for end in ends if isinstance(end, BaseException)]
                if errors:
                    raise min(errors, key=lambda error: isinstance(error, _CAUGHT))
            case g.Branch():
                await (
                    run(node.first, 0) if await self._choose(node, label) else run(node.second, 1)
                )
            case g.Try():
                try:
                    await run(node.body, 0)
                except _CAUGHT:
                    await run(node.fallback, 1)
            case g.Retry():
                once, again = node.labels(label)
                try:
                    await self._run(node.body, once, unit)
                except _CAUGHT:
                    await self._run(node.body, again, unit)
            case g.Apart():
                self._bodies[label] = functools.partial(run, node.body, 0)
                self._expect(label, await unit(label))
            case _:
                assert_never(node)

    def _expect(self, label: str, answer: object) -> None:
        if answer != answer_to(label):
            self.world.note("mixed up", f"{label} got {answer!r}")

    async def _work(self, node: g.Step, label: str) -> str:
        await _lag(node.slow)
        if self.world.fails(label, node.failures):
            raise Lasting(label) if node.failures == g.ALWAYS else Hiccup(PASSING)
        return answer_to(label)

    def _effect(self, intent: bool, approval: bool) -> Callable[..., Awaitable[str]]:
        @self.ledger.effect(intent="{run.id}:{label}" if intent else None, approval=approval)
        async def send(label: str, verdict: str | None) -> str:
            node = self._sends[label]
            if self.world.fails(label, node.failures):
                raise Refused(label)
            self.world.note("sent", label)
            await _lag(node.slow)
            return answer_to(label)

        return send

    async def _choose(self, node: g.Branch, label: str) -> bool:
        step, odd = current_run().step.aio, _holds("odd")

        async def toss(_: str) -> bool:
            return odd

        async def hang_if_odd(_: str) -> None:
            if odd:
                await asyncio.Future()

        async def race(_: str, slow: g.Attempts) -> None:
            await _lag(slow)

        match node.on:
            case "step":
                return bool(await step("toss", toss, label))
            case "timeout":
                try:
                    await asyncio.wait_for(step("hang", hang_if_odd, label), 2 * _LAG)
                except TimeoutError:
                    return True
                return False
            case "race":
                racers = [asyncio.ensure_future(step("race", race, label, s)) for s in _BOTH]
                done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*racers)
                return racers[0] not in done
            case "unrecorded":
                if label in self.world.all(f"chose {not odd}"):
                    self.world.note("flipped", label)
                    self._on_flip()
                self.world.note(f"chose {odd}", label)
                return odd


_BOTH: tuple[g.Attempts, ...] = ("odd", "even")


def _holds(attempts: g.Attempts) -> bool:
    return attempts == ("odd" if current_run().attempt % 2 else "even")


async def _lag(attempts: g.Attempts) -> None:
    if _holds(attempts):
        await asyncio.sleep(_LAG)

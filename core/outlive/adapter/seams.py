"""Whether the installed framework still has, and still uses, what an adapter hooks into.

No extra has a minor ceiling, so this is what stands between a new release and an unguarded run.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import pkgutil
import re
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any, NoReturn

from outlive.errors import ConfigurationError
from outlive.kernel.current import current_run
from outlive.kernel.durable import Durable
from outlive.kernel.halts import inside_effect
from outlive.ledger import Ledger

_PROBE_SECONDS = 120
_probing = contextvars.ContextVar("outlive_probing", default=False)


class Seams:
    """What an adapter relies on in its framework, beyond the documented API.

    Args:
        tested: For each of the framework's distributions, the oldest and the newest minor release
            that the adapter's tests pass on, as in `{"google-adk": ("2.15", "2.17")}`.
    """

    def __init__(self, tested: Mapping[str, tuple[str, str]]) -> None:
        self.tested = dict(tested)
        self._needed: list[tuple[str, str | None, str]] = []
        self._found: set[tuple[str, str | None, str]] = set()
        self._passed = False

    def need(self, path: str, takes: str | None = None, *, uses: str = "") -> Any:
        """What is at `path`, which `check` will insist on.

        If it is gone, the result raises when it is used, so that the adapter can still be imported.

        Args:
            path: Such as `"package.module:Class.method"`.
            takes: The arguments that the adapter passes or reads, as in `"self, node, *, run_id"`.
            uses: Names that its code must still mention, separated by spaces. This is for
                attributes of instances, variables of closures, and hooks that it calls.
        """
        self._needed.append((path, takes, uses))
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            return _Gone(functools.partial(self._refusal, [f"{path} is gone"]))

    def insist(self, path: str, takes: str | None = None, *, uses: str = "") -> None:
        """Check a seam at once. This is for an optional part, at the moment that it is met."""
        if (seam := (path, takes, uses)) not in self._found:
            if fault := _fault(*seam):
                raise self._refusal([fault])
            self._found.add(seam)

    def at_least(self, distribution: str, version: str) -> bool:
        """For a seam that older releases lack. A release without metadata counts as the newest."""
        installed = _numbers(_installed(distribution))
        return not installed or installed >= _numbers(version)

    def check(self, probe: Callable[["Probe"], Durable] | None = None) -> None:
        """Raise `ConfigurationError` if a seam has moved. Once passed, this costs nothing.

        A name can stay while the framework stops calling it. So on a release outside the tested
        range, the program that `probe` makes is run, paused and replayed, on a scratch ledger.
        """
        if self._passed or _probing.get():
            return
        faults = [fault for needed in self._needed if (fault := _fault(*needed))]
        if not faults and probe is not None and not self._is_tested():
            # The caller may be in an event loop, or in a run.
            with ThreadPoolExecutor(1) as apart:
                faults = apart.submit(contextvars.Context().run, _try_out, probe).result()
        if faults:
            raise self._refusal(faults)
        self._passed = True

    def _is_tested(self) -> bool:
        return all(
            _numbers(oldest) <= _numbers(_installed(name))[:2] <= _numbers(newest)
            for name, (oldest, newest) in self.tested.items()
        )

    def _refusal(self, faults: list[str]) -> ConfigurationError:
        versions = ", ".join(
            f"{name} {_installed(name)} (tested: {oldest} to {newest})"
            for name, (oldest, newest) in self.tested.items()
        )
        return ConfigurationError(
            f"Outlive cannot guard runs on {versions}: {'; '.join(faults)}. "
            "Install a tested release, or a newer Outlive."
        )


class Probe:
    """For a tiny scripted program that shows each seam at work. It must await `pause` once."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.streamed = False
        """Set it to replay as a stream, where the framework has other code for that."""
        self.stack = contextlib.ExitStack()
        """For what must hold until the trial ends, such as tracing being off."""
        self._calls: Counter[str] = Counter()
        self._unguarded: list[str] = []

    def mark(self, seam: str, *, guarded: bool = False) -> Callable[[], None]:
        """To be called by code that `seam` records, which must run once although it is replayed.

        With `guarded`, that code is the body of a tool, and must run as an effect.
        """
        self._calls[seam] = 0

        def reached() -> None:
            self._calls[seam] += 1
            if guarded and not inside_effect.get():
                self._unguarded.append(seam)

        return reached

    async def pause(self) -> str:
        """Ends the first attempt. The second replays what came before, and gets past this."""
        return str(await current_run().ask.aio("Go on?"))

    def _faults(self) -> Iterator[str]:
        for seam, calls in self._calls.items():
            if seam in self._unguarded:
                yield f"{seam} no longer guards what it should"
            elif calls > 1:
                yield f"{seam} no longer records what it should"


def _try_out(make: Callable[[Probe], Durable]) -> list[str]:
    async def run(probe: Probe) -> str | None:
        program = make(probe)
        run = await program.run("Go.")
        if run.status == "waiting":
            for wait in await probe.ledger.waits.list.aio(run_id=run.id):
                await probe.ledger.waits.answer.aio(wait, "Yes.", by="probe")
            if probe.streamed:
                async for _ in program.stream("Go.", run_id=run.id):
                    pass
            run = await program.resume(run.id)
        if (run.status, run.attempt) != ("completed", 2):
            return f"ended as {run.status} in attempt {run.attempt} ({run.error})"
        missed = [seam for seam, calls in probe._calls.items() if not calls]
        return f"did not reach {', '.join(missed)}" if missed else None

    async def scoped(probe: Probe) -> str | None:
        with probe.stack:
            return await run(probe)

    _probing.set(True)
    with Ledger(":memory:") as ledger:
        probe = Probe(ledger)
        try:
            failure = asyncio.run(asyncio.wait_for(scoped(probe), _PROBE_SECONDS))
        except Exception as error:
            failure = f"raised {error!r}"
    return [*probe._faults(), *([f"a trial run {failure}"] if failure else [])]


class _Gone:
    def __init__(self, refusal: Callable[[], ConfigurationError]) -> None:
        self._refusal = refusal

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._refusal()

    __int__ = __call__

    def __instancecheck__(self, value: object) -> bool:
        """So that a store goes on with the values that never were of this class."""
        return False

    def __getattr__(self, name: str) -> NoReturn:
        # `inspect` and `typing` ask anything for special names.
        raise AttributeError(name) if name.startswith("__") else self._refusal()


def _fault(path: str, takes: str | None, uses: str) -> str | None:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return f"{path} is gone"
    if takes is not None and not _accepts(found, takes):
        return f"{path} no longer takes ({takes})"
    if uses and (unused := set(uses.split()) - set(_mentioned(found))):
        return f"{path} no longer uses {', '.join(sorted(unused))}"
    return None


def _accepts(function: Any, takes: str) -> bool:
    """A new optional parameter is no move. A new required one, or another order, is."""
    positional, keywords = (re.findall(r"\w+", part) for part in takes.partition("*")[::2])
    try:
        signature = inspect.signature(function)
        signature.bind(*positional, **dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return False
    names = list(signature.parameters)
    return names[: len(positional)] == positional and set(keywords) <= set(names)


def _mentioned(part: Any) -> Iterator[str]:
    """The names and texts in the code of a function, or of a class and its bases."""
    if isinstance(part, str):
        yield part
    elif isinstance(part, types.CodeType):
        yield from (*part.co_names, *part.co_varnames, *part.co_cellvars, *part.co_freevars)
        yield from _mentioned(part.co_consts)
    elif isinstance(part, tuple):
        yield from (name for each in part for name in _mentioned(each))
    elif isinstance(part, type):
        for members in map(vars, part.__mro__):
            yield from members
            yield from _mentioned(tuple(m for m in members.values() if not isinstance(m, type)))
    elif isinstance(part, property):
        yield from _mentioned(part.fget)
    elif callable(part) or isinstance(part, classmethod):
        yield from _mentioned(getattr(inspect.unwrap(part), "__code__", None))


def _installed(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "of unknown version"


def _numbers(version: str) -> tuple[int, ...]:
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()

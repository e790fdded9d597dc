"""`@ledger.job`: a plain function as a durable run, replayed from the top over its record."""

import inspect
from collections.abc import Callable
from typing import Any, Unpack

from outlive.base import background, flow
from outlive.errors import UsageError
from outlive.kernel import frameworks, send_gate
from outlive.kernel.attempt import Attempt
from outlive.kernel.durable import Durable, DurableSettings
from outlive.kernel.places import Place, at
from outlive.kernel.program import Finished, Host
from outlive.runs import failures


def _required_beside_the_input(fn: Callable[..., Any]) -> list[str]:
    # Not of what a decorator wraps, since the decorator may supply some.
    parameters = list(inspect.signature(fn, follow_wrapped=False).parameters.values())
    if parameters and parameters[0].kind < inspect.Parameter.KEYWORD_ONLY:
        del parameters[0]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [p.name for p in named if p.default is p.empty]


class Job(Durable):
    """A plain function, sync or async, that `@ledger.job` has given the calls of a `Durable`.

    The function takes the run's input, if there is one, and whatever `options` returns. For several
    values, pass a dict or a dataclass.

    A framework's own runner, such as `Runner.run` or `graph.invoke`, is not recorded inside a job.
    Every replay asks the model again, and adds to the runner's session again. The run goes on if
    the model repeats its effects, and otherwise stops as diverged. Make the agent `durable(...)`
    and await its `run`, or, if it has no side effects, call it in a step that returns plain data.

    A run's record grows with every step and wait. To loop for ever, give each run a fixed number of
    rounds and let it hand its state to a new one:

    ```python
    @ledger.job
    def watch(state: dict) -> None:
        run, seen = current_run(), state["seen"]
        for _ in range(20):
            seen = run.step("poll", poll_inbox, seen)
            run.sleep(60)
        part = state["part"] + 1
        watch.enqueue_sync({"seen": seen, "part": part}, run_id=f"watch-{part}")
    ```

    Start it with `watch.enqueue_sync({"seen": 0, "part": 0}, run_id="watch-0")`, and stop it by
    cancelling the open run. `ledger.prune` removes the parts that have ended. A loop that carries
    no state is simpler as a schedule.
    """

    framework = "job"

    def __init__(
        self,
        fn: Callable[..., Any],
        ledger: Host,
        name: str | None = None,
        **settings: Unpack[DurableSettings],
    ) -> None:
        if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise UsageError('A job is a function that returns. Give options by name: name="...".')
        super().__init__(ledger, name or fn.__name__, **settings)
        self.policies.check_names(())
        self.fn = fn
        """The function itself."""
        self.__doc__ = fn.__doc__
        positional = inspect.Parameter.KEYWORD_ONLY
        self._inputs = [p for p in inspect.signature(fn).parameters.values() if p.kind < positional]
        unfilled = _required_beside_the_input(fn)
        if unfilled and self._program.options is None:
            raise UsageError(
                f"A job gets one input, so {self.name} would lack {', '.join(unfilled)}. Take a "
                "dict or a dataclass, or give them through options=."
            )

    def _prepare_input(self, input: Any) -> Any:
        if input is not None and not self._inputs:
            raise UsageError(f"The job {self.name} takes no input.")
        return input

    async def _input(self, attempt: Attempt) -> Any:
        return attempt.input

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        try:
            return await self._call(attempt, options)
        except Exception as error:
            # A stock runner may find what the earlier attempts left in its store, and never get on.
            if attempt.trail.is_replaying(None) and frameworks.has_raised(error):
                short = "The job failed before it got as far as it had been."
                failures.advise(error, frameworks.with_advice(short))
            raise

    async def _call(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        first = self._inputs[0] if self._inputs else None
        input = await self._input(attempt)
        omit = first is None or first.name in options or first.default is not first.empty
        args = () if input is None and omit else (input,)

        attempt.trail.checks_path = True
        places: list[Place] = []

        def call() -> Any:
            places.append(Place("job", in_order=True))
            with at(places[-1]):
                return self.fn(*args, **options)

        output = call() if flow.is_async(self.fn) else await background.in_thread(call)
        if inspect.isawaitable(output):
            if not flow.is_async(self.fn):  # a plain decorator has returned the job's coroutine
                places.append(Place("job", in_order=True))
                places[1].entered = places[0].entered
            with at(places[-1]):
                output = await output
        await flow.arun(send_gate.settle(attempt, places[-1], "the job"))
        return Finished(output, output if isinstance(output, str) else None, stored=output)

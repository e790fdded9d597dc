"""What `@ledger.effect` must know of Pydantic AI."""

from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, RunContext

from outlive.adapter import FrameworkHooks


class _Hooks(FrameworkHooks):
    built_on = ("anyio", "sniffio")

    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        return isinstance(value, RunContext)

    def is_pause(self, error: BaseException) -> bool:
        return isinstance(error, ApprovalRequired)

    def is_outcome(self, error: BaseException) -> bool:
        # The tool has started its job, and is not called again. `ModelRetry` is no outcome: it is
        # what a tool makes of a timeout, too, and it invites the model to send again.
        return isinstance(error, CallDeferred)


HOOKS = _Hooks()

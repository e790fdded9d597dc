"""`keep=`: the fields of the application's context that are recorded, and set again on replay."""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

from outlive import OutliveError, UsageError
from outlive.adapter import Attempt, ContextWatch, values


class Kept:
    def __init__(self, attempt: Attempt, context: Any, names: Collection[str]) -> None:
        self._attempt = attempt
        self._context = context
        self.names = names
        if names and context is None:
            raise UsageError('keep= needs a context. Return {"context": ...} from options(run).')
        missing = sorted(name for name in names if not hasattr(context, name))
        if missing and not isinstance(context, Mapping):
            raise UsageError(
                f"keep= names {', '.join(missing)}, which a {type(context).__name__} lacks."
            )
        self.snapshot()

    def snapshot(self) -> dict[str, bytes]:
        fields = self._context
        if not isinstance(fields, Mapping):
            fields = {name: getattr(fields, name) for name in self.names}
        try:
            return {
                name: values.dumps(fields[name], f"The context's {name}")
                for name in self.names
                if name in fields
            }
        except OutliveError as error:
            self._attempt.stop(error)

    def since(self, before: Mapping[str, bytes]) -> dict[str, Any]:
        """What has changed. A field's new value is in a list, which is empty if it was removed."""
        now = self.snapshot()
        changed = sorted(name for name in self.names if now.get(name) != before.get(name))
        return {name: [values.loads(now[name])] if name in now else [] for name in changed}

    def restore(self, changes: Mapping[str, list[Any]]) -> None:
        for name, value in changes.items():
            if not isinstance(self._context, MutableMapping):
                setattr(self._context, name, *value)
            elif value:
                self._context[name] = value[0]
            else:
                self._context.pop(name, None)


class Watch(ContextWatch):
    """Covers a kill between an effect's record and its tool's, after which the body is skipped."""

    def __init__(self, kept: Kept, call: str) -> None:
        self._kept, self._call, self._before = kept, call, kept.snapshot()

    def changes(self) -> Any:
        changed = self._kept.since(self._before)
        return {"call": self._call, "context": changed} if changed else None

    def reapply(self, changes: Any) -> None:
        # Another call with this intent had another context, whose values would undo this one's.
        if isinstance(changes, dict) and changes.get("call") == self._call:
            self._kept.restore(changes["context"])

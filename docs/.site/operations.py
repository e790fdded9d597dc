"""Shows an `@operation` in the reference as its callers see it: with `T`, and not `Flow[T]`."""

from typing import Any

import griffe


class Operations(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        is_operation = any(d.callable_path.endswith(".operation") for d in func.decorators)
        if is_operation and isinstance(func.returns, griffe.ExprSubscript):
            func.returns = func.returns.slice
            func.labels.add("has .aio")

"""Checking a value against a JSON schema, in a process that need not have the code behind it."""

import contextlib
from collections.abc import Mapping
from typing import Any


def faults(schema: Mapping[str, Any], plain: Any) -> dict[str, str]:
    """For `InvalidInput`. A schema that cannot be checked finds none."""
    import jsonschema  # it takes as long to import as the rest of Outlive
    import referencing.exceptions

    checker, found = jsonschema.validators.validator_for(schema), {}
    # The empty registry fetches nothing.
    with contextlib.suppress(jsonschema.SchemaError, referencing.exceptions.Unresolvable):
        checker.check_schema(schema)
        for error in checker(schema, registry=referencing.Registry()).iter_errors(plain):
            best = jsonschema.exceptions.best_match([error])
            found[".".join(map(str, best.absolute_path))] = f"is not valid ({best.message:.300})"
    return found

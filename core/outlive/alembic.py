"""Filters that keep your `alembic revision --autogenerate` from dropping the ledger's tables.

They go by the prefix `outlive_`, so they hold with `include_schemas=True`, for any shard, and for a
later release's tables. Use `include_name`, unless a table of your own has that prefix. To combine
either with a filter of yours, call it from that one.

Outlive's revision is in `outlive_schema_version`, apart from yours.
"""

__all__ = ["include_name", "include_object"]


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """For `context.configure(include_name=)`: tables named `outlive_*` are not even read."""
    return not (type_ == "table" and name is not None and name.startswith("outlive_"))


def include_object(
    object: object, name: str | None, type_: str, reflected: bool, compare_to: object
) -> bool:
    """For `context.configure(include_object=)`: they are left alone unless you declare them."""
    return not reflected or compare_to is not None or include_name(name, type_, None)

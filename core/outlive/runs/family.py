"""A run's children, and theirs."""

from typing import Any

from sqlalchemy import CTE, literal_column, select

from outlive.runs.tables import runs


def tree_of(run: Any, *, detached: bool = True) -> CTE:
    """The `key` and `depth` of the run and of its descendants, with or without the `detached`."""
    root = select(runs.c.key, literal_column("0").label("depth")).where(runs.c.key == run)
    tree, child = root.cte("tree", recursive=True), runs.alias("child")
    below = select(child.c.key, tree.c.depth + literal_column("1")).where(
        child.c.parent == tree.c.key
    )
    return tree.union_all(below if detached else below.where(child.c.detached.is_(None)))

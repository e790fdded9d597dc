"""Which runs are Outlive's own doing, and what a person calls them."""

import json
import re
from enum import StrEnum

from outlive.db import Row
from outlive.runs import undo_requests
from outlive.runs.model import Run


class Role(StrEnum):
    HANDLER = "handler"
    UNDO = "undo"


def role_of(run: Row) -> Role | None:
    """It needs the columns `agent` and `heard`. What a handler starts inherits `heard`."""
    if run.agent == undo_requests.AGENT:
        return Role.UNDO
    return Role.HANDLER if run.heard and run.agent in json.loads(run.heard) else None


def name_of(run: Row | Run) -> str:
    """Its agent; for an undo, the agent or the effect that it takes back."""
    if run.agent != undo_requests.AGENT:
        return run.agent
    return re.sub(r" [0-9a-f]{12}$", "", run.version)  # see `undo_requests.of_lone_effect`


def title(run: Row | Run) -> str:
    return f"undo of {name_of(run)}" if run.agent == undo_requests.AGENT else run.agent


def versioned(run: Row) -> str:
    return (
        name_of(run) if run.agent == undo_requests.AGENT else f"{run.agent} (version {run.version})"
    )

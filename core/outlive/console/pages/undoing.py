"""What an undo would do."""

from starlette.responses import Response

from outlive.console.visit import Visit
from outlive.operating import undos


def subject(visit: Visit) -> tuple[str, dict[str, str]]:
    kind = "effect" if visit.asked("kind") == "effect" else "run"
    return kind, {f"{kind}_id": visit.id}


def preview(visit: Visit) -> Response:
    kind, which = subject(visit)
    return visit.render("undo", kind=kind, preview=undos.preview(visit.ledger, **which))

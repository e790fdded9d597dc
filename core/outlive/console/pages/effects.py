"""The list of effects, and one effect."""

from starlette.responses import Response

from outlive.console import cards
from outlive.console.visit import PAGE, Visit
from outlive.effects.model import EffectState
from outlive.operating import tallies
from outlive.operating.undos import undos_of


def effects(visit: Visit) -> Response:
    ledger, after = visit.ledger, visit.asked("after")
    state, name, run_id = visit.asked("state"), visit.asked("name"), visit.asked("run")
    return visit.render(
        "effects",
        effects=ledger.effects.list(
            state=state, name=name, run_id=run_id, limit=PAGE, after=after, newest_first=True
        ),
        states=EffectState,
        counts=tallies.count_effects(ledger, state=state, name=name, run_id=run_id),
    )


def effect(visit: Visit) -> Response:
    ledger = visit.ledger
    found = ledger.effects.get(visit.id, allow_damaged=True)
    trail, later = ledger.effects.trail(found)[::-1], visit.number("after") or 0
    end = later + PAGE
    return visit.render(
        "effect",
        card=cards.of_effects(ledger, [found])[0],
        trail=trail[later:end][::-1],
        cursor=end if trail[end:] else None,
        undo=undos_of(ledger, [found]).get(found.id),
    )

"""What each page reads, by its path."""

from outlive.console.pages import audit, effects, inbox, overview, runs, schedules, undoing, users
from outlive.console.visit import Page

ALL: dict[str, Page] = {
    "": inbox.inbox,
    "wait": inbox.wait,
    "overview": overview.overview,
    "runs": runs.runs,
    "run": runs.run,
    "undo": undoing.preview,
    "effects": effects.effects,
    "effect": effects.effect,
    "threads": users.threads,
    "thread": users.thread,
    "user": users.user,
    "memory": users.memory,
    "schedules": schedules.schedules,
    "events": schedules.events,
    "audit": audit.audit,
    "search": audit.search,
}

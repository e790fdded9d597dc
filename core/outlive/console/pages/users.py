"""What is kept for a user: threads, memories, and a page that has some of everything."""

from starlette.responses import Response

from outlive.console.visit import PAGE, Visit
from outlive.db.records import Page
from outlive.errors import ConfigurationError, UnreadableValue
from outlive.history.messages import Message
from outlive.memory.model import Memory

_FEW = 10


def threads(visit: Visit) -> Response:
    user, after = visit.asked("user"), visit.asked("after")
    return visit.render(
        "threads", threads=visit.ledger.threads.list(user=user, limit=25, after=after)
    )


def thread(visit: Visit) -> Response:
    ledger, user, after = visit.ledger, visit.asked("user"), visit.asked("after")
    found, messages, unreadable = ledger.threads.get(visit.id, user=user), Page[Message](), None
    try:
        messages = ledger.threads.messages(
            visit.id, user=user, limit=PAGE, after=after, newest_first=True
        )
    except (ConfigurationError, UnreadableValue, ImportError) as error:
        unreadable = str(error)
    its_runs = ledger.runs.list(thread=visit.id, user=user, limit=_FEW, newest_first=True)
    return visit.render(
        "thread", thread=found, messages=messages, unreadable=unreadable, runs=its_runs
    )


def user(visit: Visit) -> Response:
    ledger = visit.ledger
    return visit.render(
        "user",
        runs=ledger.runs.list(user=visit.id, limit=_FEW, newest_first=True),
        threads=ledger.threads.list(user=visit.id, limit=_FEW),
        spaces=ledger.memory.spaces(user=visit.id),
        usage=ledger.usage.total(user=visit.id),
    )


def memory(visit: Visit) -> Response:
    query, user, space = visit.asked("q"), visit.asked("user"), visit.asked("space")
    memories, found, cursor = visit.ledger.memory, dict[str, Page[Memory]](), None
    spaces = [] if user is None else memories.spaces(user=user)
    start = 0 if space else visit.number("after") or 0
    limit, after = (PAGE, visit.asked("after")) if space else (_FEW, None)
    for one in [space] if space and user else spaces[start : start + _FEW]:
        if query is None:
            found[one] = memories.list(user=user, space=one, limit=limit, after=after)
        else:
            found[one] = Page(memories.recall(query, user=user, space=one, limit=limit))
    if space is None and spaces[start + _FEW :]:
        cursor = start + _FEW
    return visit.render(
        "memory", query=query, user=user, space=space, spaces=spaces, found=found, cursor=cursor
    )

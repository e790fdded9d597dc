"""What is taken from a request, which is little."""

from ag_ui import core as ag
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from outlive.agui.bookmarks import Bookmark
from outlive.agui.refusals import Refusal
from outlive.agui.wire import OURS


async def read(request: Request, limit: int) -> ag.RunAgentInput:
    # Another site's page cannot send this type, unless the application allows it by CORS.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != (
        "application/json"
    ):
        raise Refusal(415, "Send a RunAgentInput with Content-Type: application/json.")
    try:
        given = from_json(await _body(request, limit), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"The body is not JSON: {error}.") from None
    try:
        return ag.RunAgentInput.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "The body"
        raise Refusal(422, f"This is no RunAgentInput. {where}: {first['msg']}"[:400]) from None


async def _body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, f"The body is over {limit} bytes. Only the newest message is needed.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise Refusal(400, "The body broke off.") from None
    return bytes(body)


def new_message(given: ag.RunAgentInput) -> tuple[str, str] | None:
    """The id and text of the user's newest message, unless it has a reply or came from here."""
    for message in reversed(given.messages):
        if isinstance(message, ag.UserMessage):
            return None if message.id.startswith(OURS) else (message.id, _text(message))
        if isinstance(message, ag.AssistantMessage) and (message.content or message.tool_calls):
            break
    return None


def _text(message: ag.UserMessage) -> str:
    parts = message.content
    if not isinstance(parts, str):
        texts = [part.text for part in parts if isinstance(part, ag.TextPart)]
        if len(texts) < len(parts):
            raise Refusal(422, "A message may hold only text.")
        parts = "\n".join(texts)
    if not parts.strip():
        raise Refusal(422, "The message is empty.")
    return parts


def bookmark(request: Request) -> Bookmark | None:
    """A new EventSource cannot set the header, and an old one sets it beside its first URL."""
    given = request.headers.get("last-event-id") or request.query_params.get("after")
    return Bookmark.parse(given) if given else None

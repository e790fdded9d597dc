"""Asking a model for a stream beneath a runner that wants one whole response."""

import contextlib
from collections.abc import AsyncGenerator
from http import HTTPStatus

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types


async def streamed(model: BaseLlm, request: LlmRequest) -> AsyncGenerator[LlmResponse, None]:
    """Its pieces, and then the response that it would have given without a stream."""
    # A model edits its request, and this one may have to be sent again.
    own = {"contents": list(request.contents), "config": request.config.model_copy()}
    pieces: list[LlmResponse] = []
    whole: list[LlmResponse] = []
    try:
        responses = model.generate_content_async(request.model_copy(update=own), stream=True)
        async with contextlib.aclosing(responses):
            async for response in responses:
                (pieces if response.partial else whole).append(response)
                if response.partial:
                    yield response
    except Exception as error:
        if pieces or whole or not _is_refusal(error):
            raise
        whole = [one async for one in model.generate_content_async(request, stream=False)]
    if pieces or len(whole) > 1:
        is_summed_up = any(one.error_code or (one.content and one.content.parts) for one in whole)
        whole = [_joined(whole if is_summed_up else [*pieces, *whole])]
    for response in whole:
        yield response


def _is_refusal(error: Exception) -> bool:
    """Some providers let only some accounts stream, or only without tools."""
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return isinstance(error, NotImplementedError) or status == HTTPStatus.BAD_REQUEST


def _joined(responses: list[LlmResponse]) -> LlmResponse:
    """A stream may end its text and its calls in responses of their own."""
    if len(responses) == 1 and not responses[0].partial:
        return responses[0]
    parts: list[types.Part] = []
    for part in (p for one in responses for p in (one.content and one.content.parts) or ()):
        last = parts[-1] if parts else None
        if (
            last
            and last.text
            and part.text
            and last.thought == part.thought
            and not last.thought_signature
        ):
            parts[-1] = part.model_copy(update={"text": last.text + part.text})
        else:
            parts.append(part)
    fields = {name: value for one in responses for name, value in one if value is not None}
    content = types.Content(role="model", parts=parts) if parts else None
    return responses[-1].model_copy(update=fields | {"content": content, "partial": None})
